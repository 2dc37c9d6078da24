"""The chunked gated delta rule. Limits are from op-plugin's page and its C++ entry."""

import torch
from torch import Tensor

from vllm_ascend.sim.launch import scratch
from vllm_ascend.sim.ops.attention import LIBRARY_WORKSPACE, attention_dtypes, cube_cores
from vllm_ascend.sim.ops.registry import launch, require, vendor_op

CHUNK = 64  # Rows.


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
    (rows, heads, size), (_, key_heads, key_size) = value.shape, key.shape
    require(query.shape == key.shape and len(key) == rows, "Q and K have one shape, with T rows")
    require(heads <= 64 and heads % key_heads == 0, "up to 64 value heads share the key heads")
    require(max(size, key_size) <= 128, "heads are at most 128 wide")
    require(
        g.dtype == torch.float32 and g.shape == beta.shape == (rows, heads), "g is fp32 (T, Nv)"
    )
    require(actual_seq_lengths.dtype == torch.int32, "lengths are int32")
    states = (*actual_seq_lengths.shape, heads, size, key_size)
    require(initial_state.shape == states, "the state is (B, Nv, Dv, Dk)")

    def compute(*tensors: Tensor) -> tuple[Tensor, Tensor]:
        query, key, value, beta, states, g, lengths = (
            t.to(torch.float32, copy=True) for t in tensors[:-1]
        )
        require(
            lengths.sum() == rows and lengths.min() > 0, "lengths are not cumulative, and not 0"
        )
        # The page also bounds g below by -1. The official plugin passes it unclamped, and we probe.
        bounded = torch.cat([query, key]).norm(dim=-1).gt(1.02).any() or g.gt(0).any()
        require(not bounded, "Q and K are normalised, and g is at most 0")
        query, key = (t.repeat_interleave(heads // key_heads, 1)[..., None] for t in (query, key))
        owners, decay = torch.repeat_interleave(lengths.long()).tolist(), g.exp()[..., None, None]
        for row, request in enumerate(owners):
            state = states[request].mul_(decay[row])
            change = (value[row, ..., None] - state @ key[row]) * beta[row, :, None, None]
            value[row] = (state.baddbmm_(change, key[row].mT) @ query[row])[..., 0] * scale
        return value.to(tensors[0].dtype), states.to(tensors[0].dtype)

    return launch(
        "chunk_gated_delta_rule",
        compute,
        *tensors,
        g,
        actual_seq_lengths,
        scratch(_workspace_bytes(initial_state)),
        shapes=lambda q, k, v, beta, state, *_: (v.new_empty(v.shape), v.new_empty(state.shape)),
    )
