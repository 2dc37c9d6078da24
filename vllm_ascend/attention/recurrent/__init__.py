"""Gated delta layers: their metadata, and the layer on our kernels and the chunk operator."""
