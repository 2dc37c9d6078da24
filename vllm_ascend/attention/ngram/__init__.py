"""Qwen4's n-gram layer: a hashed table, and a convolution whose inputs are a recurrent state."""
