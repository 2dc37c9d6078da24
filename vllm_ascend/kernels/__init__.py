"""Triton kernels: ours for the layers, and replacements for some of vLLM's runner's."""
