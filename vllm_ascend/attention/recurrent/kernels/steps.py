"""What each request does to its states in this step, worked out once for all layers.

A request has 1 + K state slots. Each token that gets logits leaves its state in the next slot, and
the following step resumes from the slot of the last accepted token. A prefill scores only its last
token, so the one rule serves prompts, drafts and placeholders.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vllm_ascend.kernels.layers.tiling import token_grid

# The columns of `steps`, which has a row for each request.
QUERY_START = tl.constexpr(0)
QUERY_LEN = tl.constexpr(1)
FIRST_SCORED = tl.constexpr(2)  # The first of its tokens that gets logits.
RESUME_SLOT = tl.constexpr(3)  # Or FRESH.
FIRST_COLUMN = tl.constexpr(4)  # Where its slots begin in the block table.
FIELDS = tl.constexpr(8)  # A core writes 32 bytes at a time.

FRESH = tl.constexpr(-1)


@triton.jit
def load_step(steps_ptr, request, block_table_ptr, block_table_stride):
    """The request's first four fields, and a pointer to the pages of its slots."""
    step_ptr = steps_ptr + request * FIELDS
    query_start = tl.load(step_ptr + QUERY_START).to(tl.int64)
    row_ptr = block_table_ptr + request.to(tl.int64) * block_table_stride
    pages_ptr = row_ptr + tl.load(step_ptr + FIRST_COLUMN)
    query_len = tl.load(step_ptr + QUERY_LEN)
    first_scored = tl.load(step_ptr + FIRST_SCORED)
    resume_slot = tl.load(step_ptr + RESUME_SLOT)
    return query_start, query_len, first_scored, resume_slot, pages_ptr


@triton.jit(
    do_not_specialize=[
        "query_start_loc_ptr",
        "seq_lens_ptr",
        "cu_num_logits_ptr",
        "num_accepted_tokens_ptr",
        "num_reqs",
    ]
)
def state_steps_kernel(
    steps_ptr,
    query_start_loc_ptr,
    seq_lens_ptr,
    cu_num_logits_ptr,
    num_accepted_tokens_ptr,
    num_reqs,
    NUM_STATE_SLOTS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    LAST_COLUMN: tl.constexpr,
):
    for request in range(tl.program_id(0), num_reqs, tl.num_programs(0)):
        query_start = tl.load(query_start_loc_ptr + request)
        seq_len = tl.load(seq_lens_ptr + request)
        query_len = tl.load(query_start_loc_ptr + request + 1) - query_start
        num_logits = query_len
        resume_slot = tl.full((), FRESH, tl.int32)
        if query_len > 0:  # Padded requests have no logits.
            logits_end = tl.load(cu_num_logits_ptr + request + 1)
            num_logits = logits_end - tl.load(cu_num_logits_ptr + request)
        if seq_len > query_len:
            resume_slot = tl.load(num_accepted_tokens_ptr + request) - 1
        step_ptr = steps_ptr + request * FIELDS
        tl.store(step_ptr + QUERY_START, query_start)
        tl.store(step_ptr + QUERY_LEN, query_len)
        # Only a dummy batch exceeds NUM_STATE_SLOTS or LAST_COLUMN.
        tl.store(step_ptr + FIRST_SCORED, query_len - tl.minimum(num_logits, NUM_STATE_SLOTS))
        tl.store(step_ptr + RESUME_SLOT, resume_slot)
        tl.store(
            step_ptr + FIRST_COLUMN,
            tl.minimum(tl.maximum(seq_len - 1, 0) // BLOCK_SIZE, LAST_COLUMN),
        )


def new_steps(max_num_reqs: int, device: torch.device) -> Tensor:
    return torch.zeros(max_num_reqs, FIELDS.value, dtype=torch.int32, device=device)


def fill_steps(
    steps: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    cu_num_logits: Tensor,
    num_accepted_tokens: Tensor,
    num_state_slots: int,
    block_size: int,
    max_num_blocks: int,
) -> None:
    """A request's slots begin at the column of its last token in the block table."""
    state_steps_kernel[token_grid(len(steps))](
        steps_ptr=steps,
        query_start_loc_ptr=query_start_loc,
        seq_lens_ptr=seq_lens,
        cu_num_logits_ptr=cu_num_logits,
        num_accepted_tokens_ptr=num_accepted_tokens,
        num_reqs=len(steps),
        NUM_STATE_SLOTS=num_state_slots,
        BLOCK_SIZE=block_size,
        LAST_COLUMN=max_num_blocks - num_state_slots,
    )
