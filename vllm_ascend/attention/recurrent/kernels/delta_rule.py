"""The gated delta rule, row by row. The vendor's recurrent operator stops at 8 rows a request."""

import triton
import triton.language as tl
from torch import Tensor

from vllm_ascend.attention.recurrent.kernels.convolution import DeltaInputs
from vllm_ascend.attention.recurrent.kernels.steps import FRESH, load_step
from vllm_ascend.kernels.layers.tiling import token_grid

STATE_ROWS = 32  # Of a head's state, which one core keeps on chip through all of a request's rows.


@triton.jit(do_not_specialize=["table_stride", "page_stride", "num_requests", "num_rows"])
def delta_rule_kernel(
    query,
    key,
    value,
    gates,
    pages,
    steps,
    table,
    output,
    table_stride,
    page_stride,
    num_requests,
    num_rows,
    HEADS: tl.constexpr,
    RATIO: tl.constexpr,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
):
    TILES: tl.constexpr = SIZE // TILE
    lanes = tl.arange(0, SIZE)
    for item in range(tl.program_id(0), num_requests * HEADS * TILES, tl.num_programs(0)):
        head = item // TILES % HEADS
        request = item // (TILES * HEADS)
        start, rows, scored, resume, slots = load_step(steps, request, table, table_stride)
        values = item % (TILES * HEADS) * TILE + tl.arange(0, TILE)
        tile = pages + values[:, None] * SIZE + lanes[None, :]
        source = tile + tl.load(slots + tl.maximum(resume, 0)).to(tl.int64) * page_stride
        saved = tl.arange(0, TILE)[:, None] < tl.where(resume == FRESH, 0, TILE)
        state = tl.load(source, mask=saved, other=0.0).to(tl.float32)
        for step in range(rows):
            row = start + step
            keys = (row * (HEADS // RATIO) + head // RATIO) * SIZE + lanes
            k = tl.load(key + keys).to(tl.float32)[None, :]
            q = tl.load(query + keys).to(tl.float32)[None, :]
            v = tl.load(value + row * HEADS * SIZE + values).to(tl.float32)
            decay = tl.load(gates + (num_rows + row) * HEADS + head)
            beta = tl.load(gates + (2 * num_rows + row) * HEADS + head)
            state *= decay
            state += ((v - tl.sum(state * k, axis=1)) * beta)[:, None] * k
            tl.store(output + row * HEADS * SIZE + values, tl.sum(state * q, axis=1) * SIZE**-0.5)
            if step >= scored:
                page = tl.load(slots + step - scored).to(tl.int64)
                if page > 0:  # Block 0 is the null block, which attention reads too.
                    tl.store(tile + page * page_stride, state)


def recur(
    inputs: DeltaInputs,
    states: Tensor,
    steps: Tensor,
    block_table: Tensor,
    output: Tensor,
) -> None:
    """Fills the rows of `output` that belong to the requests in `steps`."""
    rows, heads, size = inputs.value.shape
    tile = min(size, STATE_ROWS)
    delta_rule_kernel[token_grid(len(steps) * heads * size // tile)](
        inputs.query,
        inputs.key,
        inputs.value,
        inputs.gates,
        states,
        steps,
        block_table,
        output,
        block_table.stride(0),
        states.stride(0),
        len(steps),
        rows,
        HEADS=heads,
        RATIO=heads // inputs.key.shape[1],
        SIZE=size,
        TILE=tile,
    )
