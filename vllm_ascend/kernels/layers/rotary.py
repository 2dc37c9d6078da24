"""Rotary embedding of queries and keys."""

# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl

from vllm_ascend.kernels.layers.head_math import copy_heads, load_angles
from vllm_ascend.kernels.layers.tiling import (
    KEY_TILE,
    QUERY_TILE,
    check_positions,
    dense_rows,
    head_layout,
    heads_per_tile,
    position_arguments,
    token_grid,
)

MAX_HEAD_SIZE = 256


@triton.jit
def _rotate_heads(
    source,
    target,
    cos,
    sin,
    HEADS: tl.constexpr,
    TILE: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK: tl.constexpr,
    PASS_BLOCK: tl.constexpr,
    NEOX: tl.constexpr,
):
    for start in range(0, HEADS, TILE):
        heads = start + tl.arange(0, TILE)[:, None]
        if NEOX:
            columns = tl.arange(0, BLOCK)[None, :]
            offsets = heads * HEAD_SIZE + columns
            mask = (heads < HEADS) & (columns < HALF)
            first = tl.load(source + offsets, mask=mask).to(tl.float32)
            second = tl.load(source + HALF + offsets, mask=mask).to(tl.float32)
            tl.store(target + offsets, first * cos - second * sin, mask=mask)
            tl.store(target + HALF + offsets, second * cos + first * sin, mask=mask)
        else:
            # Pairs are split on chip: a stride of two in memory would move one element at a time.
            columns = tl.arange(0, 2 * BLOCK)[None, :]
            offsets = heads * HEAD_SIZE + columns
            mask = (heads < HEADS) & (columns < 2 * HALF)
            pairs = tl.load(source + offsets, mask=mask).to(tl.float32)
            first, second = tl.split(tl.reshape(pairs, (TILE, BLOCK, 2)))
            turned = tl.join(first * cos - second * sin, second * cos + first * sin)
            tl.store(target + offsets, tl.reshape(turned, (TILE, 2 * BLOCK)), mask=mask)
    if HEAD_SIZE > 2 * HALF:
        copy_heads(
            source + 2 * HALF,
            target + 2 * HALF,
            HEADS,
            TILE,
            HEAD_SIZE,
            HEAD_SIZE - 2 * HALF,
            PASS_BLOCK,
        )


@triton.jit(
    do_not_specialize=["positions", "axis_stride", "num_tokens", "query_stride", "key_stride"]
)
def rotary_kernel(
    positions,
    axes,
    axis_stride,
    AXES: tl.constexpr,
    cos_sin_cache,
    query,
    key,
    query_out,
    key_out,
    num_tokens,
    query_stride,
    key_stride,
    Q_HEADS: tl.constexpr,
    K_HEADS: tl.constexpr,
    Q_TILE: tl.constexpr,
    K_TILE: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK: tl.constexpr,
    PASS_BLOCK: tl.constexpr,
    NEOX: tl.constexpr,
):
    for token in range(tl.program_id(0), num_tokens, tl.num_programs(0)):
        row = tl.cast(token, tl.int64)
        cos, sin = load_angles(cos_sin_cache, positions + row, axes, axis_stride, AXES, HALF, BLOCK)
        source, target = query + row * query_stride, query_out + row * Q_HEADS * HEAD_SIZE
        _rotate_heads(
            source, target, cos, sin, Q_HEADS, Q_TILE, HEAD_SIZE, HALF, BLOCK, PASS_BLOCK, NEOX
        )
        if K_HEADS > 0:
            source, target = key + row * key_stride, key_out + row * K_HEADS * HEAD_SIZE
            _rotate_heads(
                source, target, cos, sin, K_HEADS, K_TILE, HEAD_SIZE, HALF, BLOCK, PASS_BLOCK, NEOX
            )


def can_rotate(head_size: int, rotary_dim: int) -> bool:
    """Whether `rotate` serves this shape."""
    return 0 < rotary_dim <= head_size <= MAX_HEAD_SIZE and rotary_dim % 2 == 0


def rotate(
    positions: torch.Tensor,
    query: torch.Tensor,
    key: torch.Tensor | None,
    cos_sin_cache: torch.Tensor,
    head_size: int,
    is_neox: bool,
    axes: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Rotate `query` and `key`, each (tokens, heads * head_size), into new tensors.

    M-RoPE's positions have a row for each axis, and `axes` holds each frequency's row, in fp32.
    """
    rotary_dim = cos_sin_cache.shape[1]
    if not can_rotate(head_size, rotary_dim):
        raise ValueError(f"cannot rotate {rotary_dim} dimensions of a head of size {head_size}")
    for name, rows in (("query", query), ("key", key)):
        if rows is None:
            continue
        check_positions(positions, rows, name, axes)
        if rows.dim() != 2 or rows.shape[1] % head_size:
            raise ValueError(
                f"{name} of shape {tuple(rows.shape)} is not (tokens, heads * {head_size})"
            )

    query_out = query.new_empty(query.shape)
    key_out = None if key is None else key.new_empty(key.shape)
    num_tokens = query.shape[0]
    if num_tokens == 0:
        return query_out, key_out

    query = dense_rows(query)
    q_heads = query.shape[1] // head_size
    k_heads = 0 if key is None else key.shape[1] // head_size
    key = query if key is None else dense_rows(key)
    width = head_size // 2 if is_neox else head_size
    rotary_kernel[token_grid(num_tokens)](
        *position_arguments(positions, axes),
        cos_sin_cache.contiguous(),
        query,
        key,
        query_out,
        query_out if key_out is None else key_out,
        num_tokens,
        query.stride(0),
        key.stride(0),
        Q_HEADS=q_heads,
        K_HEADS=k_heads,
        Q_TILE=heads_per_tile(q_heads, width, QUERY_TILE),
        K_TILE=heads_per_tile(k_heads, width, KEY_TILE),
        NEOX=is_neox,
        **head_layout(head_size, rotary_dim),
    )
    return query_out, key_out
