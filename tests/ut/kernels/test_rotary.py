"""The rotary kernels against vLLM's native rotary embedding, computed in fp32 on the CPU."""

from functools import cache

import pytest
import torch
import triton
from hypothesis import given, settings
from hypothesis import strategies as st
from vllm.config import DeviceConfig, VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding, get_rope

from vllm_ascend.kernels.layers.norm_rotary import norm_rotate_context, split_norm_rotate
from vllm_ascend.kernels.layers.rotary import can_rotate, rotate

BF16 = torch.bfloat16
FP16 = torch.float16
FP32 = torch.float32
EPS = 1e-6
LIMIT = 131_072
SCALINGS = {
    "plain": {"rope_type": "default", "rope_theta": 1e6},
    "yarn": {
        "rope_type": "yarn",
        "rope_theta": 1e6,
        "factor": 4.0,
        "original_max_position_embeddings": LIMIT // 4,
    },
    "llama3": {
        "rope_type": "llama3",
        "rope_theta": 5e5,
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}
examples = settings(max_examples=6, deadline=None, derandomize=True, database=None)
# Past 48 tokens a program loops, on any chip.
positions_lists = st.lists(st.integers(0, LIMIT - 1), max_size=60).map(lambda p: [LIMIT - 1, *p])


@cache
def cos_sin_cache_of(rotary_dim: int, scaling: str) -> torch.Tensor:
    with set_current_vllm_config(VllmConfig(device_config=DeviceConfig("cpu"))):
        cos_sin_cache = get_rope(
            rotary_dim, LIMIT, True, dict(SCALINGS[scaling]), FP32
        ).cos_sin_cache
    assert len(cos_sin_cache) == LIMIT
    return cos_sin_cache


def native(positions, rows, cos_sin_cache, head_size, is_neox=True) -> torch.Tensor:
    angles = cos_sin_cache[positions].float()
    indices = torch.arange(len(positions))
    rows = rows.float().contiguous()
    return RotaryEmbedding.forward_static(
        indices, rows, None, head_size, cos_sin_cache.shape[1], angles, is_neox
    )[0]


def normed(rows: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    heads = rows.float().reshape(len(rows), -1, len(weight))
    return torch.nn.functional.rms_norm(heads, weight.shape, weight.float(), EPS).flatten(1)


def assert_rounded_once(actual: torch.Tensor, exact: torch.Tensor, dtype: torch.dtype) -> None:
    assert actual.dtype == dtype and actual.is_contiguous()
    half_ulp = torch.finfo(dtype).eps / 2
    torch.testing.assert_close(actual.cpu().float(), exact, rtol=half_ulp + 1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_size", "rotary_dim", "is_neox", "scaling", "dtype"),
    [
        (32, 4, 128, 128, True, "plain", BF16),
        (40, 8, 128, 128, True, "yarn", FP16),
        (9, 3, 64, 64, True, "llama3", BF16),
        (9, 3, 64, 64, False, "yarn", FP32),
        (20, 5, 192, 192, True, "plain", BF16),
        (8, 8, 80, 80, True, "plain", BF16),
        (6, 2, 96, 96, False, "plain", BF16),
        (4, 2, 256, 256, True, "plain", BF16),
        (3, 1, 128, 48, True, "plain", BF16),
        (19, 2, 192, 48, False, "plain", FP16),
        (4, 0, 64, 64, True, "llama3", FP32),
    ],
)
def test_rotate_equals_native(
    device, heads, kv_heads, head_size, rotary_dim, is_neox, scaling, dtype
):
    cos_sin_cache = cos_sin_cache_of(rotary_dim, scaling).to(dtype)
    device_cache = cos_sin_cache.to(device)
    widths = [heads * head_size, kv_heads * head_size, kv_heads * head_size]

    @examples
    @given(positions_lists.map(torch.tensor))
    def check(positions):
        qkv = torch.randn(len(positions), sum(widths)).to(dtype)
        on_device = qkv.to(device)
        query, key, _ = on_device.split(widths, dim=1)
        key = key if kv_heads else None
        outputs = rotate(positions.to(device), query, key, device_cache, head_size, is_neox)
        assert (outputs[1] is None) == (key is None)
        for output, rows in zip(outputs, qkv.split(widths, dim=1), strict=False):
            if output is not None:
                expected = native(positions, rows, cos_sin_cache, head_size, is_neox)
                assert_rounded_once(output, expected, dtype)
        assert torch.equal(on_device.cpu(), qkv)

    check()


FUSED_SHAPES = pytest.mark.parametrize(
    ("heads", "kv_heads", "head_size", "rotary_dim", "dtype"),
    [
        (64, 8, 128, 128, BF16),
        (32, 4, 128, 128, BF16),
        (7, 1, 128, 64, BF16),
        (9, 3, 64, 64, FP32),
        (20, 1, 192, 192, FP16),
        (5, 5, 80, 80, BF16),
        (6, 2, 96, 48, BF16),
        (4, 2, 256, 256, BF16),
    ],
)


@FUSED_SHAPES
def test_fused_qkv_equals_split_then_norm_then_rotation(
    device, heads, kv_heads, head_size, rotary_dim, dtype
):
    cos_sin_cache = cos_sin_cache_of(rotary_dim, "plain").to(dtype)
    device_cache = cos_sin_cache.to(device)
    widths = [heads * head_size, kv_heads * head_size, kv_heads * head_size]

    @examples
    @given(positions_lists.map(torch.tensor), st.sampled_from([1e-3, 1.0, 300.0]))
    def check(positions, magnitude):
        padded = (magnitude * torch.randn(len(positions), sum(widths) + 16)).to(dtype)
        weights = torch.randn(2, head_size).to(dtype)
        qkv = padded.to(device)[:, :-16]
        q, k, v = split_norm_rotate(
            positions.to(device), qkv, *weights.to(device), EPS, device_cache, heads, kv_heads
        )
        *rotated, values = padded[:, :-16].split(widths, dim=1)
        for output, rows, weight in zip((q, k), rotated, weights, strict=True):
            expected = native(positions, normed(rows, weight), cos_sin_cache, head_size)
            assert_rounded_once(output, expected, dtype)
        assert torch.equal(v.cpu(), values)

    check()


@FUSED_SHAPES
def test_context_uses_each_layers_own_weight(device, heads, kv_heads, head_size, rotary_dim, dtype):
    cos_sin_cache = cos_sin_cache_of(rotary_dim, "plain").to(dtype)
    device_cache = cos_sin_cache.to(device)

    @examples
    @given(positions_lists.map(torch.tensor))
    def check(positions):
        kv = torch.randn(len(positions), 3, 2, kv_heads, head_size).to(dtype)
        weights = torch.randn(3, head_size).to(dtype)
        k, v = norm_rotate_context(
            positions.to(device), kv.to(device), weights.to(device), EPS, device_cache
        )
        for layer, weight in enumerate(weights):
            expected = native(positions, normed(kv[:, layer, 0], weight), cos_sin_cache, head_size)
            assert_rounded_once(k[layer].flatten(1), expected, dtype)
        assert torch.equal(v.cpu(), kv[:, :, 1].transpose(0, 1))

    check()


@pytest.fixture(params=["rotate", "qkv", "context"])
def launch(request, device):
    """One of the three kernels, given its positions and a row count."""
    cos_sin_cache = torch.ones(64, 64, device=device)
    weight = torch.ones(64, device=device)

    def run(positions, rows):
        data = torch.ones(rows, 4 * 64, device=device)
        if request.param == "rotate":
            return rotate(positions, data, data, cos_sin_cache, 64, True)
        if request.param == "qkv":
            return split_norm_rotate(positions, data, weight, weight, EPS, cos_sin_cache, 2, 1)
        outputs = norm_rotate_context(
            positions, data.view(rows, 1, 2, 2, 64), weight[None], EPS, cos_sin_cache
        )
        return [output[0] for output in outputs]

    return run


def test_no_tokens_give_empty_outputs(launch, device):
    outputs = launch(torch.arange(0, device=device), 0)
    assert [len(output) for output in outputs] in ([0, 0], [0, 0, 0])


def test_mismatched_positions_give_both_counts(launch, device):
    with pytest.raises(ValueError, match="5 positions for 7 rows"):
        launch(torch.arange(5, device=device), 7)


def test_token_count_and_alignment_compile_nothing_new(launch, device, monkeypatch):
    positions = torch.arange(64, device=device)
    launch(positions[:3], 3)
    compiled = []
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_post_compile_hook", lambda **info: compiled.append(info["repr"])
    )
    for rows in (1, 16, 17):
        launch(positions[1 : 1 + rows], rows)
    assert compiled == []


def test_shapes_that_do_not_fit_are_refused(device):
    positions = torch.arange(2, device=device)
    cos_sin_cache = torch.ones(8, 64, device=device)
    rows = torch.ones(2, 200, device=device)
    weight = torch.ones(64, device=device)
    with pytest.raises(ValueError, match=r"\(2, 200\) is not"):
        rotate(positions, rows, None, cos_sin_cache, 64, True)
    with pytest.raises(ValueError, match="cannot rotate 64 dimensions"):
        rotate(positions, rows, None, cos_sin_cache, 50, True)
    with pytest.raises(ValueError, match="do not hold"):
        split_norm_rotate(positions, rows, weight, weight, EPS, cos_sin_cache, 2, 1)
    with pytest.raises(ValueError, match="does not match"):
        norm_rotate_context(positions, rows.view(2, 1, 2, 1, 100), weight[None], EPS, cos_sin_cache)


def test_what_the_kernels_offer_to_serve():
    assert can_rotate(192, 48) and not can_rotate(512, 512) and not can_rotate(64, 33)
