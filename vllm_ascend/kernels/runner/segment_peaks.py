"""The largest logit of each segment of each row, which tells verification where to look."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_TILE = 8192
_SEGMENT = 256


@triton.jit
def load_logits(row, start, vocab_size, WIDTH: tl.constexpr):
    tokens = start + tl.arange(0, WIDTH)
    return tl.load(row + tokens, mask=tokens < vocab_size, other=float("-inf"))


@triton.jit
def _without_nan(values):
    return tl.where(values == values, values, float("-inf"))


@triton.jit
def _first_reaching(values, peak):
    """NaN is not below the peak, so some lane always qualifies, and before any -inf padding."""
    lanes = tl.arange(0, values.shape[0])
    return tl.min(tl.where(values < peak, values.shape[0], lanes), axis=0)


@triton.jit
def best_token(row, vocab_size, row_peaks, peak, SEGMENT: tl.constexpr, SKIP_NAN: tl.constexpr):
    start = _first_reaching(row_peaks, peak) * SEGMENT
    segment = load_logits(row, start, vocab_size, SEGMENT).to(tl.float32)
    if SKIP_NAN:
        segment = _without_nan(segment)
    return start + _first_reaching(segment, peak)


@triton.jit
def _larger(a, b):
    return tl.maximum(a, b)


@triton.jit
def _larger_or_nan(a, b):
    """For `tl.max`, the compiler first spends three passes on replacing NaNs."""
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit(do_not_specialize_on_alignment=["row_states"])
def segment_peaks_kernel(
    peaks,
    peaks_stride,
    logits,
    logits_stride,
    vocab_size,
    row_states,
    temperatures,
    SEGMENTS: tl.constexpr,
    SEGMENT: tl.constexpr,
):
    row, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * SEGMENTS
    tile = load_logits(
        logits + row * logits_stride, first * SEGMENT, vocab_size, SEGMENTS * SEGMENT
    )
    tile = tl.reshape(tile, (SEGMENTS, SEGMENT))
    tile_peaks, is_done = tl.zeros((SEGMENTS,), tl.float32), False
    if tile.dtype == tl.bfloat16:
        is_greedy = True
        if temperatures is not None:
            is_greedy = tl.load(temperatures + tl.load(row_states + row)) == 0.0
        if is_greedy:
            # The vector unit must widen bf16 to compare it, but positive floats order as their
            # bits. Any other peak comes out too low, which is harmless beside a positive one.
            bits = tl.reduce(tile.to(tl.int16, bitcast=True), 1, _larger).to(tl.int32)
            tile_peaks, highest = (bits << 16).to(tl.float32, bitcast=True), tl.max(bits, axis=0)
            is_done = (highest > 0) & (highest <= 0x7F80)  # Above infinity's bits are NaN's.
    if not is_done:
        tile_fp32 = tile.to(tl.float32)
        if temperatures is None:
            tile_fp32 = _without_nan(tile_fp32)
        tile_peaks = tl.reduce(tile_fp32, 1, _larger_or_nan)
    tl.store(peaks + row * peaks_stride + first + tl.arange(0, SEGMENTS), tile_peaks)


def segment_peaks(
    logits: Tensor,
    row_states: Tensor | None = None,
    temperatures: Tensor | None = None,
) -> tuple[Tensor, int]:
    """The peaks, and a segment's width. In a greedy row, only the highest are sure to be exact.

    Without temperatures, every row is greedy, and NaN counts as -inf.
    """
    num_rows, vocab_size = logits.shape
    tile = min(_TILE, triton.next_power_of_2(vocab_size))
    segment = min(_SEGMENT, tile)
    num_tiles = triton.cdiv(vocab_size, tile)
    peaks = logits.new_empty(num_rows, num_tiles * tile // segment, dtype=torch.float32)
    segment_peaks_kernel[num_rows, num_tiles](
        peaks=peaks,
        peaks_stride=peaks.stride(0),
        logits=logits,
        logits_stride=logits.stride(0),
        vocab_size=vocab_size,
        row_states=row_states,
        temperatures=temperatures,
        SEGMENTS=tile // segment,
        SEGMENT=segment,
    )
    return peaks, segment
