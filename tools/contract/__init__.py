"""The real torch_npu wheel, over CANN libraries that do nothing, judges our calls."""
