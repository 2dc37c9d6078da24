"""Questions to the device and its driver."""

import functools

import torch


@functools.cache
def vector_cores() -> int:
    return torch.npu.get_device_properties(torch.npu.current_device()).vector_core_num
