"""Repetition, frequency and presence penalties.

vLLM's kernel overflows the Unified Buffer, and with a smaller tile it still unpacks the prompt's
bits one at a time, for the whole vocabulary of every row.
"""

# mypy: allow-untyped-defs

import triton
import triton.language as tl

from vllm_ascend.kernels.bits import load_bits


@triton.heuristics({"BLOCK_SIZE": lambda _: 2048})
@triton.jit
def penalties_kernel(
    logits,
    logits_stride,
    row_states,
    input_ids,
    row_depths,
    repetition_penalties,
    frequency_penalties,
    presence_penalties,
    prompt_bits,
    prompt_bits_stride,
    output_counts,
    output_counts_stride,
    vocab_size,
    BLOCK_SIZE: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    state = tl.load(row_states + row).to(tl.int64)
    repetition = tl.load(repetition_penalties + state)
    frequency = tl.load(frequency_penalties + state)
    presence = tl.load(presence_penalties + state)
    if (repetition != 1.0) | (frequency != 0.0) | (presence != 0.0):
        start = tl.program_id(1) * BLOCK_SIZE
        tokens = start + tl.arange(0, BLOCK_SIZE)
        in_vocab = tokens < vocab_size
        counts = tl.load(output_counts + state * output_counts_stride + tokens, mask=in_vocab)
        counts = counts.to(tl.float32)
        # The drafts that lead to this row count as output.
        for back in range(tl.load(row_depths + row)):
            counts += tl.where(tokens == tl.load(input_ids + (row - back)), 1.0, 0.0)
        in_output = counts > 0
        in_prompt = load_bits(
            prompt_bits + state * prompt_bits_stride, start, vocab_size, BLOCK_SIZE
        )

        tile = logits + row * logits_stride + tokens
        values = tl.load(tile, mask=in_vocab).to(tl.float32)
        damped = values * tl.where(values > 0, 1.0 / repetition, repetition)
        values = tl.where(in_prompt | in_output, damped, values) - frequency * counts
        tl.store(tile, values - tl.where(in_output, presence, 0.0), mask=in_vocab)
