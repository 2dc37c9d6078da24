"""A greedy draft's tokens, in one pass over its logits. Off CUDA, vLLM takes three and a copy."""

import torch
import triton
import triton.language as tl

from vllm_ascend.kernels.runner.segment_peaks import (
    best_token,
    load_logits,
    load_peaks,
    store_greedy_peaks,
    vocab_layout,
)


@triton.jit
def segment_peaks_kernel(
    peaks,
    peaks_stride,
    logits,
    logits_stride,
    vocab_size,
    TILE_SIZE: tl.constexpr,
    SEGMENT_SIZE: tl.constexpr,
):
    tile_idx = tl.program_id(0)
    logit_idx = tl.program_id(1).to(tl.int64)
    row = logits + logit_idx * logits_stride
    tile = load_logits(row, tile_idx * TILE_SIZE, vocab_size, TILE_SIZE)
    store_greedy_peaks(
        peaks + logit_idx * peaks_stride, tile, tile_idx, SEGMENT_SIZE, SKIP_NAN=True
    )


@triton.jit
def greedy_tokens_kernel(
    tokens,
    peaks,
    peaks_stride,
    logits,
    logits_stride,
    vocab_size,
    SEGMENT_SIZE: tl.constexpr,
    NUM_SEGMENTS: tl.constexpr,
):
    logit_idx = tl.program_id(0).to(tl.int64)
    row = logits + logit_idx * logits_stride
    row_peaks = load_peaks(peaks + logit_idx * peaks_stride, vocab_size, SEGMENT_SIZE, NUM_SEGMENTS)
    tl.store(
        tokens + logit_idx, best_token(row, vocab_size, row_peaks, SEGMENT_SIZE, SKIP_NAN=True)
    )


def greedy_tokens(logits: torch.Tensor) -> torch.Tensor:
    """The first of each row's likeliest tokens. NaN counts as -inf, as in vLLM's."""
    assert logits.stride(1) == 1
    num_logits, vocab_size = logits.shape
    layout = vocab_layout(vocab_size)
    peaks = logits.new_empty(num_logits, layout.num_segments, dtype=torch.float32)
    tokens = logits.new_empty(num_logits, dtype=torch.int64)
    shared = {
        "peaks": peaks,
        "peaks_stride": layout.num_segments,
        "logits": logits,
        "logits_stride": logits.stride(0),
        "vocab_size": vocab_size,
        "SEGMENT_SIZE": layout.segment_size,
    }
    segment_peaks_kernel[layout.num_tiles, num_logits](TILE_SIZE=layout.tile_size, **shared)
    greedy_tokens_kernel[(num_logits,)](tokens, NUM_SEGMENTS=layout.padded_num_segments, **shared)
    return tokens
