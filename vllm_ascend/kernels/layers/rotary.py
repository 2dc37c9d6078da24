"""Rotary embedding of queries and keys."""

import triton
import triton.language as tl
from torch import Tensor

from vllm_ascend.kernels.layers import tiling
from vllm_ascend.kernels.layers.head_math import load_mrope_angles, rotate_heads

MAX_HEAD_SIZE = 256


@triton.jit(do_not_specialize=["positions", "axis_stride", "num_tokens", "q_stride", "k_stride"])
def rotary_kernel(
    positions,
    axes,
    axis_stride,
    AXES: tl.constexpr,
    cos_sin_cache,
    query,
    key,
    q_out,
    k_out,
    num_tokens,
    q_stride,
    k_stride,
    Q_HEADS: tl.constexpr,
    K_HEADS: tl.constexpr,
    Q_TILE: tl.constexpr,
    K_TILE: tl.constexpr,
    SIZE: tl.constexpr,
    HALF: tl.constexpr,
    NEOX: tl.constexpr,
):
    for token in range(tl.program_id(0), num_tokens, tl.num_programs(0)):
        row = tl.cast(token, tl.int64)
        cos, sin = load_mrope_angles(cos_sin_cache, positions + row, axes, axis_stride, AXES, HALF)
        source, target = query + row * q_stride, q_out + row * Q_HEADS * SIZE
        rotate_heads(source, target, cos, sin, Q_HEADS, Q_TILE, SIZE, HALF, NEOX)
        if key is not None:
            source, target = key + row * k_stride, k_out + row * K_HEADS * SIZE
            rotate_heads(source, target, cos, sin, K_HEADS, K_TILE, SIZE, HALF, NEOX)


def can_rotate(head_size: int, rotary_dim: int) -> bool:
    """Whether `rotate` serves this shape."""
    return 0 < rotary_dim <= head_size <= MAX_HEAD_SIZE and rotary_dim % 2 == 0


def rotate(
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    cos_sin_cache: Tensor,
    head_size: int,
    is_neox: bool,
    axes: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Rotate `query` and `key`, each (tokens, heads * head_size), into new tensors.

    M-RoPE's positions have a row for each axis, and `axes` holds each frequency's row, in fp32.
    """
    rotary_dim = cos_sin_cache.shape[1]
    if not can_rotate(head_size, rotary_dim):
        raise ValueError(f"cannot rotate {rotary_dim} dimensions of a head of size {head_size}")
    for rows in (query,) if key is None else (query, key):
        tiling.check_positions(positions, rows, axes)
        if rows.dim() != 2 or rows.shape[1] % head_size:
            raise ValueError(f"{tuple(rows.shape)} is not (tokens, heads * {head_size})")

    query = tiling.dense_rows(query)
    q_out = query.new_empty(query.shape)
    num_q_heads = query.shape[1] // head_size
    if key is None:
        k_out = None
        k_stride = num_k_heads = 0
    else:
        key = tiling.dense_rows(key)
        k_out = key.new_empty(key.shape)
        k_stride = key.stride(0)
        num_k_heads = key.shape[1] // head_size
    num_tokens = len(query)
    if num_tokens == 0:
        return q_out, k_out

    positions, axes, axis_stride, num_axes = tiling.position_arguments(positions, axes)
    width = head_size // 2 if is_neox else head_size
    q_tile, k_tile = tiling.query_and_key_tiles(num_q_heads, num_k_heads, width)
    rotary_kernel[tiling.token_grid(num_tokens)](
        positions=positions,
        axes=axes,
        axis_stride=axis_stride,
        AXES=num_axes,
        cos_sin_cache=cos_sin_cache.contiguous(),
        query=query,
        key=key,
        q_out=q_out,
        k_out=k_out,
        num_tokens=num_tokens,
        q_stride=query.stride(0),
        k_stride=k_stride,
        Q_HEADS=num_q_heads,
        K_HEADS=num_k_heads,
        Q_TILE=q_tile,
        K_TILE=k_tile,
        SIZE=head_size,
        HALF=rotary_dim // 2,
        NEOX=is_neox,
    )
    return q_out, k_out
