"""Each token's time, row and column, for M-RoPE.

vLLM's kernel gathers and adds in 64 bits, which makes six scalar loops of 1,024 iterations.
"""

# mypy: allow-untyped-defs

import triton
import triton.language as tl

_TILE = tl.constexpr(256)


@triton.jit
def mrope_positions_kernel(
    positions_ptr,
    positions_stride,
    prefill_positions_ptr,
    prefill_positions_stride0,
    prefill_positions_stride1,
    prefill_delta_ptr,
    idx_mapping_ptr,
    query_start_loc_ptr,
    prefill_lens_ptr,
    input_positions_ptr,
    BLOCK_SIZE: tl.constexpr,
    NUM_DIMS: tl.constexpr,
):
    request = tl.program_id(0)
    state = tl.load(idx_mapping_ptr + request).to(tl.int64)
    end = tl.load(query_start_loc_ptr + (request + 1))
    for first in range(tl.load(query_start_loc_ptr + request), end, _TILE):
        lanes = tl.arange(0, _TILE)
        live, target = lanes < end - first, positions_ptr + first + lanes
        # A request's tokens are consecutive, so its prompt's positions need no gather.
        index = tl.load(input_positions_ptr + first).to(tl.int32)
        prompt_left = tl.load(prefill_lens_ptr + state) - index
        if prompt_left > 0:
            source = prefill_positions_ptr + state * prefill_positions_stride0 + index
            in_prompt = lanes < tl.minimum(prompt_left, end - first)  # The rest are placeholders.
            for axis in tl.static_range(NUM_DIMS):
                row = source + axis * prefill_positions_stride1
                known = tl.load(row + lanes, mask=in_prompt, other=0)
                tl.store(target + axis * positions_stride, known, mask=live)
        else:
            indices = tl.load(input_positions_ptr + first + lanes, mask=live, other=0).to(tl.int32)
            # A dummy step's rows follow no prompt, and must still stay inside the table.
            shifted = tl.maximum(indices + tl.load(prefill_delta_ptr + state), 0)
            for axis in tl.static_range(NUM_DIMS):
                tl.store(target + axis * positions_stride, shifted, mask=live)
