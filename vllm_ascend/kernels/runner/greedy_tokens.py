"""A greedy draft's tokens, in one pass over its logits. Off CUDA, vLLM takes three and a copy."""

# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl

from vllm_ascend.kernels.runner.segment_peaks import (
    first_reaching,
    load_logits,
    segment_peaks,
    without_nan,
)


@triton.jit
def greedy_tokens_kernel(
    tokens,
    logits,
    logits_stride,
    vocab_size,
    peaks,
    num_segments,
    SEGMENTS: tl.constexpr,
    SEGMENT: tl.constexpr,
):
    index = tl.program_id(0).to(tl.int64)
    row_peaks = load_logits(peaks + index * num_segments, 0, num_segments, SEGMENTS)
    row, peak = logits + index * logits_stride, tl.max(row_peaks, axis=0)
    start = first_reaching(row_peaks, peak) * SEGMENT
    segment = without_nan(load_logits(row, start, vocab_size, SEGMENT).to(tl.float32))
    tl.store(tokens + index, start + first_reaching(segment, peak))


def greedy_tokens(logits: torch.Tensor) -> torch.Tensor:
    """The first of each row's likeliest tokens. NaN counts as -inf, as in vLLM's."""
    assert logits.stride(1) == 1
    peaks, segment = segment_peaks(logits)
    tokens = logits.new_empty(len(logits), dtype=torch.int64)
    greedy_tokens_kernel[(len(logits),)](
        tokens, logits, logits.stride(0), logits.shape[1], peaks, peaks.shape[1],
        SEGMENTS=triton.next_power_of_2(peaks.shape[1]), SEGMENT=segment,
    )  # fmt: skip
    return tokens
