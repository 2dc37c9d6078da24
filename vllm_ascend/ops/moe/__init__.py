"""Mixture of experts on the vendor's routing and grouped-matmul operators."""

from vllm_ascend.ops.moe import experts  # noqa: F401
