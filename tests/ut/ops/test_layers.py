from types import SimpleNamespace

import pytest
import torch
from vllm import ir
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.rotary_embedding import get_rope

from vllm_ascend.attention.dense.limits import HEAD_SIZES
from vllm_ascend.kernels.layers.rotary import can_rotate
from vllm_ascend.ops.moe.dispatch import AllGatherDispatcher
from vllm_ascend.ops.moe.experts import AscendMoEMethod
from vllm_ascend.ops.moe.routing import Routes


@pytest.fixture(scope="module")
def config(configure, target):
    return configure(target)


@pytest.fixture(autouse=True)
def as_in_a_worker(config):
    with set_current_vllm_config(config), config.kernel_config.ir_op_priority.set_priority():
        yield


def npu(*shape, dtype=torch.bfloat16):
    return torch.randn(shape).to("npu", dtype)


def assert_close(actual, expected):
    torch.testing.assert_close(actual.float().cpu(), expected.float().cpu(), atol=0.04, rtol=0.02)


def native(op, *args):
    on_host = (arg.cpu() if isinstance(arg, torch.Tensor) else arg for arg in args)
    return op.impls["native"].impl_fn(*on_host)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_norms_and_activation(dtype):
    x, residual = npu(5, 64, dtype=dtype), npu(5, 64, dtype=dtype)
    norm = RMSNorm(64, dtype=dtype).to("npu")
    weight = norm.weight.data.copy_(npu(64))
    assert_close(norm(x), native(ir.ops.rms_norm, x, weight, 1e-6))
    expected = native(ir.ops.fused_add_rms_norm, x, residual, weight, 1e-6)
    assert_close(torch.cat(norm(x, residual)), torch.cat(expected))
    assert_close(SiluAndMul()(x), SiluAndMul.forward_native(x.cpu()))


@pytest.mark.software_npu
def test_layers_reach_our_operators():
    from vllm_ascend.sim import trace

    x, norm = npu(2, 64), RMSNorm(64, dtype=torch.bfloat16).to("npu")
    rope, positions = rope_for(64, 1e4), torch.arange(2, device="npu")
    with trace.record() as events:
        norm(x), norm(x, x), SiluAndMul()(x), rope(positions, x, x)
    *vendor, rotary = (event.name for event in events if event.kind == "launch")
    assert vendor == ["rms_norm", "add_rms_norm", "swiglu"] and "rota" in rotary


def rope_for(head_size, theta, neox=True, fraction=1.0):
    parameters = {"rope_type": "default", "rope_theta": theta, "partial_rotary_factor": fraction}
    return get_rope(head_size, 512, neox, parameters, torch.bfloat16).to("npu")


def assert_rotates(rope):
    positions = torch.tensor([0, 7, 511], device="npu")
    query, key = npu(3, 2 * rope.head_size), npu(3, rope.head_size)
    table = (rope.head_size, rope.cos_sin_cache, rope.is_neox_style)
    expected = native(ir.ops.rotary_embedding, positions, query, key, *table)
    assert_close(torch.cat(rope(positions, query, key), 1), torch.cat(expected, 1))
    assert_close(rope(positions, query)[0], expected[0])


def test_each_rotary_layer_keeps_its_own_table():
    for theta in (1e6, 1e4, 1e6):
        assert_rotates(rope_for(64, theta))


def test_the_kernel_serves_every_head_that_attention_does():
    assert all(can_rotate(size, size) for size in HEAD_SIZES)
    assert_rotates(rope_for(max(HEAD_SIZES), 1e4, neox=False))


def test_mismatched_positions_and_rows():
    with pytest.raises(ValueError, match="2048 positions for 2304 rows"):
        rope_for(64, 1e4)(torch.zeros(2048, dtype=torch.int64, device="npu"), npu(2304, 64))


@pytest.mark.parametrize("chosen", [[0, 1, 2, 3], [0, 1]], ids=["both ranks", "one rank idle"])
def test_the_ranks_shares_of_the_experts_add_up(chosen):
    x, gate_up, down = npu(6, 32), npu(4, 32, 32) / 6, npu(4, 16, 32) / 4
    ids = torch.tensor(chosen)[torch.rand(6, len(chosen)).argsort()[:, :2]]
    weights = torch.rand(6, 2)
    hidden = SiluAndMul.forward_native(torch.einsum("th,ehi->tei", x.cpu(), gate_up.cpu()))
    every = torch.einsum("tei,eih->teh", hidden, down.cpu())
    expected = (every[torch.arange(6)[:, None], ids] * weights[..., None]).sum(1)

    def share(experts, expert_map):
        w13, w2 = gate_up[experts].mT, down[experts].mT
        layer = SimpleNamespace(
            w13_weight=w13, w2_weight=w2, swiglu_limit=None, activation=MoEActivation.SILU
        )
        if expert_map is not None:
            expert_map = torch.tensor(expert_map, dtype=torch.int32, device="npu")
        dispatcher = AllGatherDispatcher(len(w2), expert_map)
        routes = Routes(weights.to("npu"), ids.to("npu", torch.int32), None)
        rows, scales, group_list, handle = dispatcher.dispatch(x, routes, quantize=False)
        rows = AscendMoEMethod.compute(layer, rows, scales, group_list, x.dtype)
        return dispatcher.combine(rows, routes, group_list, handle)

    assert_close(share(slice(4), None), expected)
    assert_close(share(slice(2), [0, 1, -1, -1]) + share(slice(2, 4), [-1, -1, 0, 1]), expected)
