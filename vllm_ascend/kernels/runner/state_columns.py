"""Where each request's states move under prefix caching. vLLM's kernel loses a load's mask."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["num_reqs"])
def state_columns_kernel(
    idx_mapping_ptr,
    state_idx_ptr,
    num_computed_tokens_ptr,
    query_start_loc_ptr,
    num_accepted_tokens_ptr,
    src_col_ptr,
    src_off_ptr,
    num_reqs,
    BLOCK_SIZE: tl.constexpr,
    MAMBA_BLOCK_SIZE: tl.constexpr,
    HAS_IDX_MAPPING: tl.constexpr = True,
):
    tl.static_assert(HAS_IDX_MAPPING)
    first = tl.program_id(0) * BLOCK_SIZE
    for request in range(first, tl.minimum(first + BLOCK_SIZE, num_reqs)):
        slot = tl.load(idx_mapping_ptr + request)
        if slot >= 0:
            starts = query_start_loc_ptr + request
            length = tl.load(num_computed_tokens_ptr + slot) + tl.load(starts + 1) - tl.load(starts)
            before, after = tl.load(state_idx_ptr + slot), tl.cdiv(length, MAMBA_BLOCK_SIZE) - 1
            tl.store(src_col_ptr + slot, before)
            tl.store(src_off_ptr + slot, tl.maximum(tl.load(num_accepted_tokens_ptr + slot), 1) - 1)
            tl.store(state_idx_ptr + slot, after)
            if (before >= 0) & (before != after):  # The accepted state is copied to the first slot.
                tl.store(num_accepted_tokens_ptr + slot, 1)
