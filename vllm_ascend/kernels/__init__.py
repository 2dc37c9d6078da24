"""Triton kernels, one per file, and the table of vLLM kernels that they replace."""
