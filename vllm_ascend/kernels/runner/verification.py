"""Verify each request's greedy drafts, and draw its next token.

All cores first scan the rows, tile by tile. For a request that samples, they then bound the race
for the token that follows its accepted drafts. Last, one program for each request reads only the
few segments that can hold a winner. The draws are vLLM's, so a seed gives the same tokens.
"""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from vllm.v1.worker.gpu.spec_decode import rejection_sampler_utils
from vllm.v1.worker.gpu.spec_decode.draft_logits import DraftLogitsCache

from vllm_ascend.kernels.runner.acceptance import count_accepted, tile_term
from vllm_ascend.kernels.runner.gumbel_race import bound_block, winner
from vllm_ascend.kernels.runner.segment_peaks import (
    best_token,
    load_logits,
    load_peaks,
    store_greedy_peaks,
    vocab_layout,
)

# One row of 152,000 tokens is then a block for each of 38 cores.
_RACE_BLOCK_SIZE = 4096
# These arguments do not select another method of verification.
_HINTS = {"skip_masked_vocab_blocks", "fly_entropy_threshold", "fly_entropy_top_k"}
# A large batch is verified in chunks, which start anywhere in these.
_UNALIGNED = ["draft_sampled", "pos", "idx_mapping", "expanded_idx_mapping", "expanded_local_pos"]
# It is wrapped because the dispatcher rebinds every module's copy of what it replaces.
stock_rejection_sample = functools.partial(rejection_sampler_utils.rejection_sample)


@triton.jit
def _request_rows(cu_num_logits, req_idx):
    """Its first row, and its number of drafts."""
    start_idx = tl.load(cu_num_logits + req_idx)
    return start_idx.to(tl.int64), tl.load(cu_num_logits + (req_idx + 1)) - start_idx - 1


@triton.jit
def _draft_of(draft_sampled, logit_idx, has_draft):
    """The token that a row judges. A request's last row gets -1, as a placeholder has."""
    return tl.load(draft_sampled + (logit_idx + 1), mask=has_draft, other=-1).to(tl.int32)


@triton.jit(do_not_specialize_on_alignment=_UNALIGNED)
def scan_rows_kernel(
    peaks,
    peaks_stride,
    terms,
    logits,
    logits_stride,
    vocab_size,
    draft_sampled,
    pos,
    temperature,
    seed,
    expanded_idx_mapping,
    expanded_local_pos,
    SEGMENT_SIZE: tl.constexpr,
    NUM_TILES: tl.constexpr,
    TILE_SIZE: tl.constexpr,
):
    """A greedy row gets the peaks of its segments, and any other the terms of its draft's test."""
    # A core takes every 40th program. With rows fastest, some would get only rows without a draft.
    tile_idx = tl.program_id(0)
    logit_idx = tl.program_id(1).to(tl.int64)
    req_state_idx = tl.load(expanded_idx_mapping + logit_idx)
    row = logits + logit_idx * logits_stride
    is_greedy = tl.load(temperature + req_state_idx) == 0.0
    draft_logit = float("-inf")
    if not is_greedy:
        has_next = logit_idx + 1 < tl.num_programs(1)
        next_step = tl.load(expanded_local_pos + (logit_idx + 1), mask=has_next, other=0)
        draft = _draft_of(draft_sampled, logit_idx, next_step != 0)
        if draft >= 0:
            draft_logit = tl.load(row + draft).to(tl.float32)

    # A placeholder, or a token that a filter has masked, is rejected by zeros and without a read.
    term = 0.0
    if is_greedy | (draft_logit > float("-inf")):
        tile = load_logits(row, tile_idx * TILE_SIZE, vocab_size, TILE_SIZE)
        if is_greedy:
            row_peaks = peaks + logit_idx * peaks_stride
            store_greedy_peaks(row_peaks, tile, tile_idx, SEGMENT_SIZE, SKIP_NAN=False)
        else:
            term = tile_term(tile, tile_idx, draft_logit, seed + req_state_idx, pos + logit_idx)
    if not is_greedy:
        tl.store(terms + logit_idx * NUM_TILES + tile_idx, term)


@triton.jit(do_not_specialize_on_alignment=_UNALIGNED)
def bound_race_kernel(
    peaks,
    peaks_stride,
    terms,
    logits,
    logits_stride,
    vocab_size,
    draft_sampled,
    pos,
    temperature,
    seed,
    idx_mapping,
    cu_num_logits,
    num_tiles,
    SEGMENT_SIZE: tl.constexpr,
    NUM_TILES: tl.constexpr,
    MAX_DRAFTS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
):
    """The row after a sampling request's accepted drafts gets bounds in the place of peaks."""
    SEGMENTS: tl.constexpr = BLOCK_SIZE // SEGMENT_SIZE
    block_idx = tl.program_id(0)
    req_idx = tl.program_id(1)
    req_state_idx = tl.load(idx_mapping + req_idx)
    if tl.load(temperature + req_state_idx) != 0.0:
        start_idx, num_drafts = _request_rows(cu_num_logits, req_idx)
        num_accepted = count_accepted(
            terms + start_idx * NUM_TILES, num_drafts, num_tiles, MAX_DRAFTS, NUM_TILES
        )
        logit_idx = start_idx + num_accepted
        bounds = bound_block(
            row=logits + logit_idx * logits_stride,
            start=block_idx * BLOCK_SIZE,
            vocab_size=vocab_size,
            rejected=_draft_of(draft_sampled, logit_idx, num_accepted < num_drafts),
            seed=tl.load(seed + req_state_idx),
            pos=tl.load(pos + logit_idx),
            BLOCK_SIZE=BLOCK_SIZE,
            SEGMENT_SIZE=SEGMENT_SIZE,
        )
        row_peaks = peaks + logit_idx * peaks_stride
        tl.store(row_peaks + block_idx * SEGMENTS + tl.arange(0, SEGMENTS), bounds)


@triton.jit(do_not_specialize_on_alignment=_UNALIGNED)
def verification_kernel(
    sampled,
    sampled_stride,
    num_sampled,
    peaks,
    peaks_stride,
    terms,
    logits,
    logits_stride,
    vocab_size,
    draft_sampled,
    pos,
    temperature,
    seed,
    idx_mapping,
    cu_num_logits,
    num_tiles,
    SEGMENT_SIZE: tl.constexpr,
    NUM_TILES: tl.constexpr,
    MAX_DRAFTS: tl.constexpr,
    NUM_SEGMENTS: tl.constexpr,
):
    req_idx = tl.program_id(0)
    req_state_idx = tl.load(idx_mapping + req_idx)
    start_idx, num_drafts = _request_rows(cu_num_logits, req_idx)
    is_greedy = tl.load(temperature + req_state_idx) == 0.0

    # A greedy request finds out row by row how many it accepts.
    num_accepted = 0
    if not is_greedy:
        num_accepted = count_accepted(
            terms + start_idx * NUM_TILES, num_drafts, num_tiles, MAX_DRAFTS, NUM_TILES
        )
    for step in range(num_drafts + 1):
        if step <= num_accepted:
            logit_idx = start_idx + step
            draft = _draft_of(draft_sampled, logit_idx, step < num_drafts)
            token = draft
            if step == num_accepted:
                row = logits + logit_idx * logits_stride
                row_peaks = load_peaks(
                    peaks + logit_idx * peaks_stride, vocab_size, SEGMENT_SIZE, NUM_SEGMENTS
                )
                if is_greedy:
                    token = best_token(row, vocab_size, row_peaks, SEGMENT_SIZE, SKIP_NAN=False)
                    num_accepted += (token == draft).to(tl.int32)
                else:
                    token = winner(
                        row=row,
                        vocab_size=vocab_size,
                        bounds=row_peaks,
                        rejected=draft,
                        seed=tl.load(seed + req_state_idx),
                        pos=tl.load(pos + logit_idx),
                        SEGMENT_SIZE=SEGMENT_SIZE,
                    )
            tl.store(sampled + (req_idx * sampled_stride + step), token)
    tl.store(num_sampled + req_idx, num_accepted + 1)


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
    all_greedy: bool = False,
    **method: Any,
) -> tuple[Tensor, Tensor]:
    """Probabilistic drafts, and block, FLy and synthetic verification, stay on vLLM's kernels.

    `all_greedy` is ours: a caller that knows every temperature to be 0 saves a launch.
    """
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
    num_logits, vocab_size = target_logits.shape
    layout = vocab_layout(vocab_size)
    by_row = {
        "peaks": target_logits.new_empty(num_logits, layout.num_segments, dtype=torch.float32),
        "peaks_stride": layout.num_segments,
        "terms": target_logits.new_empty(num_logits, layout.padded_num_tiles, dtype=torch.float32),
        "logits": target_logits,
        "logits_stride": target_logits.stride(0),
        "vocab_size": vocab_size,
        "draft_sampled": draft_sampled,
        "pos": pos,
        "temperature": temperature,
        "seed": seed,
        "SEGMENT_SIZE": layout.segment_size,
        "NUM_TILES": layout.padded_num_tiles,
    }
    by_request = by_row | {
        "idx_mapping": idx_mapping,
        "cu_num_logits": cu_num_logits,
        "num_tiles": layout.num_tiles,
        "MAX_DRAFTS": triton.next_power_of_2(max(num_speculative_steps, 1)),
    }
    scan_rows_kernel[layout.num_tiles, num_logits](
        expanded_idx_mapping=expanded_idx_mapping,
        expanded_local_pos=expanded_local_pos,
        TILE_SIZE=layout.tile_size,
        **by_row,
    )
    if not all_greedy:
        block_size = min(_RACE_BLOCK_SIZE, layout.tile_size)
        num_blocks = triton.cdiv(vocab_size, block_size)
        bound_race_kernel[num_blocks, num_reqs](BLOCK_SIZE=block_size, **by_request)
    sampled = draft_sampled.new_empty(num_reqs, num_speculative_steps + 1, dtype=torch.int64)
    num_sampled = draft_sampled.new_empty(num_reqs, dtype=torch.int32)
    verification_kernel[(num_reqs,)](
        sampled=sampled,
        sampled_stride=sampled.stride(0),
        num_sampled=num_sampled,
        NUM_SEGMENTS=layout.padded_num_segments,
        **by_request,
    )
    return sampled, num_sampled
