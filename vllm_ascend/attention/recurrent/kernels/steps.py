"""What each request does to its states in this step, worked out once for all layers.

A request has 1 + K state slots. Each row that gets logits leaves its state in the next slot, and
the following step resumes from the slot of the last accepted row. A prefill scores only its last
row, so the one rule serves prompts, drafts and placeholders.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

FIELDS = tl.constexpr(8)  # Five are used. A core writes 32 bytes at a time.
FRESH = tl.constexpr(-1)


@triton.jit
def load_step(steps, request, table, table_stride):
    """First row, rows, first scored row, the slot to resume from or FRESH, and the slots."""
    step = steps + request * FIELDS
    start = tl.load(step).to(tl.int64)
    slots = table + request.to(tl.int64) * table_stride + tl.load(step + 4)
    return start, tl.load(step + 1), tl.load(step + 2), tl.load(step + 3), slots


@triton.jit(do_not_specialize=["starts", "seq_lens", "logit_starts", "accepted", "num_requests"])
def state_steps_kernel(
    steps,
    starts,
    seq_lens,
    logit_starts,
    accepted,
    num_requests,
    SLOTS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    LAST_COLUMN: tl.constexpr,
):
    for request in range(num_requests):
        start = tl.load(starts + request)
        length = tl.load(seq_lens + request)
        rows = tl.load(starts + request + 1) - start
        scored = rows
        resume = tl.full((), FRESH, tl.int32)
        if rows > 0:  # Padded requests have no logits.
            scored = tl.load(logit_starts + request + 1) - tl.load(logit_starts + request)
        if length > rows:
            resume = tl.load(accepted + request) - 1
        step = steps + request * FIELDS
        tl.store(step, start)
        tl.store(step + 1, rows)
        # Only a dummy batch exceeds these two bounds.
        tl.store(step + 2, rows - tl.minimum(scored, SLOTS))
        tl.store(step + 3, resume)
        tl.store(step + 4, tl.minimum(tl.maximum(length - 1, 0) // BLOCK_SIZE, LAST_COLUMN))


def new_steps(max_requests: int, device: torch.device) -> Tensor:
    return torch.zeros(max_requests, FIELDS.value, dtype=torch.int32, device=device)


def fill_steps(
    steps: Tensor,
    starts: Tensor,
    seq_lens: Tensor,
    logit_starts: Tensor,
    accepted: Tensor,
    slots: int,
    block_size: int,
    table_width: int,
) -> None:
    """A request's slots begin at the column of its last token in the block table."""
    state_steps_kernel[(1,)](
        steps,
        starts,
        seq_lens,
        logit_starts,
        accepted,
        len(steps),
        SLOTS=slots,
        BLOCK_SIZE=block_size,
        LAST_COLUMN=table_width - slots,
    )
