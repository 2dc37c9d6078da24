"""The Triton kernels of biased attention."""
