"""Any view of a deferred weight holds what the same view of the tools' dequantisation does."""

import random

import pytest
import torch

from tests.support import releases
from vllm_ascend.checkpoints import deferred
from vllm_ascend.checkpoints.conversion import Conversion
from vllm_ascend.checkpoints.minifloats import BY_CHANNEL, FP8, ScaledMatrix
from vllm_ascend.checkpoints.releases import Release
from vllm_ascend.quantization.converted import round_to_int8

BLOCKS = Release(("FP8",), ((128, 128), BY_CHANNEL), is_deepseek_v4=True)


def deferred_and_dequantised(format, shape):
    matrix = torch.randn(shape) * torch.rand(shape[-1]) * torch.rand(shape[-2], 1)
    saved, values = format.quantise("m.experts.0.w1.weight", matrix)
    ((_, weight),) = Conversion(BLOCKS).tensors((f"m.{part}", t) for part, t in saved.items())
    return weight, values


def random_view(generator, shape):
    axis = generator.randrange(len(shape))
    start = generator.randrange(shape[axis])
    length = generator.randint(1, shape[axis] - start)
    views = [
        lambda x: x.narrow(axis, start, length),
        lambda x: x.chunk(2, axis)[-1],
        lambda x: x.transpose(0, axis),
        lambda x: x.unsqueeze(axis),
        lambda x: x.data,
    ]
    if len(shape) > 1:
        views += [lambda x: x.select(axis, start), lambda x: x.mT]
    return generator.choice(views)


@pytest.mark.parametrize("inference_mode", [False, True])
@pytest.mark.parametrize(
    ("format", "shape", "tolerance"),
    [
        (releases.FP8, (300, 200), 0),
        (releases.UE8M0, (3, 130, 260), 0),
        (releases.BY_CHANNEL, (70, 90), 0),
        (releases.DEEPSEEK_V4, (40, 160), 0),
        (releases.MXFP4, (40, 160), 0),
        (releases.NVFP4, (40, 160), 2**-7),  # The tool dequantises it in bf16.
    ],
)
def test_views(monkeypatch, format, shape, tolerance, inference_mode):
    monkeypatch.setattr(deferred, "PIECE_SIZE", 2000)
    generator = random.Random(0)
    with torch.inference_mode(inference_mode):
        whole = deferred_and_dequantised(format, shape)
        for _ in range(25):
            weight, expected = whole
            for _ in range(generator.randrange(5)):
                view = random_view(generator, weight.shape)
                weight, expected = view(weight), view(expected)
            assert isinstance(weight, deferred.DeferredWeight)
            copied = torch.empty(weight.shape).copy_(weight)
            for found in (copied, weight.clone(), weight * 1):
                torch.testing.assert_close(found, expected, rtol=tolerance, atol=0)


def test_a_view_that_is_no_box_is_converted_at_once():
    weight, expected = deferred_and_dequantised(releases.FP8, (300, 200))
    for view in (lambda x: x[::2], lambda x: x.view(3, 100, 200)[1], lambda x: x.T.flatten()):
        assert torch.equal(view(weight), view(expected))
    with pytest.raises(RuntimeError, match="yet to be converted"):
        weight[0].mul_(2)


def test_every_finite_fp8_value():
    codes = torch.arange(256, dtype=torch.uint8).view(FP8)[None]
    found = ScaledMatrix(codes, torch.ones(1, 1), (1, 256)).read((slice(0, 1), slice(0, 256)))
    is_finite = codes.float().isfinite()
    assert is_finite.sum() == 254 and torch.equal(found[is_finite], codes.float()[is_finite])


def test_int8_never_wraps_and_takes_a_row_of_zeros():
    matrix = torch.linspace(1, 2, 4096)[:, None] * torch.tensor([1, -1, 0.3])
    matrix[0] = 0
    codes, scales = torch.empty(4096, 3, dtype=torch.int8), torch.empty(4096, 1)
    round_to_int8(matrix, codes, scales)
    assert torch.equal(scales, scales.bfloat16().float())
    assert ((codes * scales - matrix).abs() <= 0.501 * scales).all()


def test_integer_layers_beside_fp8_ones_keep_all_their_tensors():
    release = Release(("FP8",), (BY_CHANNEL,))
    weights = {"a": torch.ones(4, 8).to(FP8), "b": torch.ones(4, 8, dtype=torch.int8)}
    saved = []
    for layer, weight in weights.items():
        saved.append((f"{layer}.input_scale", torch.ones(1)))
        saved.append((f"{layer}.weight", weight))
        saved.append((f"{layer}.weight_scale", torch.ones(4, 1)))
    conversion = Conversion(release)
    names = [name for name, _ in conversion.tensors(saved)]
    assert names == ["a.weight", "b.input_scale", "b.weight", "b.weight_scale"]
    assert not conversion.faults
