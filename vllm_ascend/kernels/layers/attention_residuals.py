"""Attention residuals: a layer reads a softmax mixture of earlier blocks' sums and the running one.

Whole rows of all the sums do not fit the Unified Buffer. So a first pass over tiles of columns
scores the sums, and a second mixes them.
"""

import triton
import triton.language as tl
from torch import Tensor

from vllm_ascend.kernels.layers.tiling import dense_rows, token_grid

TILE_ELEMENTS = 8192
MAX_TILE_COLUMNS = 1024


@triton.jit
def _running_sum(prefix_ptr, delta_ptr, offsets, mask):
    total = tl.load(prefix_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
    if delta_ptr is not None:
        total += tl.load(delta_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
        total = total.to(prefix_ptr.dtype.element_ty).to(tl.float32)  # As later layers will see it.
    return total


@triton.jit(do_not_specialize=["num_tokens", "num_blocks", "write_index"])
def attention_residuals_kernel(
    prefix_ptr,
    delta_ptr,
    blocks_ptr,
    norm_weight_ptr,
    query_ptr,
    output_ptr,
    eps,
    num_tokens,
    num_blocks,
    write_index,
    WIDTH: tl.constexpr,
    MAX_BLOCKS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
):
    block_ids = tl.arange(0, TILE_ROWS)
    is_block = block_ids[:, None] < num_blocks
    for token in range(tl.program_id(0), num_tokens, tl.num_programs(0)):
        row_start = tl.cast(token, tl.int64) * WIDTH
        token_blocks_ptr = blocks_ptr + row_start * MAX_BLOCKS
        block_squares = tl.zeros((TILE_ROWS,), tl.float32)
        block_products = tl.zeros((TILE_ROWS,), tl.float32)
        squares = tl.zeros((TILE_COLUMNS,), tl.float32)
        products = tl.zeros((TILE_COLUMNS,), tl.float32)
        for start in range(0, WIDTH, TILE_COLUMNS):
            columns = start + tl.arange(0, TILE_COLUMNS)
            mask = columns < WIDTH
            query = tl.load(query_ptr + columns, mask=mask, other=0.0).to(tl.float32)
            query *= tl.load(norm_weight_ptr + columns, mask=mask, other=0.0).to(tl.float32)
            total = _running_sum(prefix_ptr, delta_ptr, row_start + columns, mask)
            squares += total * total
            products += total * query
            block_ptrs = token_blocks_ptr + block_ids[:, None] * WIDTH + columns[None, :]
            blocks = tl.load(block_ptrs, mask=is_block & mask[None, :], other=0.0).to(tl.float32)
            block_squares += tl.sum(blocks * blocks, axis=1)
            block_products += tl.sum(blocks * query[None, :], axis=1)

        score = tl.sum(products, axis=0) * tl.rsqrt(tl.sum(squares, axis=0) / WIDTH + eps)
        block_scores = block_products * tl.rsqrt(block_squares / WIDTH + eps)
        # The vector unit compares only floats.
        is_scored = block_ids.to(tl.float32) < num_blocks.to(tl.float32)
        block_scores = tl.where(is_scored, block_scores, -float("inf"))
        highest = tl.maximum(tl.max(block_scores, axis=0), score)
        share = tl.exp(score - highest)
        block_shares = tl.exp(block_scores - highest)
        denominator = share + tl.sum(block_shares, axis=0)
        share /= denominator
        block_shares /= denominator

        for start in range(0, WIDTH, TILE_COLUMNS):
            columns = start + tl.arange(0, TILE_COLUMNS)
            mask = columns < WIDTH
            total = _running_sum(prefix_ptr, delta_ptr, row_start + columns, mask)
            block_ptrs = token_blocks_ptr + block_ids[:, None] * WIDTH + columns[None, :]
            blocks = tl.load(block_ptrs, mask=is_block & mask[None, :], other=0.0).to(tl.float32)
            mixture = total * share + tl.sum(blocks * block_shares[:, None], axis=0)
            tl.store(output_ptr + row_start + columns, mixture, mask=mask)
            if delta_ptr is not None:
                tl.store(prefix_ptr + row_start + columns, total, mask=mask)
            if write_index >= 0:
                tl.store(token_blocks_ptr + write_index * WIDTH + columns, total, mask=mask)


def mix_residuals(
    prefix: Tensor,
    delta: Tensor | None,
    blocks: Tensor,
    num_blocks: int,
    norm_weight: Tensor,
    query: Tensor,
    eps: float,
    write_index: int = -1,
) -> Tensor:
    """Adds `delta` to `prefix` in place, and mixes that with the first `num_blocks` of `blocks`.

    `blocks` is (tokens, blocks, width). The new prefix is also saved there, at any `write_index`.
    """
    if not prefix.is_contiguous() or not blocks.is_contiguous():
        raise ValueError("The running sum and the blocks are changed in place, so must be dense.")
    num_tokens, width = prefix.shape
    output = prefix.new_empty(num_tokens, width)
    tile_rows = triton.next_power_of_2(max(num_blocks, 2))
    tile_columns = min(triton.next_power_of_2(width), MAX_TILE_COLUMNS, TILE_ELEMENTS // tile_rows)
    attention_residuals_kernel[token_grid(num_tokens)](
        prefix_ptr=prefix,
        delta_ptr=None if delta is None else delta.contiguous(),
        blocks_ptr=blocks,
        norm_weight_ptr=norm_weight,
        query_ptr=dense_rows(query),
        output_ptr=output,
        eps=eps,
        num_tokens=num_tokens,
        num_blocks=num_blocks,
        write_index=write_index,
        WIDTH=width,
        MAX_BLOCKS=blocks.shape[1],
        TILE_ROWS=tile_rows,
        TILE_COLUMNS=tile_columns,
    )
    return output
