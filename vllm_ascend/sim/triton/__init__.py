"""Triton kernels on the software NPU: Triton's own front end, then C."""
