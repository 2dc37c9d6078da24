"""The `vllm-ascend` command."""
