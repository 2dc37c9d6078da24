"""The row that completes a group pools its tokens' index states into one key.

A pooled key is seen only from that row on, and that row always writes it afresh. So one that holds
a rejected draft is replaced before anything that counts can read it.
"""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from vllm_ascend.attention.pooled.kernels.lists import Layout
from vllm_ascend.attention.pooled.kernels.places import (
    BLOCK_SIZE,
    GROUP_SIZE,
    INDEX_SIZE,
    pooled_keys_of,
    ring_state_of,
)
from vllm_ascend.kernels.layers.tiling import token_grid

# Where the cosines and the sines lie in the state of a key that is rotated once it is pooled.
COS_COLUMN = tl.constexpr(INDEX_SIZE.value)
SIN_COLUMN = tl.constexpr(INDEX_SIZE.value * 3 // 2)


@dataclass(frozen=True)
class MeanPooling:
    """The keys' mean, normalised, and rotated in the neox style by the first token's angles."""

    norm_weight: Tensor  # The norm multiplies by one more than this.
    eps: float
    rotary_dim: int


@dataclass(frozen=True)
class SoftmaxPooling:
    """Each channel by a softmax over the tokens' gates, which follow their keys in a state."""

    ape: Tensor  # A bias for the gates of each token of a group.


@triton.jit
def _load_member(member, num_earlier, rows_ptr, row_stride, ring_ptr, columns, WIDTH: tl.constexpr):
    """Some columns of a token's state. The group's `num_earlier` first are of earlier steps."""
    lanes = tl.arange(0, triton.next_power_of_2(WIDTH))
    if member < num_earlier:
        state_ptr = ring_ptr + member * 2 * INDEX_SIZE
        values = tl.load(state_ptr + columns + lanes, mask=lanes < WIDTH, other=0.0)
    else:
        values = tl.load(
            rows_ptr + member * row_stride + columns + lanes, mask=lanes < WIDTH, other=0.0
        )
    return values.to(tl.float32)


@triton.jit
def _mean(num_earlier, rows_ptr, row_stride, ring_ptr, columns, WIDTH: tl.constexpr):
    total = _load_member(0, num_earlier, rows_ptr, row_stride, ring_ptr, columns, WIDTH)
    for member in tl.static_range(1, GROUP_SIZE):
        total += _load_member(member, num_earlier, rows_ptr, row_stride, ring_ptr, columns, WIDTH)
    return total * (1.0 / GROUP_SIZE)


@triton.jit
def _scaled(values, scale, weight_ptr, WIDTH: tl.constexpr):
    lanes = tl.arange(0, values.shape[0])
    weight = tl.load(weight_ptr + lanes, mask=lanes < WIDTH, other=0.0).to(tl.float32)
    return values * scale * (1.0 + weight)


@triton.jit
def _pool_by_mean(
    key_ptr, num_earlier, rows_ptr, row_stride, ring_ptr, weight_ptr, eps, HALF: tl.constexpr
):
    """A key is loaded in pieces, since Triton cannot slice a tile."""
    x1 = _mean(num_earlier, rows_ptr, row_stride, ring_ptr, 0, HALF)
    x2 = _mean(num_earlier, rows_ptr, row_stride, ring_ptr, HALF, HALF)
    key = _mean(num_earlier, rows_ptr, row_stride, ring_ptr, 0, INDEX_SIZE)
    scale = tl.rsqrt(tl.sum(key * key, axis=0) * (1.0 / INDEX_SIZE) + eps)
    columns = tl.arange(0, INDEX_SIZE)
    key = _scaled(key, scale, weight_ptr, INDEX_SIZE)
    tl.store(key_ptr + columns, key, mask=columns >= 2 * HALF)
    x1 = _scaled(x1, scale, weight_ptr, HALF)
    x2 = _scaled(x2, scale, weight_ptr + HALF, HALF)
    cos = _load_member(0, num_earlier, rows_ptr, row_stride, ring_ptr, COS_COLUMN, HALF)
    sin = _load_member(0, num_earlier, rows_ptr, row_stride, ring_ptr, SIN_COLUMN, HALF)
    lanes = tl.arange(0, x1.shape[0])
    tl.store(key_ptr + lanes, x1 * cos - x2 * sin, mask=lanes < HALF)
    tl.store(key_ptr + HALF + lanes, x2 * cos + x1 * sin, mask=lanes < HALF)


@triton.jit
def _pool_by_softmax(key_ptr, num_earlier, rows_ptr, row_stride, ring_ptr, ape_ptr):
    columns = tl.arange(0, INDEX_SIZE)
    peak = tl.full((INDEX_SIZE,), -1e30, tl.float32)
    total = tl.zeros((INDEX_SIZE,), tl.float32)
    pooled = tl.zeros((INDEX_SIZE,), tl.float32)
    for member in tl.static_range(GROUP_SIZE):
        key = _load_member(member, num_earlier, rows_ptr, row_stride, ring_ptr, 0, INDEX_SIZE)
        gates = _load_member(
            member, num_earlier, rows_ptr, row_stride, ring_ptr, INDEX_SIZE, INDEX_SIZE
        )
        gates += tl.load(ape_ptr + member * INDEX_SIZE + columns).to(tl.float32)
        new_peak = tl.maximum(peak, gates)
        rescale = tl.exp(peak - new_peak)
        weights = tl.exp(gates - new_peak)
        pooled = pooled * rescale + weights * key
        total = total * rescale + weights
        peak = new_peak
    tl.store(key_ptr + columns, pooled / total)


@triton.jit(do_not_specialize=["query_start_loc_ptr", "slot_mapping_ptr", "num_tokens"])
def pool_groups_kernel(
    query_start_loc_ptr,
    token_to_req_ptr,
    slot_mapping_ptr,
    states_ptr,
    cache_ptr,
    num_tokens,
    STATES_STRIDE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    ape_ptr=None,
    norm_weight_ptr=None,
    eps=0.0,
    ROTARY_DIM: tl.constexpr = 0,
):
    # Neighbouring tokens, since a stride could bring every group's last one to the same cores.
    share = tl.cdiv(num_tokens, tl.num_programs(0))
    first_token = tl.program_id(0) * share
    for token in range(first_token, tl.minimum((tl.program_id(0) + 1) * share, num_tokens)):
        request = tl.load(token_to_req_ptr + token)
        if request >= 0:  # Padding may have no slot.
            slot = tl.load(slot_mapping_ptr + token).to(tl.int64)
            if (slot >= 0) & (slot % GROUP_SIZE == GROUP_SIZE - 1):
                first_member = token - (GROUP_SIZE - 1)
                num_earlier = tl.load(query_start_loc_ptr + request) - first_member
                rows_ptr = states_ptr + tl.cast(first_member, tl.int64) * STATES_STRIDE
                ring_ptr = ring_state_of(cache_ptr, slot - (GROUP_SIZE - 1), KV_HEADS)
                key_ptr = pooled_keys_of(cache_ptr, slot, KV_HEADS)
                key_ptr += slot % BLOCK_SIZE // GROUP_SIZE * INDEX_SIZE
                if ape_ptr is not None:
                    _pool_by_softmax(
                        key_ptr, num_earlier, rows_ptr, STATES_STRIDE, ring_ptr, ape_ptr
                    )
                else:
                    _pool_by_mean(
                        key_ptr,
                        num_earlier,
                        rows_ptr,
                        STATES_STRIDE,
                        ring_ptr,
                        norm_weight_ptr,
                        eps,
                        HALF=ROTARY_DIM // 2,
                    )


def pool_groups(
    layout: Layout,
    slot_mapping: Tensor,
    states: Tensor,
    cache: Tensor,
    pooling: MeanPooling | SoftmaxPooling,
) -> None:
    """Call it before the step's states go into the ring, where they may replace those it needs."""
    options: dict[str, object]
    if isinstance(pooling, SoftmaxPooling):
        options = dict(ape_ptr=pooling.ape)
    else:
        options = dict(
            norm_weight_ptr=pooling.norm_weight, eps=pooling.eps, ROTARY_DIM=pooling.rotary_dim
        )
    pool_groups_kernel[token_grid(len(states))](
        query_start_loc_ptr=layout.query_start_loc,
        token_to_req_ptr=layout.token_to_req,
        slot_mapping_ptr=slot_mapping,
        states_ptr=states,
        cache_ptr=cache,
        num_tokens=len(states),
        STATES_STRIDE=states.stride(0),
        KV_HEADS=layout.heads_before_keys,
        **options,
    )
