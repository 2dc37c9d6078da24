"""M-RoPE's positions of text: on every axis, the token's index plus its request's offset.

vLLM's kernel gathers and adds in 64 bits, which makes six scalar loops of 1,024 iterations.
"""

import triton
import triton.language as tl
from torch import Tensor

_TILE = tl.constexpr(256)


@triton.jit
def offset_positions_kernel(
    positions, axis_stride, indices, offsets, idx_mapping, query_start_loc, AXES: tl.constexpr
):
    req_idx = tl.program_id(0)
    offset = tl.load(offsets + tl.load(idx_mapping + req_idx))
    end = tl.load(query_start_loc + (req_idx + 1))
    for first in range(tl.load(query_start_loc + req_idx), end, _TILE):
        rows = first + tl.arange(0, _TILE)
        tile = tl.load(indices + rows, mask=rows < end, other=0).to(tl.int32)
        tile = tl.maximum(tile + offset, 0)  # A dummy step's rows follow no prompt.
        for axis in tl.static_range(AXES):
            tl.store(positions + axis * axis_stride + rows, tile, mask=rows < end)


def offset_positions(
    positions: Tensor,
    indices: Tensor,
    offsets: Tensor,
    idx_mapping: Tensor,
    query_start_loc: Tensor,
) -> None:
    """Fills the batch's columns of `positions`. `offsets` has an entry for each request slot."""
    offset_positions_kernel[(len(idx_mapping),)](
        positions=positions,
        axis_stride=positions.stride(0),
        indices=indices,
        offsets=offsets,
        idx_mapping=idx_mapping,
        query_start_loc=query_start_loc,
        AXES=len(positions),
    )
