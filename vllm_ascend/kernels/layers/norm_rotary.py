"""Per-head norms and rotary embedding in one launch: of a QKV projection, or a draft's context."""

import functools
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from vllm.utils.math_utils import cdiv

from vllm_ascend.kernels.layers import tiling
from vllm_ascend.kernels.layers.head_tiles import copy_heads, norm_rotate_heads

# Of a tile's inputs. With its outputs, both double-buffered, and its fp32 values, this leaves
# headroom in the Unified Buffer.
TILE_BYTES = 16 * 1024
MAX_TILE_TOKENS = 16


class Tile(NamedTuple):
    tokens: int
    heads: int

    def needed_for(self, num_tokens: int, num_heads: int) -> int:
        return cdiv(num_tokens, self.tokens) * cdiv(num_heads, self.heads)


@functools.cache
def tile_for(num_heads: int, head_size: int, rotary_dim: int, itemsize: int) -> Tile:
    """It does not depend on the number of tokens, so that nothing compiles while serving."""
    width = triton.next_power_of_2(rotary_dim) + triton.next_power_of_2(head_size - rotary_dim)
    max_heads = TILE_BYTES // (width * itemsize)
    choices = [1 << power for power in reversed(range(max_heads.bit_length()))]
    # The least work for a token: each of its tiles has padded heads, and angles worth one more.
    heads = min(choices, key=lambda size: cdiv(num_heads, size) * (size + 1))
    return Tile(tokens=min(choices[0] // heads, MAX_TILE_TOKENS), heads=heads)


@triton.jit(do_not_specialize=["positions_ptr", "axis_stride", "num_tokens", "qkv_stride"])
def qkv_norm_rotary_kernel(
    positions_ptr,
    axes_ptr,
    axis_stride,
    cos_sin_cache_ptr,
    qkv_ptr,
    qkv_stride,
    q_weight_ptr,
    k_weight_ptr,
    q_out_ptr,
    k_out_ptr,
    v_out_ptr,
    gate_out_ptr,
    eps,
    num_tokens,
    NUM_AXES: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
    Q_TILE_TOKENS: tl.constexpr,
    Q_TILE_HEADS: tl.constexpr,
    KV_TILE_TOKENS: tl.constexpr,
    KV_TILE_HEADS: tl.constexpr,
    ZERO_CENTRED: tl.constexpr,
):
    Q_HEAD_STRIDE: tl.constexpr = HEAD_SIZE if gate_out_ptr is None else 2 * HEAD_SIZE
    k_ptr = qkv_ptr + NUM_HEADS * Q_HEAD_STRIDE
    dealt = norm_rotate_heads(
        source_ptr=qkv_ptr,
        source_stride=qkv_stride,
        target_ptr=q_out_ptr,
        weight_ptr=q_weight_ptr,
        eps=eps,
        cos_sin_cache_ptr=cos_sin_cache_ptr,
        positions_ptr=positions_ptr,
        num_tokens=num_tokens,
        dealt=0,
        NUM_HEADS=NUM_HEADS,
        HEAD_STRIDE=Q_HEAD_STRIDE,
        HEAD_SIZE=HEAD_SIZE,
        ROTARY_DIM=ROTARY_DIM,
        TOKENS=Q_TILE_TOKENS,
        HEADS=Q_TILE_HEADS,
        ZERO_CENTRED=ZERO_CENTRED,
        axes_ptr=axes_ptr,
        axis_stride=axis_stride,
        NUM_AXES=NUM_AXES,
    )
    dealt = norm_rotate_heads(
        source_ptr=k_ptr,
        source_stride=qkv_stride,
        target_ptr=k_out_ptr,
        weight_ptr=k_weight_ptr,
        eps=eps,
        cos_sin_cache_ptr=cos_sin_cache_ptr,
        positions_ptr=positions_ptr,
        num_tokens=num_tokens,
        dealt=dealt,
        NUM_HEADS=NUM_KV_HEADS,
        HEAD_STRIDE=HEAD_SIZE,
        HEAD_SIZE=HEAD_SIZE,
        ROTARY_DIM=ROTARY_DIM,
        TOKENS=KV_TILE_TOKENS,
        HEADS=KV_TILE_HEADS,
        ZERO_CENTRED=ZERO_CENTRED,
        axes_ptr=axes_ptr,
        axis_stride=axis_stride,
        NUM_AXES=NUM_AXES,
    )
    dealt = copy_heads(
        source_ptr=k_ptr + NUM_KV_HEADS * HEAD_SIZE,
        source_stride=qkv_stride,
        target_ptr=v_out_ptr,
        num_tokens=num_tokens,
        dealt=dealt,
        NUM_HEADS=NUM_KV_HEADS,
        HEAD_STRIDE=HEAD_SIZE,
        HEAD_SIZE=HEAD_SIZE,
        TOKENS=KV_TILE_TOKENS,
        HEADS=KV_TILE_HEADS,
    )
    if gate_out_ptr is not None:
        copy_heads(
            source_ptr=qkv_ptr + HEAD_SIZE,
            source_stride=qkv_stride,
            target_ptr=gate_out_ptr,
            num_tokens=num_tokens,
            dealt=dealt,
            NUM_HEADS=NUM_HEADS,
            HEAD_STRIDE=Q_HEAD_STRIDE,
            HEAD_SIZE=HEAD_SIZE,
            TOKENS=Q_TILE_TOKENS,
            HEADS=Q_TILE_HEADS,
            SIGMOID=True,
        )


@triton.jit(do_not_specialize=["positions_ptr", "num_tokens"])
def context_norm_rotary_kernel(
    positions_ptr,
    cos_sin_cache_ptr,
    kv_ptr,
    k_weights_ptr,
    k_out_ptr,
    v_out_ptr,
    eps,
    num_tokens,
    NUM_LAYERS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_HEADS: tl.constexpr,
):
    KV_SIZE: tl.constexpr = NUM_KV_HEADS * HEAD_SIZE
    dealt = tl.full((), 0, tl.int32)
    for layer in range(NUM_LAYERS):
        dealt = norm_rotate_heads(
            source_ptr=kv_ptr + layer * 2 * KV_SIZE,
            source_stride=NUM_LAYERS * 2 * KV_SIZE,
            target_ptr=k_out_ptr + layer * num_tokens.to(tl.int64) * KV_SIZE,
            weight_ptr=k_weights_ptr + layer * HEAD_SIZE,
            eps=eps,
            cos_sin_cache_ptr=cos_sin_cache_ptr,
            positions_ptr=positions_ptr,
            num_tokens=num_tokens,
            dealt=dealt,
            NUM_HEADS=NUM_KV_HEADS,
            HEAD_STRIDE=HEAD_SIZE,
            HEAD_SIZE=HEAD_SIZE,
            ROTARY_DIM=ROTARY_DIM,
            TOKENS=TILE_TOKENS,
            HEADS=TILE_HEADS,
        )
    for layer in range(NUM_LAYERS):
        dealt = copy_heads(
            source_ptr=kv_ptr + (layer * 2 + 1) * KV_SIZE,
            source_stride=NUM_LAYERS * 2 * KV_SIZE,
            target_ptr=v_out_ptr + layer * num_tokens.to(tl.int64) * KV_SIZE,
            num_tokens=num_tokens,
            dealt=dealt,
            NUM_HEADS=NUM_KV_HEADS,
            HEAD_STRIDE=HEAD_SIZE,
            HEAD_SIZE=HEAD_SIZE,
            TOKENS=TILE_TOKENS,
            HEADS=TILE_HEADS,
        )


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
    q_tile = tile_for(num_heads, head_size, rotary_dim, qkv.itemsize)
    kv_tile = tile_for(num_kv_heads, head_size, rotary_dim, qkv.itemsize)
    num_tiles = q_tile.needed_for(num_tokens, num_heads) * (2 if gated else 1)
    num_tiles += 2 * kv_tile.needed_for(num_tokens, num_kv_heads)
    qkv_norm_rotary_kernel[tiling.token_grid(num_tiles)](
        positions_ptr=positions,
        axes_ptr=axes,
        axis_stride=axis_stride,
        cos_sin_cache_ptr=cos_sin_cache.contiguous(),
        qkv_ptr=qkv,
        qkv_stride=qkv.stride(0),
        q_weight_ptr=q_weight.contiguous(),
        k_weight_ptr=k_weight.contiguous(),
        q_out_ptr=outputs[0],
        k_out_ptr=outputs[1],
        v_out_ptr=outputs[2],
        gate_out_ptr=outputs[3] if gated else None,
        eps=eps,
        num_tokens=num_tokens,
        NUM_AXES=num_axes,
        NUM_HEADS=num_heads,
        NUM_KV_HEADS=num_kv_heads,
        HEAD_SIZE=head_size,
        ROTARY_DIM=rotary_dim,
        Q_TILE_TOKENS=q_tile.tokens,
        Q_TILE_HEADS=q_tile.heads,
        KV_TILE_TOKENS=kv_tile.tokens,
        KV_TILE_HEADS=kv_tile.heads,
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

    tile = tile_for(num_heads, head_size, rotary_dim, kv.itemsize)
    num_tiles = 2 * num_layers * tile.needed_for(num_tokens, num_heads)
    context_norm_rotary_kernel[tiling.token_grid(num_tiles)](
        positions_ptr=positions.contiguous(),
        cos_sin_cache_ptr=cos_sin_cache.contiguous(),
        kv_ptr=kv.contiguous(),
        k_weights_ptr=k_weights.contiguous(),
        k_out_ptr=key,
        v_out_ptr=value,
        eps=eps,
        num_tokens=num_tokens,
        NUM_LAYERS=num_layers,
        NUM_KV_HEADS=num_heads,
        HEAD_SIZE=head_size,
        ROTARY_DIM=rotary_dim,
        TILE_TOKENS=tile.tokens,
        TILE_HEADS=tile.heads,
    )
    return key, value
