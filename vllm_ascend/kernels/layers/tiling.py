"""Launch geometry that the rotary kernels share."""

import functools

import torch
import triton

from vllm_ascend.device.runtime import vector_cores

# Elements in a tile of half-heads. A query tile and a key tile together, double-buffered, leave
# headroom in the Unified Buffer. Interleaved pairs need twice the room.
QUERY_TILE = 2048
KEY_TILE = 512


@functools.cache
def heads_per_tile(num_heads: int, half_width: int, elements: int) -> int:
    """The smallest power of two that covers the heads, up to `elements`."""
    fitting = elements // triton.next_power_of_2(half_width)
    return min(triton.next_power_of_2(max(num_heads, 1)), fitting)


def token_grid(num_tokens: int) -> tuple[int]:
    """One program per vector core, but none without a token to work on."""
    return (min(num_tokens, vector_cores()),)


def check_positions(positions: torch.Tensor, rows: torch.Tensor, name: str) -> None:
    """A card checks no bounds, so a mismatch would read or write foreign memory."""
    if positions.dim() != 1:
        raise ValueError(f"positions must be 1-D, not of shape {tuple(positions.shape)}")
    if positions.shape[0] != rows.shape[0]:
        raise ValueError(f"got {positions.shape[0]} positions for {rows.shape[0]} rows of {name}")


def dense_rows(rows: torch.Tensor) -> torch.Tensor:
    """The kernels take any stride between rows, but none within one."""
    return rows if rows.stride(-1) == 1 else rows.contiguous()
