"""Whether a request that samples accepts each of its greedy drafts.

vLLM accepts a draft whose probability exceeds a uniform number u. With x for a row's logits and d
for the draft's, that is sum(exp(x - d)) - 1 / u < 0. So each tile adds its term without waiting for
the row's maximum. If a term overflows, the draft is less likely than any u, and is rejected.
"""

import triton
import triton.language as tl
from vllm.v1.worker.gpu.sample.gumbel import tl_rand32

from vllm_ascend.kernels.runner.segment_peaks import first_reaching


@triton.jit
def tile_term(tile, tile_idx, draft_logit, seed_ptr, pos_ptr):
    term = tl.sum(tl.exp(tile.to(tl.float32) - draft_logit), axis=0)
    if tile_idx == 0:
        term -= 1.0 / tl_rand32(tl.load(seed_ptr), tl.load(pos_ptr), includes_zero=False)
    return term


@triton.jit
def count_accepted(terms, num_drafts, num_tiles, MAX_DRAFTS: tl.constexpr, NUM_TILES: tl.constexpr):
    """`terms` has NUM_TILES columns for each row of one request. A NaN among them rejects."""
    steps = tl.arange(0, MAX_DRAFTS)[:, None]
    tiles = tl.arange(0, NUM_TILES)[None, :]
    mask = (steps < num_drafts) & (tiles < num_tiles)
    sums = tl.sum(tl.load(terms + steps * NUM_TILES + tiles, mask=mask, other=0.0), axis=1)
    return first_reaching(sums, 0.0)
