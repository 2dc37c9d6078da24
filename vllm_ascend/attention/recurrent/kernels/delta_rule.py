"""The gated delta rule and KDA, token by token. The vendor's operator stops at 8 a request."""

import triton
import triton.language as tl
from torch import Tensor

from vllm_ascend.attention.recurrent.kernels.channel_gates import KdaInputs
from vllm_ascend.attention.recurrent.kernels.convolution import DeltaInputs
from vllm_ascend.attention.recurrent.kernels.steps import FRESH, load_step
from vllm_ascend.kernels.layers.tiling import token_grid

# The rows of a head's state that one core keeps on chip through all of a request's tokens.
STATE_ROWS = 32


@triton.jit(do_not_specialize=["block_table_stride", "page_stride", "num_reqs", "num_tokens"])
def delta_rule_kernel(
    query_ptr,
    key_ptr,
    value_ptr,
    gates_ptr,
    log_decay_ptr,
    ssm_state_ptr,
    steps_ptr,
    block_table_ptr,
    output_ptr,
    block_table_stride,
    page_stride,
    num_reqs,
    num_tokens,
    V_HEADS: tl.constexpr,
    V_PER_K: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    TILE: tl.constexpr,
):
    TILES: tl.constexpr = HEAD_DIM // TILE
    lanes = tl.arange(0, HEAD_DIM)
    for item in range(tl.program_id(0), num_reqs * V_HEADS * TILES, tl.num_programs(0)):
        head = item // TILES % V_HEADS
        request = item // (TILES * V_HEADS)
        query_start, query_len, first_scored, resume_slot, pages_ptr = load_step(
            steps_ptr, request, block_table_ptr, block_table_stride
        )
        v_offsets = item % (TILES * V_HEADS) * TILE + tl.arange(0, TILE)
        state_ptrs = ssm_state_ptr + v_offsets[:, None] * HEAD_DIM + lanes[None, :]
        resume_page = tl.load(pages_ptr + tl.maximum(resume_slot, 0)).to(tl.int64)
        initial_ptrs = state_ptrs + resume_page * page_stride
        has_state = tl.arange(0, TILE)[:, None] < tl.where(resume_slot == FRESH, 0, TILE)
        state = tl.load(initial_ptrs, mask=has_state, other=0.0).to(tl.float32)
        for index in range(query_len):
            token = query_start + index
            k_offsets = (token * (V_HEADS // V_PER_K) + head // V_PER_K) * HEAD_DIM + lanes
            k = tl.load(key_ptr + k_offsets).to(tl.float32)[None, :]
            q = tl.load(query_ptr + k_offsets).to(tl.float32)[None, :]
            v = tl.load(value_ptr + token * V_HEADS * HEAD_DIM + v_offsets).to(tl.float32)
            if log_decay_ptr is None:
                state *= tl.load(gates_ptr + (num_tokens + token) * V_HEADS + head)
                beta = tl.load(gates_ptr + (2 * num_tokens + token) * V_HEADS + head)
            else:  # KDA decays by channel, and its only gate for a whole head is beta.
                state *= tl.exp(tl.load(log_decay_ptr + k_offsets))[None, :]
                beta = tl.load(gates_ptr + token * V_HEADS + head)
            state += ((v - tl.sum(state * k, axis=1)) * beta)[:, None] * k
            output_ptrs = output_ptr + token * V_HEADS * HEAD_DIM + v_offsets
            tl.store(output_ptrs, tl.sum(state * q, axis=1) * HEAD_DIM**-0.5)
            if index >= first_scored:
                page = tl.load(pages_ptr + index - first_scored).to(tl.int64)
                if page > 0:  # Block 0 is the null block, which attention reads too.
                    tl.store(state_ptrs + page * page_stride, state)


def recurrent_delta_rule(
    inputs: DeltaInputs | KdaInputs,
    ssm_state: Tensor,
    steps: Tensor,
    block_table: Tensor,
    output: Tensor,
) -> None:
    """Fills the rows of `output` that belong to the requests in `steps`."""
    num_tokens, num_v_heads, head_dim = inputs.value.shape
    tile = min(head_dim, STATE_ROWS)
    delta_rule_kernel[token_grid(len(steps) * num_v_heads * head_dim // tile)](
        query_ptr=inputs.query,
        key_ptr=inputs.key,
        value_ptr=inputs.value,
        gates_ptr=inputs.beta if isinstance(inputs, KdaInputs) else inputs.gates,
        log_decay_ptr=inputs.log_decay if isinstance(inputs, KdaInputs) else None,
        ssm_state_ptr=ssm_state,
        steps_ptr=steps,
        block_table_ptr=block_table,
        output_ptr=output,
        block_table_stride=block_table.stride(0),
        page_stride=ssm_state.stride(0),
        num_reqs=len(steps),
        num_tokens=num_tokens,
        V_HEADS=num_v_heads,
        V_PER_K=num_v_heads // inputs.key.shape[1],
        HEAD_DIM=head_dim,
        TILE=tile,
    )
