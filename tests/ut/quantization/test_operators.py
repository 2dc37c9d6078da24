"""The software NPU holds int8 calls to the vendor's limits, and the probes see a card's faults."""

import pytest
import torch
import torch_npu

from vllm_ascend.cli.check import probes
from vllm_ascend.sim.ops import int8, moe

pytestmark = pytest.mark.software_npu
BF16, FP16, FP32, INT8 = torch.bfloat16, torch.float16, torch.float32, torch.int8


def ones(*shape, dtype=BF16):
    return torch.ones(shape, dtype=dtype).to("npu")


def tiled(*shape):
    torch.npu.config.allow_internal_format = True
    return torch_npu.npu_format_cast(ones(*shape, dtype=INT8), 29)


def product(weight=None, scale=FP32, dtype=BF16, **options):
    weight = tiled(32, 32) if weight is None else weight
    inputs = ones(2, len(weight), dtype=INT8), weight, ones(weight.shape[1], dtype=scale)
    return torch_npu.npu_quant_matmul(*inputs, output_dtype=dtype, **options)


def swiglu_product(weight):
    rows, scales = ones(2, 32, dtype=INT8), ones(2, weight.shape[2], dtype=FP32)
    return torch_npu.npu_grouped_matmul_swiglu_quant_v2(
        rows, [weight], [scales], ones(2, dtype=FP32), ones(2, dtype=torch.int64)
    )


def grouped_product(scale, dtype):
    options = dict(scale=[ones(2, 32, dtype=scale)], per_token_scale=[ones(2, dtype=FP32)])
    options.update(group_list=ones(2, dtype=torch.int64), split_item=2, group_type=0)
    return torch_npu.npu_grouped_matmul(
        [ones(2, 32, dtype=INT8)], [tiled(2, 32, 32)], output_dtype=dtype, **options
    )


def static_norm(dtype):
    x, row = ones(2, 32, dtype=dtype), ones(32, dtype=dtype)
    return torch_npu.npu_add_rms_norm_quant(x, x, row, row, row)


@pytest.mark.parametrize(
    ("rule", "call"),
    [
        ("fp16 or bf16", lambda: torch_npu.npu_dynamic_quant(ones(2, 32, dtype=FP32))),
        ("no view", lambda: torch_npu.npu_format_cast(ones(32, 64, dtype=INT8).T, 29)),
        ("NZ weight is no view", lambda: product(tiled(64, 32)[:32])),
        ("below 65536", lambda: product(ones(2, 65536, dtype=INT8))),
        ("output is fp16 or bf16", lambda: product(dtype=FP32)),
        ("scale is", lambda: product(dtype=FP16)),
        ("scale is", lambda: product(scale=BF16, dtype=FP16, pertoken_scale=ones(2, dtype=FP32))),
        ("bias is", lambda: product(bias=ones(32, dtype=FP16))),
        ("fp32 and int32 with fp16", lambda: static_norm(FP16)),
        ("multiple of 64", lambda: torch_npu.npu_dequant_swiglu_quant(ones(2, 96), quant_mode=1)),
        ("whole NZ tiles", lambda: swiglu_product(ones(2, 32, 64, dtype=INT8))),
        ("N <= 10240", lambda: swiglu_product(tiled(2, 32, 10272))),
        ("takes a bf16 scale", lambda: grouped_product(FP32, BF16)),
        (
            "the input's dtype",
            lambda: torch_npu.npu_quantize(
                ones(2, 32), *ones(2, 1, dtype=FP32), torch.qint8, -1, False
            ),
        ),
    ],
)
def test_a_call_beyond_the_limits_fails(rule, call):
    with pytest.raises(RuntimeError, match=rule):
        call()


def swapped_halves(x):
    gate, up = x.float().chunk(2, -1)
    return torch.nn.functional.silu(up) * gate


@pytest.mark.parametrize(
    ("name", "owner", "function", "fault"),
    [
        ("W8A8: static quantisers", int8, "swiglu_of", swapped_halves),
        ("W8A8: dynamic quantisers", int8, "_normed", lambda x, *_: x.float()),
        ("W8A8: weights in the NZ layout", int8, "mark_tiled", lambda tensor: tensor),
        ("W8A8: static product", int8, "product", lambda x, w: torch._int_mm(x, w.flip(0))),
        ("W8A8 experts", moe, "_ends", lambda groups, _: groups.cumsum(0).roll(1).tolist()),
    ],
)
def test_a_fault_fails_its_probe(name, owner, function, fault, monkeypatch):
    assert probes.run(name).status == "ok"
    monkeypatch.setattr(owner, function, fault)
    assert "values are wrong" in probes.run(name).detail
