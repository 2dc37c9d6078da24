"""Turn a tile of positions into cache slots with vector operations only."""

# mypy: allow-untyped-defs

import triton
import triton.language as tl


@triton.jit
def slots_of(
    positions, valid, table_row, table_width, block_size, block_stride, NULL_SLOT: tl.constexpr
):
    """Slots for int32 `positions`. Invalid lanes get -1, as do block 0's if NULL_SLOT is false.

    Looking each position up would divide and gather one element at a time. A tile spans few
    blocks, so visit those instead.
    """
    lowest = tl.min(tl.where(valid, positions, 0x7FFFFFFF), axis=0)
    highest = tl.max(tl.where(valid, positions, 0), axis=0)
    slots = tl.full(positions.shape, -1, tl.int32)
    for index in range(lowest // block_size, highest // block_size + 1):
        block = tl.load(table_row + tl.minimum(index, table_width - 1))
        start = index * block_size
        found = positions + (block * block_stride - start)
        if not NULL_SLOT:
            found = found * tl.minimum(block, 1) + (tl.minimum(block, 1) - 1)
        # Blocks are visited in order, so the last one to claim a position is its own.
        slots = tl.where(valid & (positions >= start), found, slots)
    return slots
