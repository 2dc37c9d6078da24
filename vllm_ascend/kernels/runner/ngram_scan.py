"""Find the longest, then the latest, earlier occurrence of each request's last tokens.

vLLM's kernel computes in int64, which here means fifteen scalar loops over every tile of history.
"""

import triton
import triton.language as tl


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
    if (tl.load(num_sampled_ptr + req_idx) > 0) & (part * BLOCK_L + MIN_N < length):
        starts = part * BLOCK_L + tl.arange(0, BLOCK_L)
        for ngram_len in range(MIN_N, tl.minimum(MAX_N + 1, length)):
            # A match must leave at least one token after it to propose.
            candidates = starts < length - ngram_len
            found = tl.where(candidates, starts + 1, 0)
            for offset in range(ngram_len):
                tokens = tl.load(history + offset + starts, mask=candidates, other=0)
                found = tl.where(tokens == tl.load(history + length - ngram_len + offset), found, 0)
            latest = tl.max(found, axis=0)
            # The encoding that vLLM's finalising kernel decodes.
            if latest > 0:
                score = tl.cast(ngram_len, tl.int64) * (L + 1) + latest
    tl.store(scratch_ptr + req_idx * scratch_stride + part, score)
