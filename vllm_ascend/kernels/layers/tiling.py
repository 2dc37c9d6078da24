"""Launch geometry that the rotary kernels share."""

import functools
from typing import Any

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


@functools.cache
def head_layout(head_size: int, rotary_dim: int) -> dict[str, int]:
    """The constants that describe a head: two halves that rotate, and a rest that passes."""
    return dict(
        HEAD_SIZE=head_size,
        HALF=rotary_dim // 2,
        BLOCK=triton.next_power_of_2(rotary_dim // 2),
        PASS_BLOCK=triton.next_power_of_2(head_size - rotary_dim),
    )


def normed_width(head_size: int, rotary_dim: int) -> int:
    """The widest piece of a head that a norm holds."""
    return max(rotary_dim // 2, head_size - rotary_dim)


def token_grid(num_tokens: int) -> tuple[int]:
    """One program per vector core, but none without a token to work on."""
    return (min(num_tokens, vector_cores()),)


def check_positions(
    positions: torch.Tensor, rows: torch.Tensor, name: str, axes: torch.Tensor | None = None
) -> None:
    """A card checks no bounds, so a mismatch would read or write foreign memory."""
    if positions.dim() != 1 and (positions.dim() != 2 or axes is None):
        raise ValueError(
            f"positions must be 1-D, or 2-D under M-RoPE, not of shape {tuple(positions.shape)}"
        )
    if positions.shape[-1] != rows.shape[0]:
        raise ValueError(f"got {positions.shape[-1]} positions for {rows.shape[0]} rows of {name}")


def position_arguments(positions: torch.Tensor, axes: torch.Tensor | None) -> tuple[Any, ...]:
    """A kernel's `positions`, `axes`, `axis_stride` and `AXES`."""
    positions = dense_rows(positions)
    if positions.dim() == 1:
        return positions, None, 0, 1
    return positions, axes, positions.stride(0), positions.shape[0]


def dense_rows(rows: torch.Tensor) -> torch.Tensor:
    """The kernels take any stride between rows, but none within one."""
    return rows if rows.stride(-1) == 1 else rows.contiguous()
