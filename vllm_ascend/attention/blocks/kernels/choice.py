"""Turns the indexer's ranking of keys into a block table for each row.

A block's score is that of its best key, so the best blocks are the first that the ranking names.
The vectors are in fp32, which holds them exactly: Huawei's compiler compares integers one by one.
"""

import triton
import triton.language as tl
from torch import Tensor

from vllm_ascend.device import chips
from vllm_ascend.kernels.layers.tiling import token_grid

BLOCK_SIZE = tl.constexpr(chips.BLOCK_SIZE)
REQUEST_LANES = tl.constexpr(triton.next_power_of_2(chips.MAX_REQUESTS))


@triton.jit
def _best_blocks(ranking_ptr, blocks_ptr, own_block, NUM_BLOCKS: tl.constexpr):
    """The ids of the best blocks before `own_block`, and then its own."""
    NUM_KEYS: tl.constexpr = NUM_BLOCKS * BLOCK_SIZE
    lanes = tl.arange(0, triton.next_power_of_2(NUM_KEYS))
    columns = tl.arange(0, triton.next_power_of_2(NUM_BLOCKS)).to(tl.float32)
    keys = tl.load(ranking_ptr + lanes, mask=lanes < NUM_KEYS, other=0)
    blocks = tl.floor(keys.to(tl.float32) * (1.0 / BLOCK_SIZE))
    # A key drops out by taking the last rank. Only NaN scores could leave none before that.
    ranks = tl.where(blocks < own_block.to(tl.float32), lanes.to(tl.float32), NUM_KEYS - 1.0)
    ids = tl.zeros_like(columns) + tl.load(blocks_ptr + own_block).to(tl.float32)
    for column in range(NUM_BLOCKS - 1):
        key = tl.load(ranking_ptr + tl.min(ranks, axis=0).to(tl.int32))
        block = tl.minimum(tl.maximum(key, 0) // BLOCK_SIZE, own_block)
        ranks = tl.where(blocks == block.to(tl.float32), NUM_KEYS - 1.0, ranks)
        block_id = tl.load(blocks_ptr + block).to(tl.float32)
        ids = tl.where(columns == tl.cast(column, tl.float32), block_id, ids)
    return ids.to(tl.int32)


@triton.jit(do_not_specialize=["query_ends_ptr", "block_table_stride", "num_reqs", "num_rows"])
def choose_blocks_kernel(
    ranking_ptr,
    query_ends_ptr,
    kv_lens_ptr,
    block_table_ptr,
    row_table_ptr,
    block_table_stride,
    num_reqs,
    num_rows,
    NUM_BLOCKS: tl.constexpr,
):
    requests = tl.arange(0, REQUEST_LANES)
    query_ends = tl.load(query_ends_ptr + requests, mask=requests < num_reqs, other=2**30)
    query_ends = query_ends.to(tl.float32)
    columns = tl.arange(0, triton.next_power_of_2(NUM_BLOCKS))
    for row in range(tl.program_id(0), num_rows, tl.num_programs(0)):
        has_ended = tl.where(query_ends <= tl.cast(row, tl.float32), 1.0, 0.0)
        request = tl.sum(has_ended, axis=0).to(tl.int32)
        row_ptrs = row_table_ptr + tl.cast(row, tl.int64) * NUM_BLOCKS + columns
        if request < num_reqs:
            rows_left = tl.load(query_ends_ptr + request) - row
            own_block = tl.maximum(tl.load(kv_lens_ptr + request) - rows_left, 0) // BLOCK_SIZE
            blocks_ptr = block_table_ptr + request.to(tl.int64) * block_table_stride
            if own_block < NUM_BLOCKS:
                every = tl.load(blocks_ptr + columns, mask=columns < own_block + 1, other=0)
                tl.store(row_ptrs, every, mask=columns < NUM_BLOCKS)
            else:
                ranked_ptr = ranking_ptr + tl.cast(row, tl.int64) * (NUM_BLOCKS * BLOCK_SIZE)
                best = _best_blocks(ranked_ptr, blocks_ptr, own_block, NUM_BLOCKS)
                tl.store(row_ptrs, best, mask=columns < NUM_BLOCKS)
        else:  # Padding reads vLLM's null block.
            tl.store(row_ptrs, tl.zeros_like(columns), mask=columns < NUM_BLOCKS)


def choose_blocks(
    ranking: Tensor, query_ends: Tensor, kv_lens: Tensor, block_table: Tensor
) -> Tensor:
    """`ranking` has a row's best keys first, as many as its blocks hold. Its own block is last."""
    num_rows, num_blocks = len(ranking), ranking.shape[-1] // chips.BLOCK_SIZE
    row_table = ranking.new_empty(num_rows, num_blocks)
    choose_blocks_kernel[token_grid(num_rows)](
        ranking_ptr=ranking,
        query_ends_ptr=query_ends,
        kv_lens_ptr=kv_lens,
        block_table_ptr=block_table,
        row_table_ptr=row_table,
        block_table_stride=block_table.stride(0),
        num_reqs=len(kv_lens),
        num_rows=num_rows,
        NUM_BLOCKS=num_blocks,
    )
    return row_table
