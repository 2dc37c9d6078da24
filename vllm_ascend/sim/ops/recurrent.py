"""The chunked gated delta rule. Limits are from op-plugin's page and its C++ entry."""

import torch
from torch import Tensor

from vllm_ascend.sim.launch import scratch
from vllm_ascend.sim.ops.attention import LIBRARY_WORKSPACE, attention_dtypes, cube_cores
from vllm_ascend.sim.ops.registry import launch, require, vendor_op

CHUNK = 64  # The rows in a chunk.


def _workspace_bytes(initial_state: Tensor) -> int:
    """From chunk_gated_delta_rule_tiling.cpp, which sizes it for two chunks on each cube core."""
    _, heads, value_size, key_size = initial_state.shape
    intermediates = 2 * CHUNK * heads * (4 + 2 * (3 * key_size + 2 * value_size + CHUNK))
    masks = 4 * CHUNK * CHUNK * 4
    first_stage = 4 * CHUNK * (2 * CHUNK + 3 * key_size + value_size) * 2
    fp32_states = initial_state.numel() * 4
    return LIBRARY_WORKSPACE + cube_cores() * (intermediates + masks + first_stage) + fp32_states


@vendor_op(
    "npu_chunk_gated_delta_rule(Tensor query, Tensor key, Tensor value, *, Tensor? beta=None,"
    " Tensor? initial_state=None, Tensor? actual_seq_lengths=None, float? scale=None,"
    " Tensor? g=None) -> (Tensor, Tensor)"
)
def chunk_gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    beta: Tensor,
    initial_state: Tensor,
    actual_seq_lengths: Tensor,
    scale: float,
    g: Tensor,
) -> tuple[Tensor, Tensor]:
    tensors = query, key, value, beta, initial_state
    require(len({t.dtype for t in tensors}) == 1, "Q, K, V, beta and the state have one dtype")
    require(value.dtype in set(attention_dtypes()) - {torch.float16}, "that dtype is bf16")
    require(query.dim() == value.dim() == 3 and value.numel(), "Q and V are (T, N, D), not empty")
    num_tokens, num_v_heads, head_v_dim = value.shape
    _, num_k_heads, head_k_dim = key.shape
    require(
        query.shape == key.shape and len(key) == num_tokens, "Q and K have one shape, with T rows"
    )
    require(
        num_v_heads <= 64 and num_v_heads % num_k_heads == 0,
        "up to 64 value heads share the key heads",
    )
    require(max(head_v_dim, head_k_dim) <= 128, "heads are at most 128 wide")
    require(
        g.dtype == torch.float32 and g.shape == beta.shape == (num_tokens, num_v_heads),
        "g is fp32 (T, Nv)",
    )
    require(actual_seq_lengths.dtype == torch.int32, "lengths are int32")
    state_shape = (*actual_seq_lengths.shape, num_v_heads, head_v_dim, head_k_dim)
    require(initial_state.shape == state_shape, "the state is (B, Nv, Dv, Dk)")

    def shapes(
        query: Tensor, key: Tensor, value: Tensor, beta: Tensor, states: Tensor, *_: Tensor
    ) -> tuple[Tensor, Tensor]:
        return value.new_empty(value.shape), value.new_empty(states.shape)

    def compute(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        beta: Tensor,
        states: Tensor,
        g: Tensor,
        lengths: Tensor,
        _workspace: Tensor,
    ) -> tuple[Tensor, Tensor]:
        dtype = query.dtype
        query, key, value, beta = query.float(), key.float(), value.float(), beta.float()
        states = states.to(torch.float32, copy=True)
        require(
            lengths.sum() == num_tokens and lengths.min() > 0,
            "lengths are not cumulative, and not 0",
        )
        # The page also bounds g below by -1. The official plugin passes it unclamped, and we probe.
        out_of_range = torch.cat([query, key]).norm(dim=-1).gt(1.02).any() or g.gt(0).any()
        require(not out_of_range, "Q and K are normalised, and g is at most 0")

        query = query.repeat_interleave(num_v_heads // num_k_heads, 1)[..., None]
        key = key.repeat_interleave(num_v_heads // num_k_heads, 1)[..., None]
        decay = g.exp()[..., None, None]
        output = torch.empty_like(value)
        request_of_token = torch.repeat_interleave(lengths.long()).tolist()
        for token, request in enumerate(request_of_token):
            state = states[request].mul_(decay[token])
            delta = (value[token, ..., None] - state @ key[token]) * beta[token, :, None, None]
            state.baddbmm_(delta, key[token].mT)
            output[token] = (state @ query[token])[..., 0] * scale
        return output.to(dtype), states.to(dtype)

    workspace = scratch(_workspace_bytes(initial_state))
    return launch(
        "chunk_gated_delta_rule",
        compute,
        query,
        key,
        value,
        beta,
        initial_state,
        g,
        actual_seq_lengths,
        workspace,
        shapes=shapes,
    )
