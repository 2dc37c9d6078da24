"""Who reads a norm's result decides whether it is computed as int8, and how often."""

import pytest
import torch
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import MergedColumnParallelLinear, ReplicatedLinear
from vllm.utils.torch_utils import set_default_torch_dtype

from vllm_ascend.deployment.memory.meta import on_meta
from vllm_ascend.quantization.biases import add_biases
from vllm_ascend.quantization.layers import finish_at_first_call
from vllm_ascend.quantization.modelslim import ModelSlimConfig
from vllm_ascend.quantization.readers import PAIRS
from vllm_ascend.sim import trace

pytestmark = pytest.mark.software_npu
CONFIG = ModelSlimConfig({"dynamic.weight": "W8A8_DYNAMIC", "static.weight": "W8A8"})


def linear(kind, input_scale=1 / 32):
    layer = ReplicatedLinear(64, 32, False, quant_config=CONFIG, prefix=kind, return_bias=False)
    values = {"input_scale": input_scale, "input_offset": 0, "quant_bias": 0}
    for name, parameter in layer.named_parameters():
        parameter.data.fill_(values.get(name, 1e-3))
    if kind == "float":
        return layer
    layer.weight.data.copy_(torch.randint(-127, 128, (32, 64)))
    layer.quant_method.process_weights_after_loading(layer)
    return layer


class Block(torch.nn.Module):
    """A norm and its readers, as a class that the tables do not list."""

    def __init__(self, readers):
        super().__init__()
        self.norm = RMSNorm(64)
        self.readers = torch.nn.ModuleList(linear(*reader) for reader in readers)

    def forward(self, x, residual=None):
        x = self.norm(x.clone()) if residual is None else self.norm(x.clone(), residual.clone())[0]
        return torch.cat([reader(x) for reader in self.readers])


class ListedBlock(Block):
    forward = Block.forward


class Heir(ListedBlock):
    pass


class Overrider(ListedBlock):
    def forward(self, x, residual):
        return self.readers[0](self.norm(x.clone(), residual.clone())[0] * 2)


@pytest.fixture
def on_npu(configure, target, monkeypatch):
    pairs = {"norm": ("readers.0", "readers.1")}
    monkeypatch.setitem(PAIRS, f"{__name__}.ListedBlock", pairs)
    with (
        torch.inference_mode(),
        on_meta(configure(target)),
        set_default_torch_dtype(torch.bfloat16),
        torch.device("npu"),
    ):
        yield


def quantising_operators(block, *inputs):
    """Also holds the fused block to what it computed before."""
    expected = block(*inputs).cpu()
    finish_at_first_call(block)
    block(*inputs)
    with trace.record() as events:
        output = block(*inputs).cpu()
    torch.testing.assert_close(output, expected, rtol=0, atol=0.03 * expected.abs().max().item())
    names = [event.name for event in events if event.kind == "launch"]
    return [name for name in names if "quant" in name and "matmul" not in name]


DYNAMIC, STATIC, COARSE, FLOAT = ("dynamic",), ("static",), ("static", 1 / 16), ("float",)


@pytest.mark.parametrize("biased", [False, True], ids=["no bias", "bias"])
@pytest.mark.parametrize(
    ("readers", "shape", "expected"),
    [
        ([DYNAMIC, DYNAMIC], (2, 5, 64), ["add_rms_norm_dynamic_quant"]),
        ([STATIC, STATIC], (2, 5, 64), ["add_rms_norm_quant"]),
        ([STATIC, COARSE], (2, 5, 64), ["quantize"] * 2),
        ([DYNAMIC, FLOAT], (2, 5, 64), ["dynamic_quant"]),
        pytest.param([DYNAMIC, DYNAMIC], (1, 5, 64), ["dynamic_quant"], id="no residual"),
        pytest.param([DYNAMIC, DYNAMIC], (2, 3, 5, 64), ["dynamic_quant"] * 2, id="batched rows"),
    ],
)
def test_readers_that_agree_share_one_quantisation(on_npu, readers, shape, expected, biased):
    block = ListedBlock(readers)
    if biased:
        block.readers[0].prefix = "readers.0"  # By which the norm's name is found.
        add_biases(block, ModelSlimConfig({"norm.bias": "FLOAT"}))
        block.norm.bias.normal_()
    assert quantising_operators(block, *torch.randn(shape)) == expected


@pytest.mark.parametrize(
    ("block_class", "expected"),
    [
        (Heir, "add_rms_norm_dynamic_quant"),
        (Block, "dynamic_quant"),
        (Overrider, "dynamic_quant"),
    ],
)
def test_only_a_listed_forward_is_fused(on_npu, block_class, expected):
    assert quantising_operators(block_class([DYNAMIC]), *torch.randn(2, 5, 64)) == [expected]


def test_a_later_wrapper_of_forward_is_kept(on_npu):
    block = ListedBlock([DYNAMIC])
    finish_at_first_call(block)
    forward = block.forward
    block.forward = lambda *inputs: forward(*inputs).shape
    assert [block(*torch.randn(2, 5, 64)) for _ in range(2)] == [(5, 32)] * 2


@pytest.mark.parametrize("runs_hooks", [True, False])
def test_a_bias_that_no_pass_adds_is_refused(on_npu, runs_hooks):
    block = Block([DYNAMIC])
    block.bypassed = RMSNorm(64)
    block.bypassed.bias = torch.ones(64)
    finish_at_first_call(block)
    call = block if runs_hooks else block.forward  # As the models that vLLM can compile do.
    with pytest.raises(ValueError, match="A bias in bypassed"):
        call(*torch.randn(2, 5, 64))


def test_the_parts_of_a_layer_must_agree_on_their_input(configure, target):
    with on_meta(configure(target)), torch.device("npu"):
        layer = MergedColumnParallelLinear(64, [32, 32], quant_config=CONFIG, prefix="static")
    layer.input_scale.data.copy_(torch.tensor([0.5, 0.25]))
    layer.input_offset.data.zero_()
    with pytest.raises(ValueError, match="The parts of static read one input"):
        layer.quant_method.process_weights_after_loading(layer)
