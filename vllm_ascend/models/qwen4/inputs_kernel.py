"""Norms and rotates a sparse layer's projections, into the forms that `PooledAttention` takes."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from vllm_ascend.attention.pooled.kernels.places import INDEX_SIZE, LATENT_SIZE, STATE_SIZE
from vllm_ascend.attention.pooled.kernels.pooling import COS_COLUMN, SIN_COLUMN
from vllm_ascend.kernels.layers import tiling
from vllm_ascend.kernels.layers.head_math import load_mrope_angles
from vllm_ascend.kernels.layers.head_tiles import copy_heads, norm_rotate_heads
from vllm_ascend.kernels.layers.norm_rotary import tile_for
from vllm_ascend.kernels.layers.tiling import first_item

HEAD_SIZE = tl.constexpr(LATENT_SIZE.value // 2)
ANGLE_TOKENS = tl.constexpr(16)


class Inputs(NamedTuple):
    query: Tensor  # Zeros follow each head, and stand for the heads that pad a KV head's.
    latents: Tensor  # Each key, and then its value.
    index_states: Tensor
    index_query: Tensor
    gate: Tensor  # After its sigmoid.


@triton.jit
def _store_angles(
    states_ptr,
    cos_sin_cache_ptr,
    positions_ptr,
    axes_ptr,
    axis_stride,
    num_tokens,
    dealt,
    NUM_AXES: tl.constexpr,
    HALF: tl.constexpr,
):
    """A group's key turns by its first token's angles, which images make irregular."""
    tokens = tl.arange(0, ANGLE_TOKENS)[:, None]
    columns = tl.arange(0, triton.next_power_of_2(HALF))[None, None, :]
    for tile in range(first_item(dealt), tl.cdiv(num_tokens, ANGLE_TOKENS), tl.num_programs(0)):
        first = tile * ANGLE_TOKENS
        exists = tokens < num_tokens - first
        cos, sin = load_mrope_angles(
            cos_sin_cache_ptr,
            positions_ptr + first + tokens,
            axes_ptr,
            axis_stride,
            NUM_AXES,
            HALF,
            mask=exists,
        )
        offsets = tokens[:, :, None] * STATE_SIZE + columns
        mask = (tl.arange(0, ANGLE_TOKENS)[:, None, None] < num_tokens - first) & (columns < HALF)
        tile_ptr = states_ptr + tl.cast(first, tl.int64) * STATE_SIZE
        tl.store(tile_ptr + COS_COLUMN + offsets, cos, mask=mask)
        tl.store(tile_ptr + SIN_COLUMN + offsets, sin, mask=mask)


@triton.jit(do_not_specialize=["positions_ptr", "axis_stride", "num_tokens"])
def sparse_inputs_kernel(
    positions_ptr,
    axes_ptr,
    axis_stride,
    cos_sin_cache_ptr,
    qkv_ptr,
    index_qk_ptr,
    q_weight_ptr,
    k_weight_ptr,
    index_weight_ptr,
    query_ptr,
    latents_ptr,
    states_ptr,
    index_query_ptr,
    gate_ptr,
    eps,
    num_tokens,
    NUM_AXES: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP_HEADS: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    INDEX_HEADS: tl.constexpr,
    Q_TOKENS: tl.constexpr,
    Q_HEADS: tl.constexpr,
    KV_TOKENS: tl.constexpr,
    INDEX_TOKENS: tl.constexpr,
    INDEX_TILE_HEADS: tl.constexpr,
):
    # A gate follows each query head.
    Q_SIZE: tl.constexpr = KV_HEADS * GROUP_HEADS * 2 * HEAD_SIZE
    QKV_STRIDE: tl.constexpr = Q_SIZE + 2 * KV_HEADS * HEAD_SIZE
    INDEX_STRIDE: tl.constexpr = (INDEX_HEADS + 1) * INDEX_SIZE
    dealt = tl.full((), 0, tl.int32)
    for kv_head in range(KV_HEADS):
        dealt = norm_rotate_heads(
            qkv_ptr + kv_head * GROUP_HEADS * 2 * HEAD_SIZE,
            QKV_STRIDE,
            query_ptr + kv_head * PADDED_HEADS * LATENT_SIZE,
            q_weight_ptr,
            eps,
            cos_sin_cache_ptr,
            positions_ptr,
            num_tokens,
            dealt,
            NUM_HEADS=GROUP_HEADS,
            HEAD_STRIDE=2 * HEAD_SIZE,
            HEAD_SIZE=HEAD_SIZE,
            ROTARY_DIM=ROTARY_DIM,
            TOKENS=Q_TOKENS,
            HEADS=Q_HEADS,
            ZERO_CENTRED=True,
            axes_ptr=axes_ptr,
            axis_stride=axis_stride,
            NUM_AXES=NUM_AXES,
            TARGET_STRIDE=KV_HEADS * PADDED_HEADS * LATENT_SIZE,
            TARGET_HEAD_STRIDE=LATENT_SIZE,
        )
    dealt = norm_rotate_heads(
        qkv_ptr + Q_SIZE,
        QKV_STRIDE,
        latents_ptr,
        k_weight_ptr,
        eps,
        cos_sin_cache_ptr,
        positions_ptr,
        num_tokens,
        dealt,
        NUM_HEADS=KV_HEADS,
        HEAD_STRIDE=HEAD_SIZE,
        HEAD_SIZE=HEAD_SIZE,
        ROTARY_DIM=ROTARY_DIM,
        TOKENS=KV_TOKENS,
        HEADS=1,
        ZERO_CENTRED=True,
        axes_ptr=axes_ptr,
        axis_stride=axis_stride,
        NUM_AXES=NUM_AXES,
        TARGET_STRIDE=KV_HEADS * LATENT_SIZE,
        TARGET_HEAD_STRIDE=LATENT_SIZE,
    )
    dealt = norm_rotate_heads(
        index_qk_ptr,
        INDEX_STRIDE,
        index_query_ptr,
        index_weight_ptr,
        eps,
        cos_sin_cache_ptr,
        positions_ptr,
        num_tokens,
        dealt,
        NUM_HEADS=INDEX_HEADS,
        HEAD_STRIDE=INDEX_SIZE,
        HEAD_SIZE=INDEX_SIZE,
        ROTARY_DIM=ROTARY_DIM,
        TOKENS=INDEX_TOKENS,
        HEADS=INDEX_TILE_HEADS,
        ZERO_CENTRED=True,
        axes_ptr=axes_ptr,
        axis_stride=axis_stride,
        NUM_AXES=NUM_AXES,
    )
    dealt = copy_heads(
        qkv_ptr + Q_SIZE + KV_HEADS * HEAD_SIZE,
        QKV_STRIDE,
        latents_ptr + HEAD_SIZE,
        num_tokens,
        dealt,
        NUM_HEADS=KV_HEADS,
        HEAD_STRIDE=HEAD_SIZE,
        HEAD_SIZE=HEAD_SIZE,
        TOKENS=KV_TOKENS,
        HEADS=1,
        TARGET_STRIDE=KV_HEADS * LATENT_SIZE,
        TARGET_HEAD_STRIDE=LATENT_SIZE,
    )
    dealt = copy_heads(
        qkv_ptr + HEAD_SIZE,
        QKV_STRIDE,
        gate_ptr,
        num_tokens,
        dealt,
        NUM_HEADS=KV_HEADS * GROUP_HEADS,
        HEAD_STRIDE=2 * HEAD_SIZE,
        HEAD_SIZE=HEAD_SIZE,
        TOKENS=Q_TOKENS,
        HEADS=Q_HEADS,
        SIGMOID=True,
    )
    dealt = copy_heads(
        index_qk_ptr + INDEX_HEADS * INDEX_SIZE,
        INDEX_STRIDE,
        states_ptr,
        num_tokens,
        dealt,
        NUM_HEADS=1,
        HEAD_STRIDE=INDEX_SIZE,
        HEAD_SIZE=INDEX_SIZE,
        TOKENS=KV_TOKENS,
        HEADS=1,
        TARGET_STRIDE=STATE_SIZE,
    )
    _store_angles(
        states_ptr,
        cos_sin_cache_ptr,
        positions_ptr,
        axes_ptr,
        axis_stride,
        num_tokens,
        dealt,
        NUM_AXES,
        HALF=ROTARY_DIM // 2,
    )


def sparse_inputs(
    positions: Tensor,
    axes: Tensor | None,
    cos_sin_cache: Tensor,
    qkv: Tensor,
    index_qk: Tensor,
    norm_weights: tuple[Tensor, Tensor, Tensor],
    eps: float,
    num_kv_heads: int,
    padded_heads: int,
) -> Inputs:
    """The norms are the query's, the key's and the index query's. `axes` is as for `rotate`."""
    tiling.check_positions(positions, qkv, axes)
    head_size, index_size, latent_size = HEAD_SIZE.value, INDEX_SIZE.value, LATENT_SIZE.value
    num_tokens, rotary_dim = len(qkv), cos_sin_cache.shape[1]
    num_heads = qkv.shape[1] // (2 * head_size) - num_kv_heads
    index_heads = index_qk.shape[1] // index_size - 1
    # One launch clears both.
    widths = [num_kv_heads * padded_heads * latent_size, STATE_SIZE.value]
    query, states = qkv.new_zeros(num_tokens * sum(widths)).split([num_tokens * w for w in widths])
    inputs = Inputs(
        query=query.view(num_tokens, -1, latent_size),
        latents=qkv.new_empty(num_tokens, num_kv_heads * latent_size),
        index_states=states.view(num_tokens, -1),
        index_query=qkv.new_empty(num_tokens, index_heads, index_size),
        gate=qkv.new_empty(num_tokens, num_kv_heads, num_heads // num_kv_heads, head_size),
    )
    positions, axes, axis_stride, num_axes = tiling.position_arguments(positions, axes)
    q_tile = tile_for(num_heads // num_kv_heads, head_size, rotary_dim, qkv.itemsize)
    kv_tile = tile_for(1, head_size, rotary_dim, qkv.itemsize)
    index_tile = tile_for(index_heads, index_size, rotary_dim, qkv.itemsize)
    num_tiles = 2 * q_tile.needed_for(num_tokens, num_heads)
    num_tiles += kv_tile.needed_for(num_tokens, 2 * num_kv_heads + 2)
    num_tiles += index_tile.needed_for(num_tokens, index_heads)
    q_weight, k_weight, index_weight = norm_weights
    sparse_inputs_kernel[tiling.token_grid(num_tiles)](
        positions_ptr=positions,
        axes_ptr=axes,
        axis_stride=axis_stride,
        cos_sin_cache_ptr=cos_sin_cache,
        qkv_ptr=qkv.contiguous(),
        index_qk_ptr=index_qk.contiguous(),
        q_weight_ptr=q_weight,
        k_weight_ptr=k_weight,
        index_weight_ptr=index_weight,
        query_ptr=inputs.query,
        latents_ptr=inputs.latents,
        states_ptr=inputs.index_states,
        index_query_ptr=inputs.index_query,
        gate_ptr=inputs.gate,
        eps=eps,
        num_tokens=num_tokens,
        NUM_AXES=num_axes,
        ROTARY_DIM=rotary_dim,
        KV_HEADS=num_kv_heads,
        GROUP_HEADS=num_heads // num_kv_heads,
        PADDED_HEADS=padded_heads,
        INDEX_HEADS=index_heads,
        Q_TOKENS=q_tile.tokens,
        Q_HEADS=q_tile.heads,
        KV_TOKENS=kv_tile.tokens,
        INDEX_TOKENS=index_tile.tokens,
        INDEX_TILE_HEADS=index_tile.heads,
    )
    return inputs
