"""Continue each request as its own context did, in place of the draft model's tokens.

One launch searches the contexts, and a second splices what followed the best match into the
drafts. Whether lookup takes a position depends only on the tokens proposed before it. So a token
that the model sampled keeps its logits, a looked-up one has probability 1, and verification gives
the target's distribution. Keeping or dropping a sample for its own value would bias it.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from vllm_ascend.kernels.layers import tiling
from vllm_ascend.kernels.runner.ngram_scan import longest_match

# docs/performance.md says how these were chosen.
MAX_MATCH = 16  # Longer matches tie, and the latest wins.
LONG_MATCH = 6  # Such a match replaces every draft.
SHORT_MATCH = 3  # Such a match takes over once the model has proposed its first token.

_TILE = 4096
_LOGITS_TILE = 4096
_MAX_PARTS = 64  # No fewer than the vector cores of any chip.


class Proposals(NamedTuple):
    """Lookup proposed the positions from `starts` up to `ends`, and nobody any later one."""

    tokens: Tensor  # By request of the batch.
    starts: Tensor  # By request slot.
    ends: Tensor  # By request slot.


@triton.jit(do_not_specialize=["num_parts"], do_not_specialize_on_alignment=["num_sampled"])
def lookup_scan_kernel(
    match_lens,
    match_ends,
    all_token_ids,
    all_token_ids_stride,
    total_len,
    idx_mapping,
    num_sampled,
    num_parts,
    MAX_MATCH: tl.constexpr,
    TILE: tl.constexpr,
):
    program = tl.program_id(0)
    req_idx = program // num_parts
    # A short context has work for its first part alone. This keeps those parts off one core.
    part = (program + req_idx) % num_parts
    req_state_idx = tl.load(idx_mapping + req_idx).to(tl.int64)
    history = all_token_ids + req_state_idx * all_token_ids_stride
    # An unfinished prompt has sampled nothing, and needs no drafts.
    length = tl.where(tl.load(num_sampled + req_idx) > 0, tl.load(total_len + req_state_idx), 0)

    best_len, best_end = 0, 0
    for first in range(part * TILE, length, num_parts * TILE):
        match_len, end = longest_match(history, length, first, MAX_MATCH, TILE)
        best_end = tl.where(match_len >= best_len, end, best_end)
        best_len = tl.maximum(match_len, best_len)
    tl.store(match_lens + program, best_len)
    tl.store(match_ends + program, best_end)


@triton.jit
def _copied_token(history, source, length, step):
    """A copy that reaches the end of the context goes on over its own tokens."""
    return tl.load(history + source + step % (length - source))


@triton.jit
def _make_certain(logits, token, vocab_size, TILE: tl.constexpr):
    for first in range(0, vocab_size, TILE):
        tokens = first + tl.arange(0, TILE)
        tile = tl.where(tokens == token, 0.0, float("-inf"))
        tl.store(logits + tokens, tile.to(logits.dtype.element_ty), mask=tokens < vocab_size)


@triton.jit(do_not_specialize=["num_parts", "num_steps"])
def lookup_splice_kernel(
    proposed,
    proposed_stride,
    lookup_starts,
    lookup_ends,
    drafts,
    drafts_stride,
    num_drafts,
    match_lens,
    match_ends,
    num_parts,
    all_token_ids,
    all_token_ids_stride,
    total_len,
    idx_mapping,
    num_steps,
    vocab_size,
    temperature,
    draft_logits,
    draft_logits_stride,
    candidates,
    num_candidates,
    LONG_MATCH: tl.constexpr,
    SHORT_MATCH: tl.constexpr,
    MAX_PARTS: tl.constexpr,
    TILE: tl.constexpr,
):
    req_idx = tl.program_id(1).to(tl.int64)
    req_state_idx = tl.load(idx_mapping + req_idx).to(tl.int64)
    history = all_token_ids + req_state_idx * all_token_ids_stride
    length = tl.load(total_len + req_state_idx)
    drafts += req_idx * drafts_stride

    parts = tl.arange(0, MAX_PARTS)
    part_lens = tl.load(match_lens + req_idx * num_parts + parts, mask=parts < num_parts, other=0)
    part_ends = tl.load(match_ends + req_idx * num_parts + parts, mask=parts < num_parts, other=0)
    match_len = tl.max(part_lens, axis=0)
    source = tl.max(tl.where(part_lens == match_len, part_ends, 0), axis=0)

    # The model must agree with the copy until lookup starts. The weakest match only extends it.
    start = tl.where(match_len >= LONG_MATCH, 0, tl.where(match_len >= SHORT_MATCH, 1, num_drafts))
    end = 0
    for step in range(tl.where(match_len > 0, num_steps, 0)):
        token = _copied_token(history, source, length, step)
        draft = tl.load(drafts + tl.minimum(step, num_drafts - 1))
        # An image's placeholder may lie outside the vocabulary.
        is_usable = (token >= 0) & (token < vocab_size) & ((step >= start) | (token == draft))
        end += (is_usable & (end == step)).to(tl.int32)
    is_used = end > start
    start = tl.where(is_used, start, num_drafts)
    end = tl.where(is_used, end, num_drafts)

    if tl.program_id(0) == 0:
        tl.store(lookup_starts + req_state_idx, start)
        tl.store(lookup_ends + req_state_idx, end)
    for step in range(tl.program_id(0), num_steps, tl.num_programs(0)):
        token = 0  # The target runs a row that nobody proposed too, so it needs an embedding.
        if step < start:
            token = tl.load(drafts + step).to(tl.int32)
        elif step < end:
            token = _copied_token(history, source, length, step)
            if draft_logits is not None:  # noqa: SIM102  Triton decides this one as it compiles.
                if tl.load(temperature + req_state_idx) != 0.0:
                    row = draft_logits + req_state_idx * draft_logits_stride
                    row += tl.cast(step, tl.int64) * vocab_size
                    _make_certain(row, token, vocab_size, TILE)
                    if candidates is not None:  # noqa: SIM102
                        if step < num_drafts:
                            listed = (req_state_idx * num_drafts + step) * num_candidates
                            tl.store(candidates + listed, token)
        tl.store(proposed + req_idx * proposed_stride + step, token)


def look_up(
    proposals: Proposals,
    drafts: Tensor,
    num_steps: int,
    all_token_ids: Tensor,
    total_len: Tensor,
    max_len: int,
    idx_mapping: Tensor,
    num_sampled: Tensor,
    vocab_size: int,
    temperature: Tensor,
    draft_logits: Tensor | None = None,
    candidates: Tensor | None = None,
) -> None:
    """Fills the first `num_steps` positions of `proposals` from the model's `drafts` and contexts.

    `max_len` estimates the longest context, and only decides how many cores share one. A draft
    that clears no logits but its last `candidates`, as DFlash2 does, finds ours listed there.
    """
    num_reqs, num_drafts = drafts.shape
    num_parts = min(triton.cdiv(max_len, _TILE), tiling.vector_cores(), _MAX_PARTS)
    match_lens = total_len.new_empty(num_reqs * num_parts)
    match_ends = total_len.new_empty(num_reqs * num_parts)
    lookup_scan_kernel[(num_reqs * num_parts,)](
        match_lens=match_lens,
        match_ends=match_ends,
        all_token_ids=all_token_ids,
        all_token_ids_stride=all_token_ids.stride(0),
        total_len=total_len,
        idx_mapping=idx_mapping,
        num_sampled=num_sampled,
        num_parts=num_parts,
        MAX_MATCH=MAX_MATCH,
        TILE=_TILE,
    )
    # Only a row of logits is worth a program of its own.
    lookup_splice_kernel[1 if draft_logits is None else num_steps, num_reqs](
        proposed=proposals.tokens,
        proposed_stride=proposals.tokens.stride(0),
        lookup_starts=proposals.starts,
        lookup_ends=proposals.ends,
        drafts=drafts,
        drafts_stride=drafts.stride(0),
        num_drafts=num_drafts,
        match_lens=match_lens,
        match_ends=match_ends,
        num_parts=num_parts,
        all_token_ids=all_token_ids,
        all_token_ids_stride=all_token_ids.stride(0),
        total_len=total_len,
        idx_mapping=idx_mapping,
        num_steps=num_steps,
        vocab_size=vocab_size,
        temperature=temperature,
        draft_logits=draft_logits,
        draft_logits_stride=0 if draft_logits is None else draft_logits.stride(0),
        candidates=candidates,
        num_candidates=0 if candidates is None else candidates.shape[-1],
        LONG_MATCH=LONG_MATCH,
        SHORT_MATCH=SHORT_MATCH,
        MAX_PARTS=_MAX_PARTS,
        TILE=_LOGITS_TILE,
    )
