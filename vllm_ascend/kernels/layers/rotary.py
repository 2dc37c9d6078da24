"""Rotary embedding of queries and keys."""

import triton
import triton.language as tl
from torch import Tensor

from vllm_ascend.kernels.layers import tiling
from vllm_ascend.kernels.layers.head_math import load_mrope_angles, rotate_pairs

MAX_HEAD_SIZE = 256


@triton.jit
def _tile(first_head, NUM_HEADS: tl.constexpr, TILE: tl.constexpr, WIDTH: tl.constexpr):
    """TILE heads from `first_head` on, their first WIDTH columns, and which of these exist."""
    heads = first_head + tl.arange(0, TILE)[:, None]
    columns = tl.arange(0, triton.next_power_of_2(WIDTH))[None, :]
    return heads, columns, (heads < NUM_HEADS) & (columns < WIDTH)


@triton.jit
def _rotate_heads(
    source_ptr,
    target_ptr,
    cos,
    sin,
    NUM_HEADS: tl.constexpr,
    TILE: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
    IS_NEOX: tl.constexpr,
):
    """One token's heads. The columns after ROTARY_DIM pass through."""
    HALF: tl.constexpr = ROTARY_DIM // 2
    for first_head in range(0, NUM_HEADS, TILE):
        heads, columns, mask = _tile(first_head, NUM_HEADS, TILE, HALF if IS_NEOX else ROTARY_DIM)
        offsets = heads * HEAD_SIZE + columns
        if IS_NEOX:
            x1 = tl.load(source_ptr + offsets, mask=mask).to(tl.float32)
            x2 = tl.load(source_ptr + HALF + offsets, mask=mask).to(tl.float32)
            tl.store(target_ptr + offsets, x1 * cos - x2 * sin, mask=mask)
            tl.store(target_ptr + HALF + offsets, x2 * cos + x1 * sin, mask=mask)
        else:
            pairs = tl.load(source_ptr + offsets, mask=mask).to(tl.float32)
            tl.store(target_ptr + offsets, rotate_pairs(pairs, cos, sin), mask=mask)
    if HEAD_SIZE > ROTARY_DIM:
        source_ptr += ROTARY_DIM
        target_ptr += ROTARY_DIM
        for first_head in range(0, NUM_HEADS, TILE):
            heads, columns, mask = _tile(first_head, NUM_HEADS, TILE, HEAD_SIZE - ROTARY_DIM)
            x_pass = tl.load(source_ptr + heads * HEAD_SIZE + columns, mask=mask)
            tl.store(target_ptr + heads * HEAD_SIZE + columns, x_pass, mask=mask)


@triton.jit(
    do_not_specialize=["positions_ptr", "axis_stride", "num_tokens", "q_stride", "k_stride"]
)
def rotary_kernel(
    positions_ptr,
    axes_ptr,
    axis_stride,
    cos_sin_cache_ptr,
    query_ptr,
    key_ptr,
    q_out_ptr,
    k_out_ptr,
    num_tokens,
    q_stride,
    k_stride,
    NUM_AXES: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    Q_TILE: tl.constexpr,
    K_TILE: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
    IS_NEOX: tl.constexpr,
):
    for token in range(tl.program_id(0), num_tokens, tl.num_programs(0)):
        row = tl.cast(token, tl.int64)
        cos, sin = load_mrope_angles(
            cos_sin_cache_ptr, positions_ptr + row, axes_ptr, axis_stride, NUM_AXES, ROTARY_DIM // 2
        )
        source_ptr = query_ptr + row * q_stride
        target_ptr = q_out_ptr + row * NUM_HEADS * HEAD_SIZE
        _rotate_heads(
            source_ptr, target_ptr, cos, sin, NUM_HEADS, Q_TILE, HEAD_SIZE, ROTARY_DIM, IS_NEOX
        )
        if key_ptr is not None:
            source_ptr = key_ptr + row * k_stride
            target_ptr = k_out_ptr + row * NUM_KV_HEADS * HEAD_SIZE
            _rotate_heads(
                source_ptr,
                target_ptr,
                cos,
                sin,
                NUM_KV_HEADS,
                K_TILE,
                HEAD_SIZE,
                ROTARY_DIM,
                IS_NEOX,
            )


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
    rotary_kernel[tiling.token_grid(num_tokens)](
        positions_ptr=positions,
        axes_ptr=axes,
        axis_stride=axis_stride,
        cos_sin_cache_ptr=cos_sin_cache.contiguous(),
        query_ptr=query,
        key_ptr=key,
        q_out_ptr=q_out,
        k_out_ptr=k_out,
        num_tokens=num_tokens,
        q_stride=query.stride(0),
        k_stride=k_stride,
        NUM_AXES=num_axes,
        NUM_HEADS=num_q_heads,
        NUM_KV_HEADS=num_k_heads,
        Q_TILE=tiling.heads_per_tile(num_q_heads, width),
        K_TILE=tiling.heads_per_tile(num_k_heads, width, tiling.KEY_TILE),
        HEAD_SIZE=head_size,
        ROTARY_DIM=rotary_dim,
        IS_NEOX=is_neox,
    )
    return q_out, k_out
