"""The largest logit of each segment of a row, which tells a later launch where to look."""

import functools
from dataclasses import dataclass

import triton
import triton.language as tl

_TILE = 8192
_SEGMENT = 256


@dataclass(frozen=True)
class VocabLayout:
    """A program reads one tile of a row, which is a whole number of segments."""

    tile_size: int
    segment_size: int
    num_tiles: int
    num_segments: int
    padded_num_tiles: int
    padded_num_segments: int


@functools.cache
def vocab_layout(vocab_size: int) -> VocabLayout:
    tile_size = min(_TILE, triton.next_power_of_2(vocab_size))
    segment_size = min(_SEGMENT, tile_size)
    num_tiles = triton.cdiv(vocab_size, tile_size)
    num_segments = num_tiles * tile_size // segment_size
    return VocabLayout(
        tile_size=tile_size,
        segment_size=segment_size,
        num_tiles=num_tiles,
        num_segments=num_segments,
        padded_num_tiles=triton.next_power_of_2(num_tiles),
        padded_num_segments=triton.next_power_of_2(num_segments),
    )


@triton.jit
def load_logits(row, start, vocab_size, BLOCK_SIZE: tl.constexpr):
    tokens = start + tl.arange(0, BLOCK_SIZE)
    return tl.load(row + tokens, mask=tokens < vocab_size, other=float("-inf"))


@triton.jit
def load_peaks(row_peaks, vocab_size, SEGMENT_SIZE: tl.constexpr, NUM_SEGMENTS: tl.constexpr):
    return load_logits(row_peaks, 0, tl.cdiv(vocab_size, SEGMENT_SIZE), NUM_SEGMENTS)


@triton.jit
def _without_nan(values):
    return tl.where(values == values, values, float("-inf"))


@triton.jit
def _larger(a, b):
    return tl.maximum(a, b)


@triton.jit
def _larger_or_nan(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def peak_of(values):
    """Along the last axis. `tl.max` would first spend three passes on replacing NaNs."""
    return tl.reduce(values, len(values.shape) - 1, _larger_or_nan)


@triton.jit
def first_reaching(values, peak):
    """The first lane that is not below `peak`, as NaN is not, or else the number of lanes."""
    lanes = tl.arange(0, values.shape[0])
    return tl.min(tl.where(values < peak, values.shape[0], lanes), axis=0)


@triton.jit
def store_greedy_peaks(
    row_peaks, tile, tile_idx, SEGMENT_SIZE: tl.constexpr, SKIP_NAN: tl.constexpr
):
    """The peaks of one tile. Only the highest of a row are sure to be exact."""
    SEGMENTS: tl.constexpr = tile.shape[0] // SEGMENT_SIZE
    tile = tl.reshape(tile, (SEGMENTS, SEGMENT_SIZE))
    peaks = tl.zeros((SEGMENTS,), tl.float32)
    is_done = False
    if tile.dtype == tl.bfloat16:
        # The vector unit must widen bf16 to compare it, but positive floats order as their
        # bits. Any other peak comes out too low, which is harmless beside a positive one.
        peak_bits = tl.reduce(tile.to(tl.int16, bitcast=True), 1, _larger).to(tl.int32)
        peaks = (peak_bits << 16).to(tl.float32, bitcast=True)
        highest = tl.max(peak_bits, axis=0)
        is_done = (highest > 0) & (highest <= 0x7F80)  # Above infinity's bits are NaN's.
    if not is_done:
        widened = tile.to(tl.float32)
        if SKIP_NAN:
            widened = _without_nan(widened)
        peaks = peak_of(widened)
    tl.store(row_peaks + tile_idx * SEGMENTS + tl.arange(0, SEGMENTS), peaks)


@triton.jit
def best_token(row, vocab_size, peaks, SEGMENT_SIZE: tl.constexpr, SKIP_NAN: tl.constexpr):
    peak = tl.max(peaks, axis=0)
    start = first_reaching(peaks, peak) * SEGMENT_SIZE
    segment = load_logits(row, start, vocab_size, SEGMENT_SIZE).to(tl.float32)
    if SKIP_NAN:
        segment = _without_nan(segment)
    return start + first_reaching(segment, peak)
