"""Hide the tokens that a grammar forbids.

vLLM's kernel unpacks its bits one at a time here, and its scattered store becomes a rewrite of
the whole tile, which at the end of a row races with the next row's program.
"""

import triton
import triton.language as tl

from vllm_ascend.kernels.runner.bits import load_bits


@triton.heuristics({"BLOCK_SIZE": lambda _: 4096})
@triton.jit
def grammar_mask_kernel(
    logits_ptr,
    logits_stride,
    logits_indices_ptr,
    cu_num_logits_ptr,
    bitmask_ptr,
    bitmask_stride,
    vocab_size,
    MASK_STRIDE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
):
    mask_row = tl.program_id(0).to(tl.int64)
    slot = tl.load(logits_indices_ptr + mask_row)
    req_idx = slot // MASK_STRIDE
    row = tl.load(cu_num_logits_ptr + req_idx) + slot % MASK_STRIDE
    # Every request has MASK_STRIDE masks, though it may have fewer rows in this step.
    if row < tl.load(cu_num_logits_ptr + req_idx + 1):
        start = tl.program_id(1) * BLOCK_SIZE
        tokens = start + tl.arange(0, BLOCK_SIZE)
        covered = tl.minimum(vocab_size, bitmask_stride * 32)
        allowed = load_bits(bitmask_ptr + mask_row * bitmask_stride, start, covered, BLOCK_SIZE)
        tile = logits_ptr + row.to(tl.int64) * logits_stride + tokens
        values = tl.load(tile, mask=tokens < vocab_size)
        tl.store(tile, tl.where(allowed, values, float("-inf")), mask=tokens < vocab_size)
