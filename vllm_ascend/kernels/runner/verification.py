"""Verify each request's greedy drafts, and draw its next token.

vLLM takes four launches, and the exponential of every logit. Here one pass finds the peak of each
segment. A request's program then visits only the segments that matter, which after top-k or top-p
are few, and stops at its first rejection. The draws are vLLM's, so a seed gives the same tokens.
"""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from vllm.v1.worker.gpu.sample.gumbel import gumbel_noised_argmax, tl_rand32
from vllm.v1.worker.gpu.spec_decode import rejection_sampler_utils
from vllm.v1.worker.gpu.spec_decode.draft_logits import DraftLogitsCache

from vllm_ascend.kernels.runner.segment_peaks import best_token, load_logits, segment_peaks

# A row with more segments that hold a token is cheaper to take whole, in wider pieces.
_FEW_SEGMENTS = tl.constexpr(64)
_PIECE = 1024
# These arguments do not select another method of verification.
_HINTS = {"skip_masked_vocab_blocks", "fly_entropy_threshold", "fly_entropy_top_k"}
# It is wrapped because the dispatcher rebinds every module's copy of what it replaces.
stock_rejection_sample = functools.partial(rejection_sampler_utils.rejection_sample)


@triton.jit
def _next_live(live, previous):
    return tl.min(tl.where(live > previous, live, float("inf")), axis=0)


@triton.jit
def _mass(row, start, vocab_size, peak, WIDTH: tl.constexpr):
    return tl.sum(tl.exp(load_logits(row, start, vocab_size, WIDTH).to(tl.float32) - peak), axis=0)


@triton.jit
def _race(best, token, row, start, vocab_size, rejected, seed, position, WIDTH: tl.constexpr):
    """Carries Gumbel's race over WIDTH more tokens."""
    tokens = start + tl.arange(0, WIDTH)
    logits = load_logits(row, start, vocab_size, WIDTH).to(tl.float32)
    logits = tl.where(tokens == rejected, float("-inf"), logits)
    peak, lane = gumbel_noised_argmax(
        logits, tokens, tl.full((), 1, tl.int1), seed, position, 1.0, False, False, False
    )
    return tl.where(peak > best, peak, best), tl.where(peak > best, start + lane, token)


@triton.jit
def _sample(
    row, vocab_size, peaks, peak, draft, seed, position, SEGMENT: tl.constexpr, PIECE: tl.constexpr
):
    """The draft, with the probability that the row gives it, or else one of the other tokens."""
    is_live = peaks > float("-inf")
    num_live = tl.sum(tl.where(is_live, 1, 0), axis=0)
    # The starts of the live segments are floats, which the vector unit compares in one step.
    live_starts = tl.where(is_live, tl.arange(0, peaks.shape[0]).to(tl.float32) * SEGMENT, -1.0)
    # One of the two loops in each pair below is empty.
    num_segments = tl.where(num_live > _FEW_SEGMENTS, 0, num_live)
    dense_end = tl.where(num_live > _FEW_SEGMENTS, vocab_size, 0)

    is_accepted = False
    if draft >= 0:
        mass, start = 0.0, -1.0
        for _ in range(num_segments):
            start = _next_live(live_starts, start)
            mass += _mass(row, start.to(tl.int32), vocab_size, peak, SEGMENT)
        for piece in range(0, dense_end, PIECE):
            mass += _mass(row, piece, vocab_size, peak, PIECE)
        log_p = tl.load(row + draft).to(tl.float32) - (peak + tl.log(mass))
        is_accepted = log_p > tl.log(tl_rand32(seed, position, includes_zero=False))

    token = tl.maximum(draft, 0)
    if not is_accepted:
        best, start = float("-inf"), -1.0
        for _ in range(num_segments):
            start = _next_live(live_starts, start)
            best, token = _race(
                best, token, row, start.to(tl.int32), vocab_size, draft, seed, position, SEGMENT
            )
        for piece in range(0, dense_end, PIECE):
            best, token = _race(best, token, row, piece, vocab_size, draft, seed, position, PIECE)
    return token, is_accepted


# A large batch is verified in chunks, which start anywhere in these.
@triton.jit(do_not_specialize_on_alignment=["drafts", "positions", "idx_mapping"])
def verification_kernel(
    sampled,
    sampled_stride,
    num_sampled,
    logits,
    logits_stride,
    vocab_size,
    peaks,
    num_segments,
    drafts,
    cu_num_logits,
    positions,
    idx_mapping,
    temperatures,
    seeds,
    SEGMENTS: tl.constexpr,
    SEGMENT: tl.constexpr,
    PIECE: tl.constexpr,
):
    req_idx = tl.program_id(0)
    req_state_idx = tl.load(idx_mapping + req_idx)
    is_greedy, seed = tl.load(temperatures + req_state_idx) == 0.0, tl.load(seeds + req_state_idx)
    first = tl.load(cu_num_logits + req_idx)
    num_drafts = tl.load(cu_num_logits + (req_idx + 1)) - first - 1

    accepted = 0
    for step in range(num_drafts + 1):
        if step == accepted:
            index = (first + step).to(tl.int64)
            row = logits + index * logits_stride
            row_peaks = load_logits(peaks + index * num_segments, 0, num_segments, SEGMENTS)
            peak = tl.max(row_peaks, axis=0)
            # The last row has no draft. It gets -1, as a placeholder has.
            draft = tl.load(drafts + (first + tl.minimum(step + 1, num_drafts))).to(tl.int32)
            draft = tl.where(step < num_drafts, draft, -1)
            if is_greedy:
                token = best_token(row, vocab_size, row_peaks, peak, SEGMENT, SKIP_NAN=False)
                is_accepted = token == draft
            else:
                position = tl.load(positions + index)
                token, is_accepted = _sample(
                    row, vocab_size, row_peaks, peak, draft, seed, position, SEGMENT, PIECE
                )
            tl.store(sampled + (req_idx * sampled_stride + step), token)
            accepted += is_accepted.to(tl.int32)
    tl.store(num_sampled + req_idx, accepted + 1)


def rejection_sample(
    target_logits: Tensor,
    draft_logits_cache: DraftLogitsCache | None,
    draft_sampled: Tensor,
    cu_num_logits: Tensor,
    pos: Tensor,
    idx_mapping: Tensor,
    expanded_idx_mapping: Tensor,
    expanded_local_pos: Tensor,
    temperature: Tensor,
    seed: Tensor,
    num_speculative_steps: int,
    synthetic_conditional_rates: Tensor | None = None,
    *,
    draft_temperature: Tensor | None = None,
    **method: Any,
) -> tuple[Tensor, Tensor]:
    """Probabilistic drafts, and block, FLy and synthetic verification, stay on vLLM's kernels."""
    options = [method[name] for name in method.keys() - _HINTS]
    options += [draft_logits_cache, synthetic_conditional_rates]
    if any(torch.is_tensor(option) or option for option in options):
        return stock_rejection_sample(
            target_logits,
            draft_logits_cache,
            draft_sampled,
            cu_num_logits,
            pos,
            idx_mapping,
            expanded_idx_mapping,
            expanded_local_pos,
            temperature,
            seed,
            num_speculative_steps,
            synthetic_conditional_rates,
            draft_temperature=draft_temperature,
            **method,
        )

    assert target_logits.stride(1) == 1
    num_reqs = cu_num_logits.shape[0] - 1
    peaks, segment = segment_peaks(target_logits, expanded_idx_mapping, temperature)
    sampled = draft_sampled.new_empty(num_reqs, num_speculative_steps + 1, dtype=torch.int64)
    num_sampled = draft_sampled.new_empty(num_reqs, dtype=torch.int32)
    verification_kernel[(num_reqs,)](
        sampled=sampled,
        sampled_stride=sampled.stride(0),
        num_sampled=num_sampled,
        logits=target_logits,
        logits_stride=target_logits.stride(0),
        vocab_size=target_logits.shape[1],
        peaks=peaks,
        num_segments=peaks.shape[1],
        drafts=draft_sampled,
        cu_num_logits=cu_num_logits,
        positions=pos,
        idx_mapping=idx_mapping,
        temperatures=temperature,
        seeds=seed,
        SEGMENTS=triton.next_power_of_2(peaks.shape[1]),
        SEGMENT=segment,
        PIECE=_PIECE,
    )
    return sampled, num_sampled
