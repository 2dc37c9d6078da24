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
    cos_sin_cache,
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
    q_first, q_second, q_rest = load_weight(q_weight, SIZE, HALF, ZERO_CENTRED)
    k_first, k_second, k_rest = load_weight(k_weight, SIZE, HALF, ZERO_CENTRED)
    for token in range(tl.program_id(0), num_tokens, tl.num_programs(0)):
        row = tl.cast(token, tl.int64)
        cos, sin = load_mrope_angles(cos_sin_cache, positions + row, axes, axis_stride, AXES, HALF)
        q_row, kv_row = row * Q_HEADS * SIZE, row * KV_HEADS * SIZE
        q = qkv + row * qkv_stride
        norm_rotate_heads(
            q,
            q_out + q_row,
            q_first,
            q_second,
            q_rest,
            cos,
            sin,
            eps,
            Q_HEADS,
            Q_TILE,
            Q_STRIDE,
            SIZE,
            HALF,
        )
        if gate_out is not None:
            copy_heads(q + SIZE, gate_out + q_row, Q_HEADS, Q_TILE, SIZE, SIZE, GATES=True)
        k = q + Q_HEADS * Q_STRIDE
        norm_rotate_heads(
            k,
            k_out + kv_row,
            k_first,
            k_second,
            k_rest,
            cos,
            sin,
            eps,
            KV_HEADS,
            KV_TILE,
            SIZE,
            SIZE,
            HALF,
        )
        copy_heads(k + KV_HEADS * SIZE, v_out + kv_row, KV_HEADS, KV_TILE, SIZE, SIZE)


@triton.jit(do_not_specialize=["positions", "num_tokens"])
def context_norm_rotary_kernel(
    positions,
    cos_sin_cache,
    kv,
    k_weights,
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
        cos, sin = load_angles(cos_sin_cache, tl.load(positions + row), HALF)
        for layer in range(LAYERS):
            k_first, k_second, k_rest = load_weight(k_weights + layer * SIZE, SIZE, HALF, False)
            k = kv + (row * LAYERS + layer) * 2 * HEADS * SIZE
            out_row = (layer * num_tokens + row) * HEADS * SIZE
            norm_rotate_heads(
                k,
                k_out + out_row,
                k_first,
                k_second,
                k_rest,
                cos,
                sin,
                eps,
                HEADS,
                TILE,
                SIZE,
                SIZE,
                HALF,
            )
            copy_heads(k + HEADS * SIZE, v_out + out_row, HEADS, TILE, SIZE, SIZE)


def split_norm_rotate(
    positions: Tensor,
    qkv: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    eps: float,
    cos_sin_cache: Tensor,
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
    num_tokens = qkv.shape[0]
    head_size = q_weight.shape[-1]
    rotary_dim = cos_sin_cache.shape[1]
    head_counts = [num_heads, num_kv_heads, num_kv_heads]
    if gated:
        head_counts += [num_heads]
    weights_fit = q_weight.shape == k_weight.shape == (head_size,) and rotary_dim <= head_size
    if qkv.shape[1:] != (sum(head_counts) * head_size,) or not weights_fit:
        raise ValueError(
            f"qkv {tuple(qkv.shape)} and weights {tuple(q_weight.shape)}, {tuple(k_weight.shape)} "
            f"do not hold {' + '.join(map(str, head_counts))} heads "
            f"of rotary dimension {rotary_dim}"
        )

    qkv = tiling.dense_rows(qkv)
    outputs = [qkv.new_empty(num_tokens, count * head_size) for count in head_counts]
    if num_tokens == 0:
        return outputs

    positions, axes, axis_stride, num_axes = tiling.position_arguments(positions, axes)
    width = head_size if gated else tiling.normed_width(head_size, rotary_dim)
    q_tile, kv_tile = tiling.query_and_key_tiles(num_heads, num_kv_heads, width)
    qkv_norm_rotary_kernel[tiling.token_grid(num_tokens)](
        positions=positions,
        axes=axes,
        axis_stride=axis_stride,
        AXES=num_axes,
        cos_sin_cache=cos_sin_cache.contiguous(),
        qkv=qkv,
        q_weight=q_weight.contiguous(),
        k_weight=k_weight.contiguous(),
        q_out=outputs[0],
        k_out=outputs[1],
        v_out=outputs[2],
        gate_out=outputs[3] if gated else None,
        eps=eps,
        num_tokens=num_tokens,
        qkv_stride=qkv.stride(0),
        Q_HEADS=num_heads,
        KV_HEADS=num_kv_heads,
        Q_TILE=q_tile,
        KV_TILE=kv_tile,
        SIZE=head_size,
        HALF=rotary_dim // 2,
        ZERO_CENTRED=zero_centred,
    )
    return outputs


def norm_rotate_context(
    positions: Tensor, kv: Tensor, k_weights: Tensor, eps: float, cos_sin_cache: Tensor
) -> tuple[Tensor, Tensor]:
    """Turn (tokens, layers, 2, heads, head_size) into K and V, each with layers first."""
    tiling.check_positions(positions, kv)
    num_tokens, num_layers, num_planes, num_heads, head_size = kv.shape
    rotary_dim = cos_sin_cache.shape[1]
    if num_planes != 2 or k_weights.shape != (num_layers, head_size) or rotary_dim > head_size:
        raise ValueError(
            f"kv {tuple(kv.shape)} does not match weights {tuple(k_weights.shape)} "
            f"and rotary dimension {rotary_dim}"
        )

    key = kv.new_empty(num_layers, num_tokens, num_heads, head_size)
    value = kv.new_empty(num_layers, num_tokens, num_heads, head_size)
    if num_tokens == 0:
        return key, value

    context_norm_rotary_kernel[tiling.token_grid(num_tokens)](
        positions=positions.contiguous(),
        cos_sin_cache=cos_sin_cache.contiguous(),
        kv=kv.contiguous(),
        k_weights=k_weights.contiguous(),
        k_out=key,
        v_out=value,
        eps=eps,
        num_tokens=num_tokens,
        LAYERS=num_layers,
        HEADS=num_heads,
        TILE=tiling.heads_per_tile(num_heads, tiling.normed_width(head_size, rotary_dim)),
        SIZE=head_size,
        HALF=rotary_dim // 2,
    )
    return key, value
