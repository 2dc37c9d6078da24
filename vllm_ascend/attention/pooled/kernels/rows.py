"""Stores each token's latents and index state, and puts the indexer's rows in its order."""

import triton
import triton.language as tl
from torch import Tensor

from vllm_ascend.attention.latent.phases import row_by_phase
from vllm_ascend.attention.pooled.kernels.lists import Layout
from vllm_ascend.attention.pooled.kernels.places import (
    INDEX_SIZE,
    LATENT_SIZE,
    RING_SIZE,
    STATE_SIZE,
    latent_row,
    ring_state_of,
)
from vllm_ascend.kernels.layers.tiling import token_grid


@triton.jit
def _copy(source_ptr, target_ptr, WIDTH: tl.constexpr):
    lanes = tl.arange(0, triton.next_power_of_2(WIDTH))
    values = tl.load(source_ptr + lanes, mask=lanes < WIDTH)
    tl.store(target_ptr + lanes, values, mask=lanes < WIDTH)


@triton.jit(do_not_specialize=["query_start_loc_ptr", "slot_mapping_ptr", "num_tokens"])
def store_rows_kernel(
    query_start_loc_ptr,
    token_to_req_ptr,
    slot_mapping_ptr,
    latents_ptr,
    states_ptr,
    cache_ptr,
    index_query_ptr,
    phase_query_ptr,
    index_weights_ptr,
    phase_weights_ptr,
    num_tokens,
    LATENTS_STRIDE: tl.constexpr,
    STATES_STRIDE: tl.constexpr,
    QUERY_STRIDE: tl.constexpr,
    WEIGHTS_STRIDE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    INDEX_HEADS: tl.constexpr,
):
    for token in range(tl.program_id(0), num_tokens, tl.num_programs(0)):
        row = tl.cast(token, tl.int64)
        request = tl.load(token_to_req_ptr + token)
        if request >= 0:
            slot = tl.load(slot_mapping_ptr + token).to(tl.int64)
            if slot >= 0:
                if KV_HEADS > 0:
                    slot_ptr = cache_ptr + latent_row(slot, KV_HEADS) * LATENT_SIZE
                    _copy(latents_ptr + row * LATENTS_STRIDE, slot_ptr, KV_HEADS * LATENT_SIZE)
                # An earlier token would race with a later one for its place in the ring.
                if tl.load(query_start_loc_ptr + request + 1) - token <= RING_SIZE:
                    ring_ptr = ring_state_of(cache_ptr, slot, KV_HEADS)
                    _copy(states_ptr + row * STATES_STRIDE, ring_ptr, STATE_SIZE)
            if index_query_ptr is not None:
                first_head = row_by_phase(query_start_loc_ptr, request, token) * INDEX_HEADS
                query_ptr = phase_query_ptr + first_head * INDEX_SIZE
                _copy(index_query_ptr + row * QUERY_STRIDE, query_ptr, INDEX_HEADS * INDEX_SIZE)
                if index_weights_ptr is not None:
                    weights_ptr = phase_weights_ptr + first_head
                    _copy(index_weights_ptr + row * WEIGHTS_STRIDE, weights_ptr, INDEX_HEADS)


def store_rows(
    layout: Layout,
    slot_mapping: Tensor,
    latents: Tensor,
    states: Tensor,
    cache: Tensor,
    index_query: Tensor | None,
    index_weights: Tensor | None,
) -> tuple[Tensor | None, Tensor | None]:
    """Returns the last two by phase. It stores only latents that share the pooled keys' pages."""
    phase_query = None if index_query is None else index_query.new_empty(index_query.shape)
    phase_weights = None if index_weights is None else index_weights.new_empty(index_weights.shape)
    store_rows_kernel[token_grid(len(latents))](
        query_start_loc_ptr=layout.query_start_loc,
        token_to_req_ptr=layout.token_to_req,
        slot_mapping_ptr=slot_mapping,
        latents_ptr=latents,
        states_ptr=states,
        cache_ptr=cache,
        index_query_ptr=index_query,
        phase_query_ptr=phase_query,
        index_weights_ptr=index_weights,
        phase_weights_ptr=phase_weights,
        num_tokens=len(latents),
        LATENTS_STRIDE=latents.stride(0),
        STATES_STRIDE=states.stride(0),
        QUERY_STRIDE=0 if index_query is None else index_query.stride(0),
        WEIGHTS_STRIDE=0 if index_weights is None else index_weights.stride(0),
        KV_HEADS=layout.heads_before_keys,
        INDEX_HEADS=0 if index_query is None else index_query.shape[1],
    )
    return phase_query, phase_weights
