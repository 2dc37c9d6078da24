"""The context and query rows of a DFlash or DSpark draft step.

Huawei's compiler drops the mask of a load in vLLM's kernel, and makes over a thousand scalar steps
of it. Here every mask is a prefix of its tile, and vectors are 32-bit.
"""

import triton
import triton.language as tl
from vllm.v1.worker.gpu.spec_decode.dflash.speculator import _pad_dflash_inputs

from vllm_ascend.kernels.runner.slot_mapping import in_shard, slots_of


@triton.jit(do_not_specialize=["num_reqs"])
def dflash_inputs_kernel(
    out_input_ids_ptr,
    out_query_positions_ptr,
    out_is_padding_ptr,
    out_query_start_loc_ptr,
    out_seq_lens_ptr,
    out_query_slot_mapping_ptr,
    out_context_positions_ptr,
    out_context_slot_mapping_ptr,
    out_sample_indices_ptr,
    out_sample_pos_ptr,
    out_sample_idx_mapping_ptr,
    out_temperature_ptr,
    out_seeds_ptr,
    target_positions_ptr,
    target_query_start_loc_ptr,
    idx_mapping_ptr,
    last_sampled_ptr,
    next_prefill_tokens_ptr,
    num_sampled_ptr,
    num_rejected_ptr,
    temperature_ptr,
    seeds_ptr,
    block_table_ptr,
    block_table_stride,
    parallel_drafting_token_id,
    block_size,
    block_stride,
    num_query_per_req,
    num_speculative_steps,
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
    tl.static_assert(PAD_SLOT_ID == -1)
    req_idx, part = tl.program_id(0), tl.program_id(1)
    if req_idx >= num_reqs:
        if part == 0:
            _pad_dflash_inputs(
                out_input_ids_ptr,
                out_query_positions_ptr,
                out_is_padding_ptr,
                out_query_start_loc_ptr,
                out_seq_lens_ptr,
                out_query_slot_mapping_ptr,
                out_sample_indices_ptr,
                out_sample_pos_ptr,
                out_sample_idx_mapping_ptr,
                req_idx - num_reqs,
                num_reqs,
                num_query_per_req,
                num_speculative_steps,
                max_num_reqs,
                max_num_tokens,
                PAD_SLOT_ID,
                BLOCK_SIZE,
                NUM_PAD_PROGRAMS,
            )
        return

    lanes = part * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    table_row = block_table_ptr + req_idx * block_table_stride
    start = tl.load(target_query_start_loc_ptr + req_idx)
    scheduled = tl.load(target_query_start_loc_ptr + (req_idx + 1)) - start
    accepted = scheduled - tl.load(num_rejected_ptr + req_idx)

    # Context: the target's rows, of which the rejected ones get position 0 and no slot.
    context_rows = start + lanes
    positions = tl.load(target_positions_ptr + context_rows, mask=lanes < accepted, other=0)
    tl.store(out_context_positions_ptr + context_rows, positions, mask=lanes < scheduled)
    places, is_stored = in_shard(
        positions.to(tl.int32), lanes < accepted, cp_rank, CP_SIZE, CP_INTERLEAVE
    )
    slots = slots_of(
        places,
        is_stored,
        table_row,
        block_table_stride,
        block_size,
        block_stride,
        NULL_SLOT=False,
    )
    tl.store(out_context_slot_mapping_ptr + context_rows, slots, mask=lanes < scheduled)

    # Queries: the newest token as anchor, then mask tokens.
    req_state_idx = tl.load(idx_mapping_ptr + req_idx)
    sampled = tl.load(last_sampled_ptr + req_state_idx).to(tl.int32)
    prefilled = tl.load(next_prefill_tokens_ptr + req_state_idx).to(tl.int32)
    anchor = tl.where(tl.load(num_sampled_ptr + req_idx) > 0, sampled, prefilled)
    anchor_position = tl.load(target_positions_ptr + (start + accepted - 1)).to(tl.int32) + 1
    first_row = req_idx * num_query_per_req
    rows, is_query = first_row + lanes, lanes < num_query_per_req
    query_positions = anchor_position + lanes
    in_model = lanes < tl.minimum(num_query_per_req, max_model_len - anchor_position)
    places, is_stored = in_shard(query_positions, in_model, cp_rank, CP_SIZE, CP_INTERLEAVE)
    slots = slots_of(
        places,
        is_stored,
        table_row,
        block_table_stride,
        block_size,
        block_stride,
        NULL_SLOT=False,
    )
    tokens = tl.where(lanes == 0, anchor, parallel_drafting_token_id)
    tl.store(out_input_ids_ptr + rows, tokens, mask=is_query)
    tl.store(out_is_padding_ptr + rows, False, mask=is_query)
    tl.store(
        out_query_positions_ptr + rows,
        tl.minimum(query_positions, max_model_len - 1),
        mask=is_query,
    )
    tl.store(out_query_slot_mapping_ptr + rows, slots, mask=is_query)

    # Samples: DSpark's rows each predict the next token, DFlash's mask rows their own.
    SKIPPED: tl.constexpr = 0 if SAMPLE_FROM_ANCHOR else 1
    samples = req_idx * num_speculative_steps + lanes
    is_sample = lanes < num_query_per_req - SKIPPED
    tl.store(out_sample_indices_ptr + samples, rows + SKIPPED, mask=is_sample)
    tl.store(out_sample_pos_ptr + samples, query_positions + 1, mask=is_sample)
    tl.store(out_sample_idx_mapping_ptr + samples, req_state_idx, mask=is_sample)

    if part == 0:
        tl.store(out_query_start_loc_ptr + req_idx, first_row)
        length = tl.minimum(anchor_position + num_query_per_req, max_model_len)
        tl.store(out_seq_lens_ptr + req_idx, length)
        tl.store(out_temperature_ptr + req_state_idx, tl.load(temperature_ptr + req_state_idx))
        tl.store(out_seeds_ptr + req_state_idx, tl.load(seeds_ptr + req_state_idx))
