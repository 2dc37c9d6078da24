"""How many tokens each request had drafted, and how many of them the step verified.

They only feed the metrics, and vLLM spends six launches of every step on them.
"""

import triton
import triton.language as tl
from torch import Tensor


@triton.jit(do_not_specialize=["num_drafts"])
def draft_counts_kernel(drafted, verified, draft_tokens, idx_mapping, cu_num_logits, num_drafts):
    request = tl.program_id(0)
    tokens = draft_tokens + tl.load(idx_mapping + request) * num_drafts
    count = 0
    for step in range(num_drafts):
        count += (tl.load(tokens + step) != -1).to(tl.int32)
    rows = tl.load(cu_num_logits + request + 1) - tl.load(cu_num_logits + request)
    tl.store(drafted + request, count)
    tl.store(verified + request, tl.minimum(count, rows - 1))


def count_drafts(
    draft_tokens: Tensor, idx_mapping: Tensor, cu_num_logits: Tensor
) -> tuple[Tensor, Tensor]:
    """`draft_tokens` has a row for each request slot, with -1 where nothing was drafted."""
    requests = len(idx_mapping)
    drafted, verified = cu_num_logits.new_empty(requests), cu_num_logits.new_empty(requests)
    draft_counts_kernel[(requests,)](
        drafted, verified, draft_tokens, idx_mapping, cu_num_logits, draft_tokens.shape[1]
    )
    return drafted, verified
