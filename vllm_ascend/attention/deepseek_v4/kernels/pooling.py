"""The compressor: the row that completes a group of tokens pools their stored values into an entry.

An entry is seen only from that row on, and that row always writes it afresh. So one that holds a
rejected draft is replaced before anything that counts can read it.
"""

import triton
import triton.language as tl
from torch import Tensor

from vllm_ascend.attention.deepseek_v4.kernels.keys import Layout
from vllm_ascend.attention.deepseek_v4.kernels.rows import ROPE, Paged, store_key
from vllm_ascend.kernels.layers.head_math import load_angles
from vllm_ascend.kernels.layers.tiling import token_grid

TILE = tl.constexpr(4)


@triton.jit
def _pooled(
    states,
    pages,
    bias,
    end,
    FIRST: tl.constexpr,
    COLUMNS: tl.constexpr,
    RATIO: tl.constexpr,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    PAGE: tl.constexpr,
):
    """A softmax over the tokens before `end`, for each column on its own."""
    tokens = tl.arange(0, TILE)[:, None]
    columns = FIRST + tl.arange(0, COLUMNS)[None, :]
    peak = tl.full((COLUMNS,), -1e30, tl.float32)
    total = tl.zeros((COLUMNS,), tl.float32)
    pooled = tl.zeros((COLUMNS,), tl.float32)
    # Twice as wide, a token's first half serves the next group, and its second its own.
    for first in range(tl.maximum(end - RATIO * (WIDTH // SIZE), 0), end, TILE):
        half = (first // RATIO - end // RATIO + 2) * (WIDTH - SIZE)
        slot = tl.load(pages + first // PAGE).to(tl.int64) * PAGE + first % PAGE
        values = states + slot * 2 * WIDTH + half + tokens * 2 * WIDTH + columns
        gates = tl.load(values + WIDTH).to(tl.float32)
        gates += tl.load(bias + first % RATIO * WIDTH + half + tokens * WIDTH + columns)
        new_peak = tl.maximum(peak, tl.max(gates, axis=0))
        rescale = tl.exp(peak - new_peak)
        gates = tl.exp(gates - new_peak[None, :])
        pooled = pooled * rescale + tl.sum(gates * tl.load(values).to(tl.float32), axis=0)
        total = total * rescale + tl.sum(gates, axis=0)
        peak = new_peak
    return pooled / total


@triton.jit(do_not_specialize=["positions", "slots", "rows", "state_width", "entry_width"])
def pool_kernel(
    positions,
    table,
    requests,
    bias,
    weight,
    eps,
    states,
    slots,
    state_table,
    state_width,
    entries,
    entry_table,
    entry_width,
    rows,
    RATIO: tl.constexpr,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    STATE_PAGE: tl.constexpr,
    ENTRY_PAGE: tl.constexpr,
):
    # Neighbouring rows, since a stride could bring every group's last row to the same cores.
    share = tl.cdiv(rows, tl.num_programs(0))
    for row in range(tl.program_id(0) * share, tl.minimum((tl.program_id(0) + 1) * share, rows)):
        request = tl.load(requests + row)
        end = tl.load(positions + row).to(tl.int32) + 1
        if (request >= 0) & (end % RATIO == 0):  # noqa: SIM102 - padding may have no slot.
            if tl.load(slots + row) >= STATE_PAGE:
                pages = state_table + request * state_width
                key = _pooled(states, pages, bias, end, 0, SIZE, RATIO, WIDTH, SIZE, STATE_PAGE)
                last = _pooled(
                    states, pages, bias, end, SIZE - ROPE, ROPE, RATIO, WIDTH, SIZE, STATE_PAGE
                )
                entry = end // RATIO - 1
                block = tl.load(entry_table + request * entry_width + entry // ENTRY_PAGE)
                target = entries + (block.to(tl.int64) * ENTRY_PAGE + entry % ENTRY_PAGE) * SIZE
                cos, sin = load_angles(table, end - RATIO, ROPE // 2)
                store_key(target, key, last, weight, eps, cos, sin, SIZE)


def pool(
    positions: Tensor,
    cos_sin_cache: Tensor,
    layout: Layout,
    bias: Tensor,
    weight: Tensor,
    eps: float,
    states: Paged,
    entries: Paged,
) -> None:
    """`bias` has a row for each token of a group. A token's state is its values, then its gates."""
    ratio, width = bias.shape
    pool_kernel[token_grid(len(positions))](
        positions,
        cos_sin_cache,
        layout.requests,
        bias,
        weight,
        eps,
        states.cache,
        states.slots,
        states.block_table,
        states.block_table.stride(0),
        entries.cache,
        entries.block_table,
        entries.block_table.stride(0),
        len(positions),
        RATIO=ratio,
        WIDTH=width,
        SIZE=len(weight),
        STATE_PAGE=states.cache.shape[1],
        ENTRY_PAGE=entries.cache.shape[1],
    )
