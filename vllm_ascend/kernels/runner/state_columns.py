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
    for req_idx in range(first, tl.minimum(first + BLOCK_SIZE, num_reqs)):
        slot = tl.load(idx_mapping_ptr + req_idx)
        if slot >= 0:
            starts = query_start_loc_ptr + req_idx
            length = tl.load(num_computed_tokens_ptr + slot) + tl.load(starts + 1) - tl.load(starts)
            old_column, new_column = (
                tl.load(state_idx_ptr + slot),
                tl.cdiv(length, MAMBA_BLOCK_SIZE) - 1,
            )
            tl.store(src_col_ptr + slot, old_column)
            tl.store(src_off_ptr + slot, tl.maximum(tl.load(num_accepted_tokens_ptr + slot), 1) - 1)
            tl.store(state_idx_ptr + slot, new_column)
            # The accepted state is copied to the first slot.
            if (old_column >= 0) & (old_column != new_column):
                tl.store(num_accepted_tokens_ptr + slot, 1)
