"""SiTU, a gated activation whose two halves are both bounded by a tanh. CANN has no operator."""

import triton
import triton.language as tl
from torch import Tensor

from vllm_ascend.kernels.layers.tiling import token_grid

TILE_ELEMENTS = 4096
MAX_TILE_COLUMNS = 1024


@triton.jit
def _soft_clip(x, BOUND: tl.constexpr):
    """BOUND * tanh(x / BOUND). Where the exponential overflows, the quotient is zero."""
    return BOUND - (2.0 * BOUND) / (1.0 + tl.exp(x * (2.0 / BOUND)))


@triton.jit(do_not_specialize=["num_rows"])
def situ_kernel(
    gate_up_ptr,
    output_ptr,
    num_used_rows_ptr,
    num_rows,
    WIDTH: tl.constexpr,
    BETA: tl.constexpr,
    LINEAR_BETA: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
):
    TILES: tl.constexpr = (WIDTH + TILE_COLUMNS - 1) // TILE_COLUMNS
    if num_used_rows_ptr is not None:
        num_rows = tl.minimum(tl.load(num_used_rows_ptr).to(tl.int32), num_rows)
    rows = tl.arange(0, TILE_ROWS)[:, None]
    for item in range(tl.program_id(0), tl.cdiv(num_rows, TILE_ROWS) * TILES, tl.num_programs(0)):
        first_row = item // TILES * TILE_ROWS
        columns = item % TILES * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)[None, :]
        mask = (rows < num_rows - first_row) & (columns < WIDTH)
        start = first_row.to(tl.int64) * WIDTH
        gate_ptrs = gate_up_ptr + 2 * start + rows * (2 * WIDTH) + columns
        gate = tl.load(gate_ptrs, mask=mask, other=0.0).to(tl.float32)
        up = tl.load(gate_ptrs + WIDTH, mask=mask, other=0.0).to(tl.float32)
        if LINEAR_BETA is not None:
            up = _soft_clip(up, LINEAR_BETA)
        output = _soft_clip(gate, BETA) * up / (1.0 + tl.exp(-gate))
        tl.store(output_ptr + start + rows * WIDTH + columns, output, mask=mask)


def situ(
    gate_up: Tensor, beta: float, linear_beta: float | None, num_used_rows: Tensor | None = None
) -> Tensor:
    """A row holds the gates, and then the values that they scale.

    Any rows after the first `num_used_rows` are neither read nor written.
    """
    width = gate_up.shape[-1] // 2
    output = gate_up.new_empty(*gate_up.shape[:-1], width)
    num_rows = output.numel() // width
    tile_columns = min(triton.next_power_of_2(width), MAX_TILE_COLUMNS)
    tile_rows = TILE_ELEMENTS // tile_columns
    num_tiles = triton.cdiv(num_rows, tile_rows) * triton.cdiv(width, tile_columns)
    situ_kernel[token_grid(num_tiles)](
        gate_up_ptr=gate_up.contiguous(),
        output_ptr=output,
        num_used_rows_ptr=num_used_rows,
        num_rows=num_rows,
        WIDTH=width,
        BETA=beta,
        LINEAR_BETA=linear_beta,
        TILE_ROWS=tile_rows,
        TILE_COLUMNS=tile_columns,
    )
    return output
