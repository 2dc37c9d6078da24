"""A greedy draft's tokens, in one pass over its logits. Off CUDA, vLLM takes three and a copy."""

import torch
import triton
import triton.language as tl

from vllm_ascend.kernels.runner.segment_peaks import best_token, load_logits, segment_peaks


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
    tl.store(tokens + index, best_token(row, vocab_size, row_peaks, peak, SEGMENT, SKIP_NAN=True))


def greedy_tokens(logits: torch.Tensor) -> torch.Tensor:
    """The first of each row's likeliest tokens. NaN counts as -inf, as in vLLM's."""
    assert logits.stride(1) == 1
    peaks, segment = segment_peaks(logits)
    tokens = logits.new_empty(len(logits), dtype=torch.int64)
    greedy_tokens_kernel[(len(logits),)](
        tokens=tokens,
        logits=logits,
        logits_stride=logits.stride(0),
        vocab_size=logits.shape[1],
        peaks=peaks,
        num_segments=peaks.shape[1],
        SEGMENTS=triton.next_power_of_2(peaks.shape[1]),
        SEGMENT=segment,
    )
    return tokens
