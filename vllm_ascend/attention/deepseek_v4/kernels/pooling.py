"""The compressor: the row that completes a group of tokens pools their stored values into an entry.

An entry is seen only from that row on, and that row always writes it afresh. So one that holds a
rejected draft is replaced before anything that counts can read it.
"""

import triton
import triton.language as tl
from torch import Tensor

from vllm_ascend.attention.deepseek_v4.kernels.keys import Layout
from vllm_ascend.attention.deepseek_v4.kernels.rows import ROPE_DIM, Paged, store_key
from vllm_ascend.kernels.layers.head_math import load_angles
from vllm_ascend.kernels.layers.tiling import token_grid


@triton.jit
def _pooled(
    state_cache_ptr,
    pages_ptr,
    ape_ptr,
    end,
    FIRST_COLUMN: tl.constexpr,
    COLUMNS: tl.constexpr,
    COMPRESS_RATIO: tl.constexpr,
    WIDTH: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
):
    """A softmax over the tokens before `end`, for each column on its own."""
    # A tile of tokens lies within one page and one group.
    TILE: tl.constexpr = min(BLOCK_SIZE, COMPRESS_RATIO)
    tokens = tl.arange(0, TILE)[:, None]
    columns = FIRST_COLUMN + tl.arange(0, COLUMNS)[None, :]
    peak = tl.full((COLUMNS,), -1e30, tl.float32)
    total = tl.zeros((COLUMNS,), tl.float32)
    pooled = tl.zeros((COLUMNS,), tl.float32)
    # Twice as wide, a token's first half serves the next group, and its second its own.
    for start in range(tl.maximum(end - COMPRESS_RATIO * (WIDTH // HEAD_DIM), 0), end, TILE):
        half = (start // COMPRESS_RATIO - end // COMPRESS_RATIO + 2) * (WIDTH - HEAD_DIM)
        page = tl.load(pages_ptr + start // BLOCK_SIZE).to(tl.int64)
        slot = page * BLOCK_SIZE + start % BLOCK_SIZE
        kv_ptrs = state_cache_ptr + slot * 2 * WIDTH + half + tokens * 2 * WIDTH + columns
        gates = tl.load(kv_ptrs + WIDTH).to(tl.float32)
        gates += tl.load(ape_ptr + start % COMPRESS_RATIO * WIDTH + half + tokens * WIDTH + columns)
        new_peak = tl.maximum(peak, tl.max(gates, axis=0))
        rescale = tl.exp(peak - new_peak)
        gates = tl.exp(gates - new_peak[None, :])
        pooled = pooled * rescale + tl.sum(gates * tl.load(kv_ptrs).to(tl.float32), axis=0)
        total = total * rescale + tl.sum(gates, axis=0)
        peak = new_peak
    return pooled / total


@triton.jit(
    do_not_specialize=[
        "positions_ptr",
        "state_slot_mapping_ptr",
        "num_tokens",
        "state_block_table_stride",
        "entry_block_table_stride",
    ]
)
def pool_kernel(
    positions_ptr,
    cos_sin_cache_ptr,
    token_to_req_ptr,
    ape_ptr,
    norm_weight_ptr,
    eps,
    state_cache_ptr,
    state_slot_mapping_ptr,
    state_block_table_ptr,
    state_block_table_stride,
    entry_cache_ptr,
    entry_block_table_ptr,
    entry_block_table_stride,
    num_tokens,
    COMPRESS_RATIO: tl.constexpr,
    WIDTH: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    STATE_BLOCK_SIZE: tl.constexpr,
    ENTRY_BLOCK_SIZE: tl.constexpr,
):
    # Neighbouring tokens, since a stride could bring every group's last one to the same cores.
    share = tl.cdiv(num_tokens, tl.num_programs(0))
    first_token = tl.program_id(0) * share
    for token in range(first_token, tl.minimum((tl.program_id(0) + 1) * share, num_tokens)):
        request = tl.load(token_to_req_ptr + token)
        end = tl.load(positions_ptr + token).to(tl.int32) + 1
        if (request >= 0) & (end % COMPRESS_RATIO == 0):  # noqa: SIM102 - padding may have no slot.
            if tl.load(state_slot_mapping_ptr + token) >= STATE_BLOCK_SIZE:
                pages_ptr = state_block_table_ptr + request * state_block_table_stride
                key = _pooled(
                    state_cache_ptr,
                    pages_ptr,
                    ape_ptr,
                    end,
                    FIRST_COLUMN=0,
                    COLUMNS=HEAD_DIM,
                    COMPRESS_RATIO=COMPRESS_RATIO,
                    WIDTH=WIDTH,
                    HEAD_DIM=HEAD_DIM,
                    BLOCK_SIZE=STATE_BLOCK_SIZE,
                )
                k_pe = _pooled(
                    state_cache_ptr,
                    pages_ptr,
                    ape_ptr,
                    end,
                    FIRST_COLUMN=HEAD_DIM - ROPE_DIM,
                    COLUMNS=ROPE_DIM,
                    COMPRESS_RATIO=COMPRESS_RATIO,
                    WIDTH=WIDTH,
                    HEAD_DIM=HEAD_DIM,
                    BLOCK_SIZE=STATE_BLOCK_SIZE,
                )
                entry = end // COMPRESS_RATIO - 1
                entry_pages_ptr = entry_block_table_ptr + request * entry_block_table_stride
                page = tl.load(entry_pages_ptr + entry // ENTRY_BLOCK_SIZE).to(tl.int64)
                slot = page * ENTRY_BLOCK_SIZE + entry % ENTRY_BLOCK_SIZE
                slot_ptr = entry_cache_ptr + slot * HEAD_DIM
                cos, sin = load_angles(cos_sin_cache_ptr, end - COMPRESS_RATIO, ROPE_DIM // 2)
                store_key(slot_ptr, key, k_pe, norm_weight_ptr, eps, cos, sin, HEAD_DIM)


def pool(
    positions: Tensor,
    cos_sin_cache: Tensor,
    layout: Layout,
    ape: Tensor,
    norm_weight: Tensor,
    eps: float,
    states: Paged,
    entries: Paged,
) -> None:
    """`ape` biases the gates of each token of a group. A token's state is values, then gates."""
    compress_ratio, width = ape.shape
    pool_kernel[token_grid(len(positions))](
        positions_ptr=positions,
        cos_sin_cache_ptr=cos_sin_cache,
        token_to_req_ptr=layout.token_to_req,
        ape_ptr=ape,
        norm_weight_ptr=norm_weight,
        eps=eps,
        state_cache_ptr=states.cache,
        state_slot_mapping_ptr=states.slot_mapping,
        state_block_table_ptr=states.block_table,
        state_block_table_stride=states.block_table.stride(0),
        entry_cache_ptr=entries.cache,
        entry_block_table_ptr=entries.block_table,
        entry_block_table_stride=entries.block_table.stride(0),
        num_tokens=len(positions),
        COMPRESS_RATIO=compress_ratio,
        WIDTH=width,
        HEAD_DIM=len(norm_weight),
        STATE_BLOCK_SIZE=states.cache.shape[1],
        ENTRY_BLOCK_SIZE=entries.cache.shape[1],
    )
