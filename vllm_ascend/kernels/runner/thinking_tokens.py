"""The token reader that vLLM's thinking budget inlines."""

import triton
import triton.language as tl


@triton.jit
def load_token(
    all_token_ids_ptr,
    all_token_ids_stride,
    input_ids_ptr,
    cur_req_first_pos,
    req_state_idx,
    total_len,
    pos,
):
    """A committed token, or a draft of this step.

    vLLM's version branches between the two pointers, which triton-ascend cannot legalise. Both
    loads are clamped rather than masked, because the compiler drops a scalar load's mask.
    """
    committed = tl.load(
        all_token_ids_ptr + req_state_idx * all_token_ids_stride + tl.minimum(pos, total_len - 1)
    )
    drafted = tl.load(input_ids_ptr + cur_req_first_pos + tl.maximum(pos - total_len + 1, 0))
    return tl.where(pos < total_len, committed, drafted)
