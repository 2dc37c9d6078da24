"""Who reads a norm's result decides whether it is computed as int8, and how often."""

import pytest
import torch
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import MergedColumnParallelLinear, ReplicatedLinear
from vllm.utils.torch_utils import set_default_torch_dtype

from vllm_ascend.deployment.memory.meta import on_meta
from vllm_ascend.quantization.fusion import fuse_after_first_pass
from vllm_ascend.quantization.modelslim import ModelSlimConfig
from vllm_ascend.sim import trace

pytestmark = pytest.mark.software_npu
CONFIG = ModelSlimConfig({"dynamic.weight": "W8A8_DYNAMIC", "static.weight": "W8A8"})


def linear(kind, input_scale=1 / 32):
    layer = ReplicatedLinear(64, 32, False, quant_config=CONFIG, prefix=kind, return_bias=False)
    values = {"input_scale": input_scale, "input_offset": 0, "quant_bias": 0}
    for name, parameter in layer.named_parameters():
        parameter.data.fill_(values.get(name, 1e-3))
    layer.weight.data.copy_(torch.randint(-127, 128, (32, 64)))
    layer.quant_method.process_weights_after_loading(layer)
    return layer


class Block(torch.nn.Module):
    def __init__(self, readers, between):
        super().__init__()
        self.norm, self.between = RMSNorm(64), between
        self.readers = torch.nn.ModuleList(linear(*reader) for reader in readers)

    def forward(self, x, residual):
        x, results = self.norm(x.clone(), residual.clone())[0], []
        for reader in self.readers:
            results.append(reader(x))
            self.between(x)
        return torch.cat(results)


DYNAMIC, STATIC, COARSE = ("dynamic",), ("static",), ("static", 1 / 16)


@pytest.mark.parametrize(
    ("readers", "between", "expected"),
    [
        ([DYNAMIC, DYNAMIC], id, ["add_rms_norm_dynamic_quant"]),
        ([STATIC, STATIC], id, ["add_rms_norm_quant"]),
        ([DYNAMIC, DYNAMIC], torch.sigmoid, ["dynamic_quant"]),
        ([DYNAMIC], lambda x: x.shape, ["dynamic_quant"]),
        ([STATIC, COARSE, STATIC], id, ["quantize"] * 2),
        ([DYNAMIC, DYNAMIC], lambda x: x.mul_(2), ["dynamic_quant"] * 2),
        ([DYNAMIC, DYNAMIC], lambda x: x.__imul__(2), ["dynamic_quant"] * 2),
    ],
)
@torch.inference_mode()
def test_each_input_is_quantised_once(configure, target, readers, between, expected):
    with on_meta(configure(target)), set_default_torch_dtype(torch.bfloat16), torch.device("npu"):
        block = Block(readers, between)
        inputs = torch.randn(2, 5, 64)
        fuse_after_first_pass(block)
        first = block(*inputs).cpu()
        with trace.record() as events:
            second = block(*inputs).cpu()
    names = [event.name for event in events if event.kind == "launch"]
    assert [name for name in names if "quant" in name and "matmul" not in name] == expected
    torch.testing.assert_close(second, first, rtol=0, atol=0.03 * first.abs().max().item())


@torch.inference_mode()
def test_a_bias_that_no_pass_adds_is_refused(configure, target):
    with on_meta(configure(target)), set_default_torch_dtype(torch.bfloat16), torch.device("npu"):
        block = Block([DYNAMIC], id)
        block.bypassed = RMSNorm(64)
        block.bypassed.bias = torch.ones(64)
        fuse_after_first_pass(block)
        with pytest.raises(ValueError, match="A bias in bypassed"):
            block(*torch.randn(2, 5, 64))


def test_the_parts_of_a_layer_must_agree_on_their_input(configure, target):
    with on_meta(configure(target)), torch.device("npu"):
        layer = MergedColumnParallelLinear(64, [32, 32], quant_config=CONFIG, prefix="static")
    layer.input_scale.data.copy_(torch.tensor([0.5, 0.25]))
    layer.input_offset.data.zero_()
    with pytest.raises(ValueError, match="The parts of static read one input"):
        layer.quant_method.process_weights_after_loading(layer)
