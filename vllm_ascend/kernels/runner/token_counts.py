"""Record which tokens a request with penalties has in its prompt, and count those in its output.

vLLM sets each prompt token's bit with an atomic OR. Ascend has none, so the compiler takes a lock
that all programs share, once for every token. An atomic sum needs no lock. So the prompt is counted
first, in the row that the output's counts will have, and those counts are then packed into bits.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vllm_ascend.kernels.layers import tiling
from vllm_ascend.kernels.runner.bits import pack_bits

_TOKEN_TILE = 256
_VOCAB_TILE = 4096


@triton.jit
def count_tokens_kernel(
    idx_mapping,
    all_token_ids,
    all_token_ids_stride,
    starts,
    ends,
    counts,
    counts_stride,
    vocab_size,
    BLOCK: tl.constexpr,
):
    req_state_idx = tl.load(idx_mapping + tl.program_id(0)).to(tl.int64)
    history, row = (
        all_token_ids + req_state_idx * all_token_ids_stride,
        counts + req_state_idx * counts_stride,
    )
    start, end = 0, tl.load(ends + req_state_idx)
    if starts is not None:
        start = tl.load(starts + req_state_idx)
    for first in range(start + tl.program_id(1) * BLOCK, end, tl.num_programs(1) * BLOCK):
        positions = first + tl.arange(0, BLOCK)
        tokens = tl.load(history + positions, mask=positions < end, other=0)
        # A tokenizer may know more tokens than the model has logits for.
        has_logit = tl.where(tokens < vocab_size, 1, 0)
        tl.atomic_add(row + tokens * has_logit, has_logit, mask=positions < end)


@triton.jit
def counts_to_bits_kernel(
    idx_mapping, counts, counts_stride, words, words_stride, vocab_size, BLOCK: tl.constexpr
):
    """Sets the bit of each token that was counted, and clears the counts."""
    req_state_idx = tl.load(idx_mapping + tl.program_id(0)).to(tl.int64)
    tokens = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    tile = counts + req_state_idx * counts_stride + tokens
    is_counted = tl.load(tile, mask=tokens < vocab_size, other=0) > 0
    tl.debug_barrier()
    tl.store(tile, 0, mask=tokens < vocab_size)
    offsets = tl.program_id(1) * (BLOCK // 32) + tl.arange(0, BLOCK // 32)
    in_row = offsets < tl.cdiv(vocab_size, 32)
    tl.store(words + req_state_idx * words_stride + offsets, pack_bits(is_counted), mask=in_row)


def bincount(
    expanded_idx_mapping: Tensor,
    all_token_ids: Tensor,
    prompt_len: Tensor,
    prefill_len: Tensor,
    prompt_bin_mask: Tensor,
    output_bin_counts: Tensor,
    max_prefill_len: int,
) -> None:
    """A request has output here only if it was preempted, and is now resumed."""
    num_reqs = len(expanded_idx_mapping)
    vocab_size = output_bin_counts.shape[1]
    # The compiler folds no kernel with atomics onto the cores, so each program loops instead.
    num_tiles = triton.cdiv(max_prefill_len, _TOKEN_TILE)
    programs_per_req = min(num_tiles, triton.cdiv(tiling.vector_cores(), max(num_reqs, 1)))

    def count(starts: Tensor | None, ends: Tensor) -> None:
        count_tokens_kernel[num_reqs, programs_per_req](
            idx_mapping=expanded_idx_mapping,
            all_token_ids=all_token_ids,
            all_token_ids_stride=all_token_ids.stride(0),
            starts=starts,
            ends=ends,
            counts=output_bin_counts,
            counts_stride=output_bin_counts.stride(0),
            vocab_size=vocab_size,
            BLOCK=_TOKEN_TILE,
        )

    output_bin_counts.index_fill_(0, expanded_idx_mapping.to(torch.int64), 0)
    count(None, prompt_len)
    counts_to_bits_kernel[num_reqs, triton.cdiv(vocab_size, _VOCAB_TILE)](
        idx_mapping=expanded_idx_mapping,
        counts=output_bin_counts,
        counts_stride=output_bin_counts.stride(0),
        words=prompt_bin_mask,
        words_stride=prompt_bin_mask.stride(0),
        vocab_size=vocab_size,
        BLOCK=_VOCAB_TILE,
    )
    count(prompt_len, prefill_len)
