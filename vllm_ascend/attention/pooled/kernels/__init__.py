"""The kernels of attention by pooled keys."""
