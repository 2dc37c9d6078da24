"""Launch geometry that our layers' kernels share."""

import functools

import triton
import triton.language as tl
from torch import Tensor

from vllm_ascend.device.runtime import vector_cores

# Elements in a tile of half-heads. A query tile and a key tile together, double-buffered, leave
# headroom in the Unified Buffer. Interleaved pairs need twice the room.
QUERY_TILE = 2048
KEY_TILE = 512


@functools.cache
def heads_per_tile(num_heads: int, width: int, elements: int = QUERY_TILE) -> int:
    """The smallest power of two that covers the heads, up to `elements`."""
    fitting = elements // triton.next_power_of_2(width)
    return min(triton.next_power_of_2(max(num_heads, 1)), fitting)


def token_grid(num_tokens: int) -> tuple[int]:
    """One program per vector core, but none without a token to work on."""
    return (min(num_tokens, vector_cores()),)


def cube_grid(num_items: int) -> tuple[int]:
    """For a kernel with `tl.dot`, whose program takes a matrix unit and its two vector cores."""
    return (min(num_items, vector_cores() // 2),)


def token_and_head_grid(num_tokens: int, head_tiles: int) -> tuple[int, int]:
    """As `token_grid`, but cores that would be left without a token share the tokens' heads."""
    (token_programs,) = token_grid(num_tokens)
    return token_programs, min(head_tiles, vector_cores() // max(token_programs, 1))


@triton.jit
def first_item(dealt: int) -> int:
    """This program's first item, where items go round and `dealt` earlier ones already have."""
    num_programs = tl.num_programs(0)
    return (tl.program_id(0) + num_programs - dealt % num_programs) % num_programs


def check_positions(positions: Tensor, rows: Tensor, axes: Tensor | None = None) -> None:
    """A card checks no bounds, so a mismatch would read or write foreign memory."""
    if positions.dim() != 1 and (positions.dim() != 2 or axes is None):
        raise ValueError(f"positions must be 1-D, or 2-D under M-RoPE, not {positions.dim()}-D")
    if positions.shape[-1] != rows.shape[0]:
        raise ValueError(f"got {positions.shape[-1]} positions for {rows.shape[0]} rows")


def position_arguments(
    positions: Tensor, axes: Tensor | None
) -> tuple[Tensor, Tensor | None, int, int]:
    """A kernel's `positions_ptr`, `axes_ptr`, `axis_stride` and `NUM_AXES`."""
    positions = dense_rows(positions)
    if positions.dim() == 1:
        return positions, None, 0, 1
    return positions, axes, positions.stride(0), positions.shape[0]


def dense_rows(rows: Tensor) -> Tensor:
    """The kernels take any stride between rows, but none within one."""
    return rows if rows.stride(-1) == 1 else rows.contiguous()
