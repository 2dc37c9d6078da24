"""A causal convolution of four taps that is added to its input, over a paged history.

Each block of the history is a ring, which holds the block's latest inputs by their positions. A
rejected token is simply overwritten, and a full block ends as a prefix hit needs it.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from vllm.v1.attention.backend import CommonAttentionMetadata

from vllm_ascend.attention.biased import limits
from vllm_ascend.device import chips
from vllm_ascend.kernels.layers.tiling import first_item, heads_per_tile, token_grid

BLOCK_SIZE = tl.constexpr(chips.BLOCK_SIZE)
SPAN = tl.constexpr(limits.SPAN)
CLEARED_AT_ONCE = tl.constexpr(4096)
TILE_VALUES = 1024


class Ring(NamedTuple):
    """One convolution's columns in the pages of a history."""

    pages: Tensor  # A contiguous page for each block.
    rows: int
    row_width: int
    first_column: int


@triton.jit
def count_written(slot_mapping_ptr, num_rows, MOST: tl.constexpr):
    """How many of these rows have a slot. Those that have none come last."""
    lanes = tl.arange(0, MOST)
    slots = tl.load(slot_mapping_ptr + lanes, mask=lanes < num_rows, other=-1).to(tl.int32)
    return tl.sum(tl.minimum(slots + 1, 1), axis=0)


@triton.jit
def _ring_offset(block, position, page_stride, ROWS: tl.constexpr, ROW_WIDTH: tl.constexpr):
    return block.to(tl.int64) * page_stride + position % BLOCK_SIZE % ROWS * ROW_WIDTH


@triton.jit
def _load_taps(
    start,
    x_ptrs,
    x_stride,
    ring_ptrs,
    page_stride,
    blocks_ptr,
    first_position,
    mask,
    ROWS: tl.constexpr,
    ROW_WIDTH: tl.constexpr,
):
    """The three inputs before a request's row `start`. Those of earlier steps are in the ring."""
    x1 = tl.zeros(x_ptrs.shape, tl.float32)
    x2 = x1
    for back in tl.static_range(3):
        index = start - 3 + back
        position = first_position + index
        x = tl.zeros(x_ptrs.shape, x_ptrs.dtype.element_ty)
        if index >= 0:
            x = tl.load(x_ptrs + index.to(tl.int64) * x_stride, mask=mask, other=0.0)
        elif position >= 0:
            block = tl.load(blocks_ptr + position // BLOCK_SIZE)
            offset = _ring_offset(block, position, page_stride, ROWS, ROW_WIDTH)
            x = tl.load(ring_ptrs + offset, mask=mask, other=0.0)
        x0, x1, x2 = x1, x2, x.to(tl.float32)
    return x0, x1, x2


@triton.jit
def _clear(ptr, count):
    lanes = tl.arange(0, CLEARED_AT_ONCE)
    zeros = tl.zeros((CLEARED_AT_ONCE,), ptr.dtype.element_ty)
    for start in range(0, count, CLEARED_AT_ONCE):
        tl.store(ptr + start + lanes, zeros, mask=lanes < count - start)


@triton.jit(
    do_not_specialize=[
        "slot_mapping_ptr",
        "output_slots_ptr",
        "x_stride",
        "block_table_stride",
        "num_reqs",
        "num_rows",
    ]
)
def short_convolution_kernel(
    x_ptr,
    weight_ptr,
    norm_weight_ptr,
    pages_ptr,
    output_ptr,
    query_start_loc_ptr,
    seq_lens_ptr,
    block_table_ptr,
    slot_mapping_ptr,
    output_slots_ptr,
    x_stride,
    page_stride,
    block_table_stride,
    num_reqs,
    num_rows,
    eps,
    HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    TILE: tl.constexpr,
    ROWS: tl.constexpr,
    ROW_WIDTH: tl.constexpr,
    FIRST_COLUMN: tl.constexpr,
):
    WIDTH: tl.constexpr = HEADS * HEAD_SIZE
    TILES: tl.constexpr = (HEADS + TILE - 1) // TILE
    lanes = tl.arange(0, HEAD_SIZE)[None, :]
    if norm_weight_ptr is not None:
        norm_weight = tl.load(norm_weight_ptr + lanes).to(tl.float32)
    # An item is one tile of one span. Every program walks all requests and counts only the items
    # that exist, so that they go round the cores whatever the requests' lengths are.
    dealt = tl.full((), 0, tl.int32)
    for request in range(num_reqs):
        query_start = tl.load(query_start_loc_ptr + request)
        query_len = tl.load(query_start_loc_ptr + request + 1) - query_start
        num_items = tl.cdiv(query_len, SPAN) * TILES
        for item in range(first_item(dealt), num_items, tl.num_programs(0)):
            start = item // TILES * SPAN
            heads = item % TILES * TILE + tl.arange(0, TILE)[:, None]
            columns = heads * HEAD_SIZE + lanes
            mask = heads < HEADS
            first_position = tl.load(seq_lens_ptr + request) - query_len
            blocks_ptr = block_table_ptr + tl.cast(request, tl.int64) * block_table_stride
            slots_ptr = slot_mapping_ptr + query_start
            x_ptrs = x_ptr + query_start.to(tl.int64) * x_stride + columns
            ring_ptrs = pages_ptr + FIRST_COLUMN + columns

            # Only a request's first span reads the history, and it does so before it writes there.
            x0, x1, x2 = _load_taps(
                start,
                x_ptrs,
                x_stride,
                ring_ptrs,
                page_stride,
                blocks_ptr,
                first_position,
                mask,
                ROWS,
                ROW_WIDTH,
            )
            w0 = tl.load(weight_ptr + columns, mask=mask, other=0.0)
            w1 = tl.load(weight_ptr + WIDTH + columns, mask=mask, other=0.0)
            w2 = tl.load(weight_ptr + 2 * WIDTH + columns, mask=mask, other=0.0)
            w3 = tl.load(weight_ptr + 3 * WIDTH + columns, mask=mask, other=0.0) + 1.0
            for index in range(start, tl.minimum(start + SPAN, query_len)):
                row = tl.cast(index, tl.int64)
                x3 = tl.load(x_ptrs + row * x_stride, mask=mask, other=0.0).to(tl.float32)
                y = x0 * w0 + x1 * w1 + x2 * w2 + x3 * w3
                x0, x1, x2 = x1, x2, x3
                if norm_weight_ptr is not None:
                    y *= tl.rsqrt(tl.sum(y * y, axis=1) / HEAD_SIZE + eps)[:, None] * norm_weight

                in_block = (first_position + index) % BLOCK_SIZE
                if output_slots_ptr is None:
                    tl.store(output_ptr + (query_start + row) * WIDTH + columns, y, mask=mask)
                else:
                    output_slot = tl.load(output_slots_ptr + query_start + row).to(tl.int64)
                    if output_slot >= 0:
                        tl.store(output_ptr + output_slot * WIDTH + columns, y, mask=mask)
                        # Attention reads whole blocks, and a weight of zero would not cancel NaN
                        # that an earlier owner has left. So a new block is cleared to its end.
                        if in_block == 0 and item % TILES == 0:
                            filled = tl.minimum(query_len - index, BLOCK_SIZE)
                            if filled <= SPAN:
                                filled = count_written(slots_ptr + row, filled, SPAN)
                            rest_ptr = output_ptr + (output_slot + filled) * WIDTH
                            _clear(rest_ptr, (BLOCK_SIZE - filled) * WIDTH)

                # Whoever meets a block first saves the last of this step's inputs to it.
                if index == 0 or in_block == 0:
                    end = tl.minimum(index + BLOCK_SIZE - in_block, query_len)
                    for saved in range(tl.maximum(index, end - ROWS), end):
                        saved_row = tl.cast(saved, tl.int64)
                        slot = tl.load(slots_ptr + saved_row)
                        if slot >= 0:
                            x = tl.load(x_ptrs + saved_row * x_stride, mask=mask)
                            block = slot // BLOCK_SIZE
                            offset = _ring_offset(block, slot, page_stride, ROWS, ROW_WIDTH)
                            tl.store(ring_ptrs + offset, x, mask=mask)
        dealt = (dealt + num_items) % tl.num_programs(0)

    if output_slots_ptr is None:  # Later layers compute on the rows of no request too.
        num_real_rows = tl.load(query_start_loc_ptr + num_reqs)
        for spare in range(num_real_rows + first_item(dealt), num_rows, tl.num_programs(0)):
            _clear(output_ptr + tl.cast(spare, tl.int64) * WIDTH, WIDTH)


def convolve(
    x: Tensor,
    weight: Tensor,
    ring: Ring,
    step: CommonAttentionMetadata,
    output: Tensor,
    output_slots: Tensor | None = None,
    norm_weight: Tensor | None = None,
    eps: float = 0.0,
) -> None:
    """`x` is (rows, width), `weight` is fp32 (taps, width), and `step` is the history's.

    With `output_slots`, `output` is a plane of the KV cache. With `norm_weight`, each head of the
    result is normalised.
    """
    num_rows, width = x.shape
    head_size = math.gcd(width, 128) if norm_weight is None else len(norm_weight)
    num_heads = width // head_size
    tile = heads_per_tile(num_heads, head_size, TILE_VALUES)
    short_convolution_kernel[token_grid(num_rows * triton.cdiv(num_heads, tile))](
        x_ptr=x,
        weight_ptr=weight,
        norm_weight_ptr=norm_weight,
        pages_ptr=ring.pages,
        output_ptr=output,
        query_start_loc_ptr=step.query_start_loc,
        seq_lens_ptr=step.seq_lens,
        block_table_ptr=step.block_table_tensor,
        slot_mapping_ptr=step.slot_mapping,
        output_slots_ptr=output_slots,
        x_stride=x.stride(0),
        page_stride=ring.pages.stride(0),
        block_table_stride=step.block_table_tensor.stride(0),
        num_reqs=len(step.seq_lens),
        num_rows=num_rows,
        eps=eps,
        HEADS=num_heads,
        HEAD_SIZE=head_size,
        TILE=tile,
        ROWS=ring.rows,
        ROW_WIDTH=ring.row_width,
        FIRST_COLUMN=ring.first_column,
    )
