"""The launches of the rotary kernels, at the sizes of published models."""

from typing import NamedTuple

import torch
from torch import bfloat16, float16, float32, int64

from tools.kernel_check.step import EPS, MODEL_LEN, TOKENS, tensor
from vllm_ascend.kernels.layers.norm_rotary import norm_rotate_context, split_norm_rotate
from vllm_ascend.kernels.layers.rotary import rotate

DRAFT_LAYERS = 5


class Heads(NamedTuple):
    """The heads on one rank."""

    num_heads: int
    num_kv_heads: int
    head_size: int


QWEN3_32B = Heads(64, 8, 128)
SHAPES = [
    QWEN3_32B,
    Heads(32, 4, 128),  # Qwen3-30B-A3B
    Heads(8, 1, 128),  # Both, split eight ways.
    Heads(4, 1, 128),
    Heads(9, 3, 64),  # SmolLM2
    Heads(64, 64, 64),  # From here on, the sizes that tile worst.
    Heads(32, 32, 80),
    Heads(32, 32, 96),
    Heads(40, 40, 192),
    Heads(16, 16, 256),
]


def launch_all() -> None:
    for heads in SHAPES:
        _whole_heads(heads, bfloat16)
    for dtype in (float16, float32):
        _whole_heads(QWEN3_32B, dtype)
    for is_neox in (True, False):
        _rotate(QWEN3_32B, bfloat16, rotary_dim=128, is_neox=is_neox, with_key=False)
        _rotate(QWEN3_32B, bfloat16, rotary_dim=64, is_neox=is_neox)
    _rotate(Heads(24, 8, 128), bfloat16, rotary_dim=96, is_neox=True)  # Phi-4-mini
    # GLM-4.5, whole and split, rotates half of each head.
    for heads in (Heads(96, 8, 128), Heads(12, 1, 128), Heads(6, 1, 128)):
        _split_norm_rotate(heads, bfloat16, rotary_dim=64)
    for num_heads in (16, 1):  # GLM-5.3-Flash's vision tower, whole and on 16 ranks.
        _split_norm_rotate(Heads(num_heads, num_heads, 64), bfloat16, rotary_dim=64)


def _whole_heads(heads: Heads, dtype: torch.dtype) -> None:
    for is_neox in (True, False):
        _rotate(heads, dtype, rotary_dim=heads.head_size, is_neox=is_neox)
    _split_norm_rotate(heads, dtype, rotary_dim=heads.head_size)
    launch_context(heads, dtype, rotary_dim=heads.head_size)


def _rotate(
    heads: Heads, dtype: torch.dtype, rotary_dim: int, is_neox: bool, with_key: bool = True
) -> None:
    q_size = heads.num_heads * heads.head_size
    kv_size = heads.num_kv_heads * heads.head_size
    qkv = tensor(dtype, TOKENS, q_size + 2 * kv_size)
    query, key, _ = qkv.split([q_size, kv_size, kv_size], dim=1)
    rotate(
        positions=tensor(int64, TOKENS),
        query=query,
        key=key if with_key else None,
        cos_sin_cache=tensor(dtype, MODEL_LEN, rotary_dim),
        head_size=heads.head_size,
        is_neox=is_neox,
    )


def _split_norm_rotate(heads: Heads, dtype: torch.dtype, rotary_dim: int) -> None:
    split_norm_rotate(
        positions=tensor(int64, TOKENS),
        qkv=tensor(dtype, TOKENS, (heads.num_heads + 2 * heads.num_kv_heads) * heads.head_size),
        q_weight=tensor(dtype, heads.head_size),
        k_weight=tensor(dtype, heads.head_size),
        eps=EPS,
        cos_sin_cache=tensor(dtype, MODEL_LEN, rotary_dim),
        num_heads=heads.num_heads,
        num_kv_heads=heads.num_kv_heads,
    )


def launch_context(heads: Heads, dtype: torch.dtype, rotary_dim: int) -> None:
    """A draft's context, for all of its layers."""
    norm_rotate_context(
        positions=tensor(int64, TOKENS),
        kv=tensor(dtype, TOKENS, DRAFT_LAYERS, 2, heads.num_kv_heads, heads.head_size),
        k_weights=tensor(dtype, DRAFT_LAYERS, heads.head_size),
        eps=EPS,
        cos_sin_cache=tensor(dtype, MODEL_LEN, rotary_dim),
    )
