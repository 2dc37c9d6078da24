"""M-RoPE and gated attention against vLLM's native arithmetic and transformers'."""

import copy

import pytest
import torch
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen3_5
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.rotary_embedding import get_rope

from vllm_ascend.kernels.layers.norm_rotary import split_norm_rotate

LIMIT, ROWS = 512, 53
QWEN3_5 = dict(mrope_section=[11, 11, 10], mrope_interleaved=True, partial_rotary_factor=0.25)


@pytest.fixture(scope="module", autouse=True)
def as_in_a_worker(configure, target):
    with set_current_vllm_config(configure(target)):
        yield


def rope_for(head_size, neox=True, **parameters):
    parameters = dict(rope_type="default", rope_theta=1e3) | parameters
    return get_rope(head_size, LIMIT, neox, parameters, torch.float32, 1).to("npu")


def spread_positions():
    """Rows of a wider buffer, as the runner's are."""
    return torch.randint(LIMIT, (3, ROWS + 4)).to("npu")[:, :ROWS]


@pytest.mark.parametrize(
    ("head_size", "parameters"),
    [
        (128, dict(mrope_section=[16, 24, 24])),
        (128, dict(mrope_section=[24, 20, 20], mrope_interleaved=True)),
        (128, dict(mrope_section=[8, 12, 12], partial_rotary_factor=0.5, neox=False)),
        (256, QWEN3_5),
    ],
    ids=["sectioned", "interleaved", "adjacent pairs", "partial"],
)
def test_mrope_equals_native(head_size, parameters):
    rope, positions = rope_for(head_size, **parameters), spread_positions()
    query, key = torch.randn(ROWS, 5 * head_size), torch.randn(ROWS, 2 * head_size)
    on_host = copy.deepcopy(rope).cpu()
    for each in (positions, positions[1]):
        results = [rows.cpu() for rows in rope(each, query.to("npu"), key.to("npu"))]
        torch.testing.assert_close(results, list(on_host.forward_native(each.cpu(), query, key)))


@pytest.mark.parametrize("has_axes", [True, False], ids=["Qwen3.5", "Qwen3-Next"])
def test_gated_inputs_equal_transformers(has_axes):
    heads, kv_heads, size = 11, 3, 256
    parameters = dict(rope_type="default", rope_theta=1e3, **QWEN3_5)
    config = qwen3_5.Qwen3_5TextConfig(head_dim=size, rope_parameters=parameters)
    norms = [qwen3_5.Qwen3_5RMSNorm(size).requires_grad_(False) for _ in range(2)]
    weights = [norm.weight.normal_().to("npu") for norm in norms]
    qkv = torch.randn(ROWS, 2 * (heads + kv_heads) * size)
    rope, positions = rope_for(size, **QWEN3_5), spread_positions()
    positions = positions if has_axes else positions[0]

    results = split_norm_rotate(
        positions, qkv.to("npu"), *weights, 1e-6, rope.cos_sin_cache, heads, kv_heads, rope.axes,
        zero_centred=True, gated=True,
    )  # fmt: skip

    gated, key, value = qkv.view(1, ROWS, -1, size).split([2 * heads, kv_heads, kv_heads], dim=2)
    query, gate = gated.reshape(1, ROWS, heads, -1).chunk(2, dim=-1)
    angles = qwen3_5.Qwen3_5TextRotaryEmbedding(config)(qkv, positions.cpu().expand(3, -1)[:, None])
    turned = qwen3_5.apply_rotary_pos_emb(norms[0](query), norms[1](key), *angles, unsqueeze_dim=2)
    expected = [each.reshape(ROWS, -1) for each in (*turned, value, gate.sigmoid())]
    torch.testing.assert_close([each.cpu() for each in results], expected, atol=1e-3, rtol=0)


def test_axes_are_needed_for_positions_with_axes():
    rope, rows = rope_for(256, **QWEN3_5), torch.ones(ROWS, 3 * 256, device="npu")
    weight = rows[0, :256]
    with pytest.raises(ValueError, match="2-D under M-RoPE"):
        split_norm_rotate(spread_positions(), rows, weight, weight, 1e-6, rope.cos_sin_cache, 1, 1)
