"""A card that differs from our sources, played by the software NPU, fails the right probe."""

import pytest
import torch

from tests.support.faults import lose_updates, wrapped
from vllm_ascend.cli.check import probes
from vllm_ascend.kernels.runner import overrides
from vllm_ascend.sim import graphs
from vllm_ascend.sim.ops import attention, layers, moe, recurrent

pytestmark = pytest.mark.software_npu


def reach(change):
    def fault(real, *args, **options):
        return real(*args[:-1], change(*args[-1]), **options)

    return wrapped(attention, "attend", fault)


def refusing(condition):
    def fault(real, call, *args):
        attention.require(not condition(call), "the card refuses this")
        return real(call, *args)

    return wrapped(attention._Call, "launch", fault)


def skip_replays(real, graph):
    graph._tasks = []
    real(graph)


def wrong_order(real, name, compute, *args, **options):
    if name == "moe_token_unpermute":
        args = (args[0], args[1].argsort().int(), args[2])
    return real(name, compute, *args, **options)


def write_padding(real, key, value, keys, values, slots):
    real(key, value, keys, values, slots)
    keys[0, 1] = key[slots < 0][0]


def blocks_read(call):
    return sum(-(-length // 128) for length in call.actual_seq_lengths_kv)


def clamp_decay(real, name, compute, *args, **options):
    return real(name, compute, *args[:5], args[5].clamp(min=-1), *args[6:], **options)


def overlapping(call):
    return 0 < call.value.data_ptr() - call.key.data_ptr() < call.key.nbytes


FAULTS = {
    "Chunk operator: decay far stronger than its page allows": wrapped(
        recurrent, "launch", clamp_decay
    ),
    "Attention: keys and values in overlapping views, head size 256": refusing(overlapping),
    "Attention: cores share the keys of few requests": refusing(attention._Call._splits_keys),
    "Attention: more decodes than cores": refusing(lambda call: len(call.query) >= 24),
    "Graph: updates change attention's kernel": refusing(attention._Call._splits_keys),
    "Attention: window, causal": reach(lambda before, after: (before - 1, after)),
    "Attention: window, not causal": reach(lambda before, after: (before, after + 1)),
    "Attention: a draft's block, not causal": reach(lambda before, after: (before, 0)),
    "Attention: more rows than the mask has": reach(lambda before, after: (2047, after)),
    "Attention: head size 64, 9 heads on 3": refusing(lambda call: call.query.shape[2] == 64),
    "Attention: blocks shared between requests": refusing(lambda c: blocks_read(c) > len(c.key)),
    "Cache write: slot -1 is skipped": wrapped(attention, "_scatter", write_padding),
    "RMS norm": wrapped(layers, "_rms_norm", lambda real, x, gamma, e: real(x, gamma + 1, e)),
    "Experts: routing and grouped matmul": wrapped(moe, "launch", wrong_order),
    "Graph: a Triton kernel replays on new inputs": wrapped(
        graphs.NPUGraph, "replay", skip_replays
    ),
    "Graph: updates keep their order, with no wait between replays": wrapped(
        torch.npu, "graph_task_update_end", lose_updates
    ),
    "Graph: the host reads lengths while the graph waits for them": wrapped(
        torch.npu, "graph_task_update_end", lose_updates
    ),
    "Graph: 48 graphs of 64 updatable layers in one pool": lambda monkeypatch: monkeypatch.setattr(
        graphs, "EVENT_LIMIT", 100
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_fails_its_probe(name, monkeypatch):
    overrides.register()
    FAULTS[name](monkeypatch)
    finding = probes.run(name)
    assert finding.status == "FAIL"
    assert any(sign in finding.detail for sign in ("values are wrong", "error code is"))
    monkeypatch.undo()
    assert probes.device_recovered()
    assert probes.run("Attention: decode alone, without a mask").status == "ok"


@pytest.mark.parametrize("wrong", [torch.nan, torch.inf, -torch.inf, 1.1])
def test_one_wrong_value_is_a_difference(wrong):
    expected = torch.tensor([1.0, -torch.inf, 1.0])
    assert probes.base.difference(expected.bfloat16(), expected) is None
    result = torch.tensor([1.0, -torch.inf, wrong]).bfloat16()
    assert "1 of 3 values are wrong. At [2]" in probes.base.difference(result, expected)
