"""Find the longest, then the latest, earlier occurrence of each request's last tokens.

vLLM's kernel computes in int64, which here means fifteen scalar loops over every tile of history.
"""

import triton
import triton.language as tl


@triton.jit
def longest_match(history, length, first, MAX_LEN: tl.constexpr, TILE: tl.constexpr):
    """The best match whose last token is in the tile at `first`: its length, and where it ends.

    A match leaves at least one token after it, and may overlap the suffix. The search goes back
    one token at a time, and reads no further once the tile has no candidate left.
    """
    lasts = first + tl.arange(0, TILE)
    ends = lasts + 1  # Those of the candidates, and 0 for the others.
    match_len, end = 0, 0
    for back in range(tl.minimum(MAX_LEN, length - 1)):
        if match_len == back:
            in_history = (lasts >= back) & (lasts < length - 1)
            tokens = tl.load(history - back + lasts, mask=in_history, other=-1)
            ends = tl.where(tokens == tl.load(history + (length - 1 - back)), ends, 0)
            latest = tl.max(ends, axis=0)
            match_len += (latest > 0).to(tl.int32)
            end = tl.where(latest > 0, latest, end)
    return match_len, end


@triton.jit
def ngram_scan_kernel(
    token_ids_ptr,
    token_ids_stride,
    idx_mapping_ptr,
    total_len_ptr,
    num_sampled_ptr,
    scratch_ptr,
    scratch_stride,
    L,
    MIN_N: tl.constexpr,
    MAX_N: tl.constexpr,
    MAX_N_PO2: tl.constexpr,
    BLOCK_L: tl.constexpr,
):
    req_idx, part = tl.program_id(0), tl.program_id(1)
    req_state_idx = tl.load(idx_mapping_ptr + req_idx).to(tl.int64)
    history = token_ids_ptr + req_state_idx * token_ids_stride
    length = tl.load(total_len_ptr + req_state_idx)
    score = tl.zeros((), tl.int64)
    if (tl.load(num_sampled_ptr + req_idx) > 0) & (part * BLOCK_L < length):
        match_len, end = longest_match(history, length, part * BLOCK_L, MAX_N, BLOCK_L)
        if match_len >= MIN_N:
            # The encoding that vLLM's finalising kernel decodes.
            score = match_len.to(tl.int64) * (L + 1) + (end - match_len + 1)
    tl.store(scratch_ptr + req_idx * scratch_stride + part, score)
