"""Finds the blocks that the bias reaches from each tile of rows, and lays the bias over them."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from vllm.v1.attention.backend import CommonAttentionMetadata

from vllm_ascend.attention.biased import limits
from vllm_ascend.attention.biased.kernels.convolution import BLOCK_SIZE, count_written
from vllm_ascend.kernels.layers.tiling import heads_per_tile, token_grid

# The bias of a key that a row must not see. It fits fp16, and an infinite one gives NaN on a card.
HIDDEN = tl.constexpr(-30000.0)
TILE_ROWS = tl.constexpr(limits.TILE_ROWS)
BLOCK_LANES = tl.constexpr(
    triton.next_power_of_2(limits.near_blocks(limits.MAX_EXTENT, limits.TILE_ROWS))
)
BIAS_TILE_VALUES = 4096


class NearKeys(NamedTuple):
    """Each has a row for each tile."""

    block_table: Tensor
    own_keys: Tensor  # Which of those blocks' keys is that of the tile's first row.
    far_gates: Tensor  # Zero if other keys come before these blocks, and otherwise HIDDEN.


@triton.jit(
    do_not_specialize=[
        "tile_requests_ptr",
        "tile_offsets_ptr",
        "slot_mapping_ptr",
        "block_table_stride",
        "num_tiles",
        "tile_rows",
        "num_near_blocks",
    ]
)
def near_blocks_kernel(
    tile_requests_ptr,
    tile_offsets_ptr,
    query_start_loc_ptr,
    seq_lens_ptr,
    slot_mapping_ptr,
    block_table_ptr,
    near_table_ptr,
    own_keys_ptr,
    far_gates_ptr,
    block_table_stride,
    num_tiles,
    tile_rows,
    num_near_blocks,
    EXTENT: tl.constexpr,
):
    lanes = tl.arange(0, BLOCK_LANES)
    for tile in range(tl.program_id(0), num_tiles, tl.num_programs(0)):
        request = tl.load(tile_requests_ptr + tile).to(tl.int64)
        first_row = tl.load(query_start_loc_ptr + request) + tl.load(tile_offsets_ptr + tile)
        rows_left = tl.load(query_start_loc_ptr + request + 1) - first_row
        position = tl.load(seq_lens_ptr + request) - rows_left
        first_block = tl.maximum(position - (EXTENT - 1), 0) // BLOCK_SIZE
        own_key = position - first_block * BLOCK_SIZE

        # Any later block may never have been written, so vLLM's null block stands in for it.
        num_rows = tl.minimum(rows_left, tile_rows)
        written = count_written(slot_mapping_ptr + first_row, num_rows, TILE_ROWS)
        num_blocks = tl.cdiv(own_key + written, BLOCK_SIZE) * tl.minimum(written, 1)
        blocks_ptr = block_table_ptr + request * block_table_stride + first_block
        blocks = tl.load(blocks_ptr + lanes, mask=lanes < num_blocks, other=0)
        near_ptr = near_table_ptr + tl.cast(tile, tl.int64) * num_near_blocks
        tl.store(near_ptr + lanes, blocks, mask=lanes < num_near_blocks)
        tl.store(own_keys_ptr + tile, own_key)
        tl.store(far_gates_ptr + tile, tl.where(first_block > 0, 0.0, HIDDEN))


def find_near_keys(
    step: CommonAttentionMetadata, requests: Tensor, offsets: Tensor, tile_rows: int, extent: int
) -> NearKeys:
    """A tile begins at a row of one of `requests`, which `offsets` counts from its first."""
    num_tiles = len(requests)
    num_near_blocks = limits.near_blocks(extent, tile_rows)
    near = NearKeys(
        block_table=requests.new_empty(num_tiles, num_near_blocks),
        own_keys=requests.new_empty(num_tiles),
        far_gates=requests.new_empty(num_tiles, 1, 1, 1, dtype=torch.float32),
    )
    near_blocks_kernel[token_grid(num_tiles)](
        tile_requests_ptr=requests,
        tile_offsets_ptr=offsets,
        query_start_loc_ptr=step.query_start_loc,
        seq_lens_ptr=step.seq_lens,
        slot_mapping_ptr=step.slot_mapping,
        block_table_ptr=step.block_table_tensor,
        near_table_ptr=near.block_table,
        own_keys_ptr=near.own_keys,
        far_gates_ptr=near.far_gates,
        block_table_stride=step.block_table_tensor.stride(0),
        num_tiles=num_tiles,
        tile_rows=tile_rows,
        num_near_blocks=num_near_blocks,
        EXTENT=extent,
    )
    return near


@triton.jit
def _fill(ptrs, heads_mask, lanes, count, value, LANES: tl.constexpr):
    values = tl.full(ptrs.shape, value, tl.float32)
    for start in range(0, count, LANES):
        tl.store(ptrs + start, values, mask=heads_mask & (lanes < count - start))


@triton.jit(do_not_specialize=["num_rows", "tile_rows", "num_keys"])
def near_bias_kernel(
    by_distance_ptr,
    own_keys_ptr,
    bias_ptr,
    num_rows,
    tile_rows,
    num_keys,
    HEADS: tl.constexpr,
    TILE: tl.constexpr,
    EXTENT: tl.constexpr,
    IS_WINDOW: tl.constexpr,
):
    LANES: tl.constexpr = triton.next_power_of_2(EXTENT)
    lanes = tl.arange(0, LANES)[None, :]
    heads = tl.arange(0, TILE)[:, None]
    head_stride = tile_rows.to(tl.int64) * num_keys
    for row in range(tl.program_id(0), num_rows, tl.num_programs(0)):
        tile = row // tile_rows
        seen = tl.load(own_keys_ptr + tile) + row % tile_rows + 1
        reached = tl.minimum(seen, EXTENT)
        for first_head in range(0, HEADS, TILE):
            heads_mask = heads < HEADS - first_head
            mask = heads_mask & (lanes < reached)
            source_ptr = by_distance_ptr + (tl.cast(row, tl.int64) * HEADS + first_head) * EXTENT
            values = tl.load(source_ptr + EXTENT - reached + heads * EXTENT + lanes, mask=mask)

            row_ptr = bias_ptr + (tl.cast(tile, tl.int64) * HEADS + first_head) * head_stride
            ptrs = row_ptr + tl.cast(row % tile_rows, tl.int64) * num_keys
            ptrs += heads * head_stride + lanes
            _fill(ptrs, heads_mask, lanes, seen - reached, HIDDEN if IS_WINDOW else 0.0, LANES)
            tl.store(ptrs + (seen - reached), values, mask=mask)
            _fill(ptrs + seen, heads_mask, lanes, num_keys - seen, HIDDEN, LANES)


def near_bias(by_distance: Tensor, near: NearKeys, is_window: bool) -> Tensor:
    """Fused attention's `pse_shift`, which is (tiles, heads, rows, keys).

    `by_distance` is (tiles, rows, heads, extent), and ends with the bias of a row's own key. Keys
    from further back get no bias, or are hidden from a window.
    """
    num_tiles, tile_rows, num_heads, extent = by_distance.shape
    num_keys = near.block_table.shape[1] * BLOCK_SIZE.value
    bias = by_distance.new_empty(num_tiles, num_heads, tile_rows, num_keys)
    near_bias_kernel[token_grid(num_tiles * tile_rows)](
        by_distance_ptr=by_distance,
        own_keys_ptr=near.own_keys,
        bias_ptr=bias,
        num_rows=num_tiles * tile_rows,
        tile_rows=tile_rows,
        num_keys=num_keys,
        HEADS=num_heads,
        TILE=heads_per_tile(num_heads, extent, BIAS_TILE_VALUES),
        EXTENT=extent,
        IS_WINDOW=is_window,
    )
    return bias
