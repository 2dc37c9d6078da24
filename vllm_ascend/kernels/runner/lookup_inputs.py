"""The drafts that verification sees under lookup, and their counts for the metrics.

The target has run a real token in each position that nobody proposed. Verification must find -1
there, at which it stops and draws from the target alone. This takes the place of draft_counts.py.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from vllm.v1.worker.gpu.input_batch import InputBatch

from vllm_ascend.kernels.runner.lookup import Proposals


@triton.jit(do_not_specialize=["num_positions"])
def lookup_inputs_kernel(
    verified_ids,
    counts,
    verified,
    input_ids,
    logits_indices,
    cu_num_logits,
    idx_mapping,
    draft_tokens,
    num_positions,
    lookup_starts,
    lookup_ends,
):
    req_idx = tl.program_id(0)
    req_state_idx = tl.load(idx_mapping + req_idx).to(tl.int64)
    tokens = draft_tokens + req_state_idx * num_positions
    num_proposed = 0
    for step in range(tl.load(lookup_ends + req_state_idx)):
        num_proposed += (tl.load(tokens + step) != -1).to(tl.int32)

    first = tl.load(cu_num_logits + req_idx)
    num_logits = tl.load(cu_num_logits + (req_idx + 1)) - first
    first_row = tl.load(logits_indices + first)
    for step in range(num_logits):  # The first row holds the last sampled token.
        token = tl.load(input_ids + first_row + step)
        tl.store(verified_ids + first_row + step, tl.where(step <= num_proposed, token, -1))

    tl.store(counts + 2 * req_idx, num_proposed)
    tl.store(counts + (2 * req_idx + 1), tl.load(lookup_starts + req_state_idx))
    tl.store(verified + req_idx, tl.minimum(num_proposed, num_logits - 1))


def hide_unproposed(
    input_batch: InputBatch, draft_tokens: Tensor, proposals: Proposals
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns input ids for the rows that have logits, pairs of counts, and the drafts verified.

    A request's pair is how many tokens were proposed, and how many of them came before lookup's.
    `draft_tokens` has a row for each request slot, with -1 where vLLM has withdrawn a draft.
    """
    num_reqs = input_batch.num_reqs
    verified_ids = torch.empty_like(input_batch.input_ids)
    counts = input_batch.cu_num_logits.new_empty(num_reqs, 2)
    verified = input_batch.cu_num_logits.new_empty(num_reqs)
    lookup_inputs_kernel[(num_reqs,)](
        verified_ids=verified_ids,
        counts=counts,
        verified=verified,
        input_ids=input_batch.input_ids,
        logits_indices=input_batch.logits_indices,
        cu_num_logits=input_batch.cu_num_logits,
        idx_mapping=input_batch.idx_mapping,
        draft_tokens=draft_tokens,
        num_positions=draft_tokens.shape[1],
        lookup_starts=proposals.starts,
        lookup_ends=proposals.ends,
    )
    return verified_ids, counts, verified
