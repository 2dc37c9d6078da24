"""QKV split, per-head Q and K norm and rotary embedding in one launch."""

# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl

from vllm_ascend.kernels.layers.head_math import copy_heads, load_halves, norm_rotate_heads
from vllm_ascend.kernels.layers.rotary import can_rotate
from vllm_ascend.kernels.layers.tiling import (
    KEY_TILE,
    QUERY_TILE,
    check_positions,
    dense_rows,
    heads_per_tile,
    token_grid,
)


@triton.jit(do_not_specialize=["positions", "num_tokens", "qkv_stride"])
def qkv_norm_rotary_kernel(
    positions,
    cos_sin_cache,
    qkv,
    q_weight,
    k_weight,
    q_out,
    k_out,
    v_out,
    eps,
    num_tokens,
    qkv_stride,
    Q_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    Q_TILE: tl.constexpr,
    KV_TILE: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK: tl.constexpr,
):
    Q_WIDTH: tl.constexpr = Q_HEADS * 2 * HALF
    KV_WIDTH: tl.constexpr = KV_HEADS * 2 * HALF
    q_first, q_second = load_halves(q_weight, HALF, BLOCK)
    k_first, k_second = load_halves(k_weight, HALF, BLOCK)
    for token in range(tl.program_id(0), num_tokens, tl.num_programs(0)):
        row = tl.cast(token, tl.int64)
        cos, sin = load_halves(cos_sin_cache + tl.load(positions + row) * 2 * HALF, HALF, BLOCK)
        source, target = qkv + row * qkv_stride, q_out + row * Q_WIDTH
        norm_rotate_heads(
            source, target, q_first, q_second, cos, sin, eps, Q_HEADS, Q_TILE, HALF, BLOCK
        )
        source, target = source + Q_WIDTH, k_out + row * KV_WIDTH
        norm_rotate_heads(
            source, target, k_first, k_second, cos, sin, eps, KV_HEADS, KV_TILE, HALF, BLOCK
        )
        source, target = source + KV_WIDTH, v_out + row * KV_WIDTH
        copy_heads(source, target, KV_HEADS, KV_TILE, 2 * HALF, 2 * HALF, 2 * BLOCK)


def can_fuse(head_size: int, rotary_dim: int, is_neox: bool) -> bool:
    """Whether the kernels that fuse a norm with the rotation serve this shape."""
    return is_neox and rotary_dim == head_size and can_rotate(head_size, rotary_dim)


def split_norm_rotate(
    positions: torch.Tensor,
    qkv: torch.Tensor,
    q_weight: torch.Tensor,
    k_weight: torch.Tensor,
    eps: float,
    cos_sin_cache: torch.Tensor,
    num_heads: int,
    num_kv_heads: int,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Split a QKV projection into new tensors, with Q and K normalised and rotated."""
    check_positions(positions, qkv, "qkv")
    num_tokens, head_size = qkv.shape[0], cos_sin_cache.shape[1]
    widths = [heads * head_size for heads in (num_heads, num_kv_heads, num_kv_heads)]
    if qkv.shape[1:] != (sum(widths),) or not q_weight.shape == k_weight.shape == (head_size,):
        raise ValueError(
            f"qkv {tuple(qkv.shape)} and weights {tuple(q_weight.shape)}, {tuple(k_weight.shape)} "
            f"do not hold {num_heads} + 2 * {num_kv_heads} heads of rotary dimension {head_size}"
        )

    q, k, v = (qkv.new_empty(num_tokens, width) for width in widths)
    if num_tokens == 0:
        return q, k, v

    qkv = dense_rows(qkv)
    half = head_size // 2
    qkv_norm_rotary_kernel[token_grid(num_tokens)](
        positions.contiguous(),
        cos_sin_cache.contiguous(),
        qkv,
        q_weight.contiguous(),
        k_weight.contiguous(),
        q,
        k,
        v,
        eps,
        num_tokens,
        qkv.stride(0),
        Q_HEADS=num_heads,
        KV_HEADS=num_kv_heads,
        Q_TILE=heads_per_tile(num_heads, half, QUERY_TILE),
        KV_TILE=heads_per_tile(num_kv_heads, half, KEY_TILE),
        HALF=half,
        BLOCK=triton.next_power_of_2(half),
    )
    return q, k, v
