"""Layers on the vendor's operators and our kernels. Importing this registers them with vLLM."""

from vllm_ascend.ops import activation, gemma_norm, moe, norm, rotary, vision  # noqa: F401
