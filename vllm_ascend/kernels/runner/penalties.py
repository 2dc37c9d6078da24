"""Repetition, frequency and presence penalties.

vLLM's kernel overflows the Unified Buffer, and with a smaller tile it still unpacks the prompt's
bits one at a time, for the whole vocabulary of every row.
"""

import triton
import triton.language as tl

from vllm_ascend.kernels.runner.bits import load_bits


@triton.heuristics({"BLOCK_SIZE": lambda _: 2048})
@triton.jit
def penalties_kernel(
    logits_ptr,
    logits_stride,
    expanded_idx_mapping_ptr,
    token_ids_ptr,
    expanded_local_pos_ptr,
    repetition_penalty_ptr,
    frequency_penalty_ptr,
    presence_penalty_ptr,
    prompt_bin_mask_ptr,
    prompt_bin_mask_stride,
    output_bin_counts_ptr,
    output_bin_counts_stride,
    vocab_size,
    BLOCK_SIZE: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    req_state_idx = tl.load(expanded_idx_mapping_ptr + row).to(tl.int64)
    repetition = tl.load(repetition_penalty_ptr + req_state_idx)
    frequency = tl.load(frequency_penalty_ptr + req_state_idx)
    presence = tl.load(presence_penalty_ptr + req_state_idx)
    if (repetition != 1.0) | (frequency != 0.0) | (presence != 0.0):
        start = tl.program_id(1) * BLOCK_SIZE
        tokens = start + tl.arange(0, BLOCK_SIZE)
        in_vocab = tokens < vocab_size
        counts = tl.load(
            output_bin_counts_ptr + req_state_idx * output_bin_counts_stride + tokens, mask=in_vocab
        )
        counts = counts.to(tl.float32)
        # The drafts that lead to this row count as output.
        for back in range(tl.load(expanded_local_pos_ptr + row)):
            counts += tl.where(tokens == tl.load(token_ids_ptr + (row - back)), 1.0, 0.0)
        in_output = counts > 0
        in_prompt = load_bits(
            prompt_bin_mask_ptr + req_state_idx * prompt_bin_mask_stride,
            start,
            vocab_size,
            BLOCK_SIZE,
        )

        tile = logits_ptr + row * logits_stride + tokens
        logits = tl.load(tile, mask=in_vocab).to(tl.float32)
        penalised = logits * tl.where(logits > 0, 1.0 / repetition, repetition)
        logits = tl.where(in_prompt | in_output, penalised, logits) - frequency * counts
        tl.store(tile, logits - tl.where(in_output, presence, 0.0), mask=in_vocab)
