"""Per-head norms and rotary embedding in one launch: of a QKV projection, or a draft's context."""

import triton
import triton.language as tl
from torch import Tensor

from vllm_ascend.kernels.layers import tiling
from vllm_ascend.kernels.layers.head_math import (
    copy_heads,
    load_angles,
    load_mrope_angles,
    load_weight,
    norm_rotate_heads,
)


@triton.jit(do_not_specialize=["positions", "axis_stride", "num_tokens", "qkv_stride"])
def qkv_norm_rotary_kernel(
    positions,
    axes,
    axis_stride,
    AXES: tl.constexpr,
    table,
    qkv,
    q_weight,
    k_weight,
    q_out,
    k_out,
    v_out,
    gate_out,
    eps,
    num_tokens,
    qkv_stride,
    Q_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    Q_TILE: tl.constexpr,
    KV_TILE: tl.constexpr,
    SIZE: tl.constexpr,
    HALF: tl.constexpr,
    ZERO_CENTRED: tl.constexpr,
):
    Q_STRIDE: tl.constexpr = SIZE if gate_out is None else 2 * SIZE
    q1, q2, q3 = load_weight(q_weight, SIZE, HALF, ZERO_CENTRED)
    k1, k2, k3 = load_weight(k_weight, SIZE, HALF, ZERO_CENTRED)
    for token in range(tl.program_id(0), num_tokens, tl.num_programs(0)):
        row = tl.cast(token, tl.int64)
        cos, sin = load_mrope_angles(table, positions + row, axes, axis_stride, AXES, HALF)
        q_row, kv_row = row * Q_HEADS * SIZE, row * KV_HEADS * SIZE
        q = qkv + row * qkv_stride
        norm_rotate_heads(
            q, q_out + q_row, q1, q2, q3, cos, sin, eps, Q_HEADS, Q_TILE, Q_STRIDE, SIZE, HALF
        )
        if gate_out is not None:
            copy_heads(q + SIZE, gate_out + q_row, Q_HEADS, Q_TILE, SIZE, SIZE, GATES=True)
        k = q + Q_HEADS * Q_STRIDE
        norm_rotate_heads(
            k, k_out + kv_row, k1, k2, k3, cos, sin, eps, KV_HEADS, KV_TILE, SIZE, SIZE, HALF
        )
        copy_heads(k + KV_HEADS * SIZE, v_out + kv_row, KV_HEADS, KV_TILE, SIZE, SIZE)


@triton.jit(do_not_specialize=["positions", "num_tokens"])
def context_norm_rotary_kernel(
    positions,
    table,
    kv,
    weights,
    k_out,
    v_out,
    eps,
    num_tokens,
    LAYERS: tl.constexpr,
    HEADS: tl.constexpr,
    TILE: tl.constexpr,
    SIZE: tl.constexpr,
    HALF: tl.constexpr,
):
    for token in range(tl.program_id(0), num_tokens, tl.num_programs(0)):
        row = tl.cast(token, tl.int64)
        cos, sin = load_angles(table, tl.load(positions + row), HALF)
        for layer in range(LAYERS):
            k1, k2, k3 = load_weight(weights + layer * SIZE, SIZE, HALF, False)
            k = kv + (row * LAYERS + layer) * 2 * HEADS * SIZE
            out_row = (layer * num_tokens + row) * HEADS * SIZE
            norm_rotate_heads(
                k, k_out + out_row, k1, k2, k3, cos, sin, eps, HEADS, TILE, SIZE, SIZE, HALF
            )
            copy_heads(k + HEADS * SIZE, v_out + out_row, HEADS, TILE, SIZE, SIZE)


def split_norm_rotate(
    positions: Tensor,
    qkv: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    eps: float,
    table: Tensor,
    num_heads: int,
    num_kv_heads: int,
    axes: Tensor | None = None,
    *,
    zero_centred: bool = False,
    gated: bool = False,
) -> list[Tensor]:
    """Split a QKV projection into new tensors, with Q and K normalised and rotated by halves.

    `axes` is as for `rotate`. A `zero_centred` norm scales by one plus its weight. If `gated`,
    a gate follows each query head, and the gates' sigmoid is a fourth result.
    """
    tiling.check_positions(positions, qkv, axes)
    tokens, size, rotary_dim = qkv.shape[0], q_weight.shape[-1], table.shape[1]
    counts = (num_heads, num_kv_heads, num_kv_heads, *[num_heads] * gated)
    is_head = q_weight.shape == k_weight.shape == (size,) and rotary_dim <= size
    if qkv.shape[1:] != (sum(counts) * size,) or not is_head:
        raise ValueError(
            f"qkv {tuple(qkv.shape)} and weights {tuple(q_weight.shape)}, {tuple(k_weight.shape)} "
            f"do not hold {' + '.join(map(str, counts))} heads of rotary dimension {rotary_dim}"
        )

    qkv, outputs = tiling.dense_rows(qkv), [qkv.new_empty(tokens, n * size) for n in counts]
    width = size if gated else tiling.normed_width(size, rotary_dim)
    if tokens:
        qkv_norm_rotary_kernel[tiling.token_grid(tokens)](
            *tiling.position_arguments(positions, axes),
            *(table.contiguous(), qkv, q_weight.contiguous(), k_weight.contiguous()),
            *(*outputs[:3], outputs[3] if gated else None, eps, tokens, qkv.stride(0)),
            *(*counts[:2], *tiling.query_and_key_tiles(num_heads, num_kv_heads, width)),
            SIZE=size,
            HALF=rotary_dim // 2,
            ZERO_CENTRED=zero_centred,
        )
    return outputs


def norm_rotate_context(
    positions: Tensor, kv: Tensor, weights: Tensor, eps: float, table: Tensor
) -> tuple[Tensor, Tensor]:
    """Turn (tokens, layers, 2, heads, head_size) into K and V, each with layers first."""
    tiling.check_positions(positions, kv)
    (tokens, layers, planes, heads, size), rotary_dim = kv.shape, table.shape[1]
    if planes != 2 or weights.shape != (layers, size) or rotary_dim > size:
        raise ValueError(
            f"kv {tuple(kv.shape)} does not match weights {tuple(weights.shape)} "
            f"and rotary dimension {rotary_dim}"
        )

    k, v = (kv.new_empty(layers, tokens, heads, size) for _ in range(2))
    tile = tiling.heads_per_tile(heads, tiling.normed_width(size, rotary_dim))
    if tokens:
        inputs = (each.contiguous() for each in (positions, table, kv, weights))
        context_norm_rotary_kernel[tiling.token_grid(tokens)](
            *inputs, k, v, eps, tokens, layers, heads, tile, size, rotary_dim // 2
        )
    return k, v
