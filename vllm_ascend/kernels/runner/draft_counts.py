"""How many tokens each request had drafted, and how many of them the step verified.

They only feed the metrics, and vLLM spends six launches of every step on them.
"""

import triton
import triton.language as tl
from torch import Tensor


@triton.jit(do_not_specialize=["num_drafts"])
def draft_counts_kernel(drafted, verified, draft_tokens, idx_mapping, cu_num_logits, num_drafts):
    req_idx = tl.program_id(0)
    tokens = draft_tokens + tl.load(idx_mapping + req_idx) * num_drafts
    count = 0
    for step in range(num_drafts):
        count += (tl.load(tokens + step) != -1).to(tl.int32)
    num_logits = tl.load(cu_num_logits + req_idx + 1) - tl.load(cu_num_logits + req_idx)
    tl.store(drafted + req_idx, count)
    tl.store(verified + req_idx, tl.minimum(count, num_logits - 1))


def count_drafts(
    draft_tokens: Tensor, idx_mapping: Tensor, cu_num_logits: Tensor
) -> tuple[Tensor, Tensor]:
    """`draft_tokens` has a row for each request slot, with -1 where nothing was drafted."""
    num_reqs = len(idx_mapping)
    drafted = cu_num_logits.new_empty(num_reqs)
    verified = cu_num_logits.new_empty(num_reqs)
    draft_counts_kernel[(num_reqs,)](
        drafted=drafted,
        verified=verified,
        draft_tokens=draft_tokens,
        idx_mapping=idx_mapping,
        cu_num_logits=cu_num_logits,
        num_drafts=draft_tokens.shape[1],
    )
    return drafted, verified
