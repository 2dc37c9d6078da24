"""Find the longest, then the latest, earlier occurrence of each request's last tokens.

vLLM's kernel computes in int64, which here means twenty scalar loops over every tile of history.
"""

# mypy: allow-untyped-defs

import triton
import triton.language as tl


@triton.jit
def ngram_scan_kernel(
    token_ids,
    token_ids_stride,
    idx_mapping,
    total_lens,
    num_sampled,
    scores,
    scores_stride,
    max_model_len,
    MIN_N: tl.constexpr,
    MAX_N: tl.constexpr,
    MAX_N_PO2: tl.constexpr,
    BLOCK_L: tl.constexpr,
):
    request, part = tl.program_id(0), tl.program_id(1)
    state = tl.load(idx_mapping + request).to(tl.int64)
    history = token_ids + state * token_ids_stride
    length = tl.load(total_lens + state)
    score = tl.zeros((), tl.int64)
    if (tl.load(num_sampled + request) > 0) & (part * BLOCK_L + MIN_N < length):
        starts = part * BLOCK_L + tl.arange(0, BLOCK_L)
        for size in range(MIN_N, tl.minimum(MAX_N + 1, length)):
            # A match must leave at least one token after it to propose.
            candidates = starts < length - size
            found = tl.where(candidates, starts + 1, 0)
            for offset in range(size):
                tokens = tl.load(history + offset + starts, mask=candidates, other=0)
                found = tl.where(tokens == tl.load(history + length - size + offset), found, 0)
            latest = tl.max(found, axis=0)
            # The encoding that vLLM's finalising kernel decodes.
            if latest > 0:
                score = tl.cast(size, tl.int64) * (max_model_len + 1) + latest
    tl.store(scores + request * scores_stride + part, score)
