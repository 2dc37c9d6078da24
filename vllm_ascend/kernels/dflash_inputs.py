"""The context and query rows of a DFlash or DSpark draft step.

Huawei's compiler turns three masked stores of vLLM's kernel into unlocked rewrites of a whole
tile, so neighbouring requests would undo each other's sample indices. It also makes thirteen
scalar loops of it. Here every mask is a prefix of its tile, and vectors are 32-bit.
"""

# mypy: allow-untyped-defs

import triton
import triton.language as tl
from vllm.v1.worker.gpu.spec_decode.dflash.speculator import _pad_dflash_inputs

from vllm_ascend.kernels.paging import slots_of


@triton.jit(do_not_specialize=["num_reqs"])
def dflash_inputs_kernel(
    input_ids,
    query_positions,
    is_padding,
    query_start_loc,
    seq_lens,
    query_slots,
    context_positions,
    context_slots,
    sample_indices,
    sample_positions,
    sample_states,
    temperatures,
    seeds,
    target_positions,
    target_query_start_loc,
    idx_mapping,
    last_sampled,
    next_prefill_tokens,
    num_sampled,
    num_rejected,
    target_temperatures,
    target_seeds,
    block_table,
    table_width,
    mask_token,
    block_size,
    block_stride,
    num_queries,
    num_steps,
    max_num_reqs,
    max_num_tokens,
    max_model_len,
    cp_rank,
    num_reqs,
    SAMPLE_FROM_ANCHOR: tl.constexpr,
    PAD_SLOT_ID: tl.constexpr,
    CP_SIZE: tl.constexpr,
    CP_INTERLEAVE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    NUM_PAD_PROGRAMS: tl.constexpr,
):
    tl.static_assert(CP_SIZE == 1, "context parallelism is not supported")
    tl.static_assert(PAD_SLOT_ID == -1)
    request, part = tl.program_id(0), tl.program_id(1)
    if request >= num_reqs:
        if part == 0:
            _pad_dflash_inputs(
                input_ids,
                query_positions,
                is_padding,
                query_start_loc,
                seq_lens,
                query_slots,
                sample_indices,
                sample_positions,
                sample_states,
                request - num_reqs,
                num_reqs,
                num_queries,
                num_steps,
                max_num_reqs,
                max_num_tokens,
                PAD_SLOT_ID,
                BLOCK_SIZE,
                NUM_PAD_PROGRAMS,
            )
        return

    lanes = part * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    table_row = block_table + request * table_width
    start = tl.load(target_query_start_loc + request)
    scheduled = tl.load(target_query_start_loc + (request + 1)) - start
    accepted = scheduled - tl.load(num_rejected + request)

    # Context: the target's rows, of which the rejected ones get position 0 and no slot.
    context_rows = start + lanes
    positions = tl.load(target_positions + context_rows, mask=lanes < accepted, other=0)
    tl.store(context_positions + context_rows, positions, mask=lanes < scheduled)
    slots = slots_of(
        positions.to(tl.int32), lanes < accepted, table_row, table_width, block_size, block_stride,
        NULL_SLOT=False,
    )  # fmt: skip
    tl.store(context_slots + context_rows, slots, mask=lanes < scheduled)

    # Queries: the newest token as anchor, then mask tokens.
    state = tl.load(idx_mapping + request)
    sampled = tl.load(last_sampled + state).to(tl.int32)
    prefilled = tl.load(next_prefill_tokens + state).to(tl.int32)
    anchor = tl.where(tl.load(num_sampled + request) > 0, sampled, prefilled)
    anchor_position = tl.load(target_positions + (start + accepted - 1)).to(tl.int32) + 1
    first_row = request * num_queries
    rows, is_query = first_row + lanes, lanes < num_queries
    wanted = anchor_position + lanes
    in_model = lanes < tl.minimum(num_queries, max_model_len - anchor_position)
    slots = slots_of(
        wanted, in_model, table_row, table_width, block_size, block_stride, NULL_SLOT=False
    )
    tl.store(input_ids + rows, tl.where(lanes == 0, anchor, mask_token), mask=is_query)
    tl.store(is_padding + rows, False, mask=is_query)
    tl.store(query_positions + rows, tl.minimum(wanted, max_model_len - 1), mask=is_query)
    tl.store(query_slots + rows, slots, mask=is_query)

    # Samples: DSpark's rows each predict the next token, DFlash's mask rows their own.
    SKIPPED: tl.constexpr = 0 if SAMPLE_FROM_ANCHOR else 1
    samples, is_sample = request * num_steps + lanes, lanes < num_queries - SKIPPED
    tl.store(sample_indices + samples, rows + SKIPPED, mask=is_sample)
    tl.store(sample_positions + samples, wanted + 1, mask=is_sample)
    tl.store(sample_states + samples, state, mask=is_sample)

    if part == 0:
        tl.store(query_start_loc + request, first_row)
        tl.store(seq_lens + request, tl.minimum(anchor_position + num_queries, max_model_len))
        tl.store(temperatures + state, tl.load(target_temperatures + state))
        tl.store(seeds + state, tl.load(target_seeds + state))
