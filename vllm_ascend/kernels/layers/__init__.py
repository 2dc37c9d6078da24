"""Kernels of our own, for a model's layers."""
