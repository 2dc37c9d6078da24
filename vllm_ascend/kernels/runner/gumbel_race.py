"""Draw the token that vLLM's Gumbel noise picks, with the noise of only a few segments.

A token's noise is -log(-log(1 - u)), for a u that is hashed from the seed, the position and the
token. It is never above -log(u), which takes half the arithmetic and is close for any token
that wins against odds. So all cores bound each segment by that, and one then runs vLLM's own draw
on the best segments, until no other can win.
"""

import math

import triton
import triton.language as tl
from vllm.v1.worker.gpu.sample.gumbel import gumbel_noised_argmax, murmur3_hash32

from vllm_ascend.kernels.runner.bits import powers_of_two
from vllm_ascend.kernels.runner.segment_peaks import first_reaching, load_logits, peak_of

# A block with more candidates in one column is cheaper to hash whole.
_MOST_ROUNDS = tl.constexpr(4)
# A column's census has a bit for each of at most 16 segments, and above those its count.
_COUNT_UNIT = tl.constexpr(1 << 16)
# Bounds are stored too low by this, because their u is not scaled down from 31 bits.
_LOG_SCALE = tl.constexpr(31 * math.log(2))


@triton.jit
def _load_candidates(row, start, vocab_size, rejected, BLOCK_SIZE: tl.constexpr):
    logits = load_logits(row, start, vocab_size, BLOCK_SIZE).to(tl.float32)
    if (start <= rejected) & (rejected < start + BLOCK_SIZE):
        logits = tl.where(tl.arange(0, BLOCK_SIZE) == rejected - start, float("-inf"), logits)
    return logits


@triton.jit
def _scaled_u(tokens, seed, pos):
    """At most 2**31 times vLLM's u, which is (hash + 0.5) / 2**32. Only an int32 converts."""
    return (murmur3_hash32(seed, pos, tokens) >> 1).to(tl.int32).to(tl.float32) + 0.25


@triton.jit
def _lowest_u_of_columns(columns, live_segments, num_rounds, seed, pos, SEGMENT_SIZE: tl.constexpr):
    """Each round hashes one candidate of every column: that of its highest remaining bit."""
    lowest = tl.full((SEGMENT_SIZE,), 2.0**31, tl.float32)
    for _ in range(num_rounds):
        exponents = live_segments.to(tl.int32, bitcast=True) >> 23
        u = _scaled_u(columns + (exponents - 127) * SEGMENT_SIZE, seed, pos)
        lowest = tl.where((live_segments > 0.0) & (u < lowest), u, lowest)
        live_segments -= (exponents << 23).to(tl.float32, bitcast=True)
    return lowest


@triton.jit
def _bounds_of_segments(logits, start, seed, pos, SEGMENT_SIZE: tl.constexpr):
    """`logits` has a row for each segment.

    After top-k or top-p, no column has many candidates, wherever they lie in the vocabulary. Then
    only those are hashed, and each is given the best noise of its column.
    """
    tl.static_assert(1 << logits.shape[0] <= _COUNT_UNIT)
    segments = tl.arange(0, logits.shape[0])
    marks = powers_of_two(segments) + _COUNT_UNIT
    census = tl.sum(tl.where(logits > float("-inf"), marks[:, None], 0.0), axis=0)
    num_rounds = peak_of(census).to(tl.int32) // _COUNT_UNIT
    columns = start + tl.arange(0, SEGMENT_SIZE)
    if num_rounds > _MOST_ROUNDS:
        tokens = segments[:, None] * SEGMENT_SIZE + columns[None, :]
        bounds = peak_of(logits - tl.log(_scaled_u(tokens, seed, pos)))
    else:
        live_segments = (census.to(tl.int32) & (_COUNT_UNIT - 1)).to(tl.float32)
        lowest_u = _lowest_u_of_columns(columns, live_segments, num_rounds, seed, pos, SEGMENT_SIZE)
        bounds = peak_of(logits - tl.log(lowest_u)[None, :])
    return bounds


@triton.jit
def bound_block(
    row,
    start,
    vocab_size,
    rejected,
    seed,
    pos,
    BLOCK_SIZE: tl.constexpr,
    SEGMENT_SIZE: tl.constexpr,
):
    """The most that a token with its noise can reach, for each segment of one block."""
    SEGMENTS: tl.constexpr = BLOCK_SIZE // SEGMENT_SIZE
    logits = _load_candidates(row, start, vocab_size, rejected, BLOCK_SIZE)
    bounds = tl.full((SEGMENTS,), float("-inf"), tl.float32)
    if peak_of(logits) > float("-inf"):
        segments = tl.reshape(logits, (SEGMENTS, SEGMENT_SIZE))
        bounds = _bounds_of_segments(segments, start, seed, pos, SEGMENT_SIZE)
    return bounds


@triton.jit
def winner(row, vocab_size, bounds, rejected, seed, pos, SEGMENT_SIZE: tl.constexpr):
    """The first of the tokens that are highest with their noise, as in vLLM."""
    token = tl.maximum(rejected, 0)  # Only a row without any candidate keeps this.
    best = float("-inf")
    needed = float("-inf")
    highest = peak_of(bounds)
    while highest > needed:
        segment_idx = first_reaching(bounds, highest)
        start = segment_idx * SEGMENT_SIZE
        score, lane = gumbel_noised_argmax(
            logits=_load_candidates(row, start, vocab_size, rejected, SEGMENT_SIZE),
            keys=start + tl.arange(0, SEGMENT_SIZE),
            mask=tl.full((), 1, tl.int1),
            seed=seed,
            pos=pos,
            temp=1.0,
            IS_DRAFTING=False,
            USE_FP64=False,
            APPLY_TEMPERATURE=False,
        )
        if (score > best) | ((score == best) & (start + lane < token)):
            best = score
            token = start + lane
        # The margin covers the rounding of both logarithms, and of sums with a large logit.
        needed = best - _LOG_SCALE - (1e-2 + 1e-6 * tl.abs(best))
        bounds = tl.where(tl.arange(0, bounds.shape[0]) == segment_idx, float("-inf"), bounds)
        highest = peak_of(bounds)
    return token
