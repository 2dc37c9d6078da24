"""The cache slot of each token in a step.

vLLM's kernel runs three scalar loops of 1,024 iterations for every request, even for one token.
"""

import triton
import triton.language as tl
from vllm.v1.worker.gpu.buffer_utils import _load_ptr

_TILE = tl.constexpr(128)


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
        block_slots = positions + (block * block_stride - start)
        if not NULL_SLOT:
            block_slots = block_slots * tl.minimum(block, 1) + (tl.minimum(block, 1) - 1)
        # Blocks are visited in order, so the last one to claim a position is its own.
        slots = tl.where(valid & (positions >= start), block_slots, slots)
    return slots


@triton.constexpr_function
def _log2(power_of_two: int) -> int:
    return power_of_two.bit_length() - 1


@triton.jit
def in_shard(positions, valid, cp_rank, CP_SIZE: tl.constexpr, CP_INTERLEAVE: tl.constexpr):
    """Under context parallelism: each position's place in its shard, and whether that is ours.

    Both sizes are powers of two, since a vector's division would be a scalar loop.
    """
    if CP_SIZE > 1:
        turns = positions >> _log2(CP_INTERLEAVE)
        valid = valid & ((turns & (CP_SIZE - 1)) == cp_rank)
        positions = (turns >> _log2(CP_SIZE)) * CP_INTERLEAVE + (positions & (CP_INTERLEAVE - 1))
    return positions, valid


@triton.jit
def slot_mapping_kernel(
    max_num_tokens,
    idx_mapping,
    query_start_loc,
    pos,
    block_table_ptrs,
    block_table_strides,
    block_sizes,
    slot_mapping_enabled,
    dcp_sharded,
    slot_mappings_ptr,
    slot_mappings_stride,
    cp_rank,
    CP_SIZE: tl.constexpr,
    CP_INTERLEAVE: tl.constexpr,
    PAD_ID: tl.constexpr,
    TRITON_BLOCK_SIZE: tl.constexpr,
):
    tl.static_assert(PAD_ID == -1)
    group, req_idx = tl.program_id(0), tl.program_id(1)
    slots = slot_mappings_ptr + group * slot_mappings_stride
    start = tl.load(query_start_loc + req_idx)
    # One more program than requests is launched, to pad the rest of the buffer.
    end, req_state_idx = max_num_tokens, tl.full((), -1, tl.int64)
    if req_idx < tl.num_programs(1) - 1:
        end = tl.load(query_start_loc + req_idx + 1)
        req_state_idx = tl.load(idx_mapping + req_idx).to(tl.int64)

    if (req_state_idx >= 0) & (tl.load(slot_mapping_enabled + group) != 0):
        width = tl.load(block_table_strides + group)
        table_row = _load_ptr(block_table_ptrs + group, tl.int32) + req_state_idx * width
        block_size = tl.load(block_sizes + group)
        for first in range(start, end, _TILE):
            tokens = first + tl.arange(0, _TILE)
            positions = tl.load(pos + tokens, mask=tokens < end, other=0).to(tl.int32)
            valid = tokens < end
            if CP_SIZE > 1:  # noqa: SIM102
                if tl.load(dcp_sharded + group) != 0:  # Every rank has all of a recurrent state.
                    positions, valid = in_shard(positions, valid, cp_rank, CP_SIZE, CP_INTERLEAVE)
            tile_slots = slots_of(
                positions, valid, table_row, width, block_size, block_size, NULL_SLOT=True
            )
            tl.store(slots + tokens, tile_slots, mask=tokens < end)
    else:
        for first in range(start, end, TRITON_BLOCK_SIZE):
            padding = first + tl.arange(0, TRITON_BLOCK_SIZE)
            tl.store(slots + padding, PAD_ID, mask=padding < end)
