"""The norm and gate after the delta rule. It also clears padding rows, which nothing wrote."""

import triton
import triton.language as tl
from torch import Tensor

from vllm_ascend.attention.recurrent.kernels.steps import FIELDS
from vllm_ascend.kernels.layers.tiling import token_grid

HEADS_IN_A_TILE = 16


@triton.jit(do_not_specialize=["num_requests", "num_rows"])
def gated_norm_kernel(
    states,
    gate,
    weight,
    steps,
    eps,
    num_requests,
    num_rows,
    ROW_STRIDE: tl.constexpr,
    GROUP_STRIDE: tl.constexpr,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
    SILU: tl.constexpr,
):
    TILES: tl.constexpr = (GROUPS + TILE - 1) // TILE
    last = steps + (num_requests - 1) * FIELDS
    real_rows = tl.load(last) + tl.load(last + 1)
    lanes = tl.arange(0, SIZE)[None, :]
    scale = tl.load(weight + lanes).to(tl.float32)
    for item in range(tl.program_id(0), num_rows * WIDTH * TILES, tl.num_programs(0)):
        row = (item // (TILES * WIDTH)).to(tl.int64)
        head = item // TILES % WIDTH
        groups = item % TILES * TILE + tl.arange(0, TILE)[:, None]
        mask = groups < GROUPS
        heads = states + (row * GROUPS * WIDTH + head) * SIZE + groups * (WIDTH * SIZE) + lanes
        if row < real_rows:
            x = tl.load(heads, mask=mask, other=0.0).to(tl.float32)
            source = gate + row * ROW_STRIDE + head * SIZE + groups * GROUP_STRIDE + lanes
            z = tl.load(source, mask=mask, other=0.0).to(tl.float32)
            x *= tl.rsqrt(tl.sum(x * x, axis=1) * (1.0 / SIZE) + eps)[:, None] * scale
            if SILU:
                x *= z
            tl.store(heads, x / (1.0 + tl.exp(-z)), mask=mask)
        else:
            tl.store(heads, tl.zeros((TILE, SIZE), states.dtype.element_ty), mask=mask)


def norm_and_gate(
    states: Tensor,
    gate: Tensor,
    weight: Tensor,
    eps: float,
    silu: bool,
    steps: Tensor,
) -> None:
    """In place. `gate` is (rows, groups, the heads of a group), with any stride between groups."""
    rows, groups, width = gate.shape
    size = len(weight)
    tile = min(triton.next_power_of_2(groups), HEADS_IN_A_TILE)
    gated_norm_kernel[token_grid(rows * width // size * triton.cdiv(groups, tile))](
        states,
        gate,
        weight,
        steps,
        eps,
        len(steps),
        rows,
        ROW_STRIDE=gate.stride(0),
        GROUP_STRIDE=gate.stride(1),
        GROUPS=groups,
        WIDTH=width // size,
        SIZE=size,
        TILE=tile,
        SILU=silu,
    )
