"""Compile the plugin's Triton kernels with Huawei's compiler, without a card."""
