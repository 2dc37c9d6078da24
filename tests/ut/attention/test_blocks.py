"""What block-sparse attention asks of the fused operator."""

import gc

import pytest
import torch

from tests.support.faults import wrapped
from vllm_ascend.cli.check.probes.base import captured, difference, npu
from vllm_ascend.cli.check.probes.blocks import KEPT_BLOCKS, BlockSparseLayer
from vllm_ascend.device.chips import BLOCK_SIZE, MAX_REQUESTS
from vllm_ascend.sim.ops import attention

pytestmark = pytest.mark.software_npu


@pytest.fixture
def calls(monkeypatch):
    """The KV lengths of each call."""
    seen = []

    def note(real, call, *args):
        seen.append(call.actual_seq_lengths_kv)
        return real(call, *args)

    wrapped(attention._Call, "launch", note)(monkeypatch)
    torch.manual_seed(0)
    return seen


def assert_right(layer, requests):
    inputs = layer.inputs(sum(rows for rows, _ in requests))
    layer.schedule(requests)
    output = layer.attend_to_blocks(*map(npu, inputs))
    assert difference(output, layer.expected(*inputs, requests)) is None


def test_a_row_reads_as_many_keys_at_ten_times_the_context(calls):
    layer = BlockSparseLayer(blocks=200, width=200, max_requests=1)
    for kv_len in (2560, 25600):
        assert_right(layer, [(1, kv_len)])
    assert calls == [[KEPT_BLOCKS * BLOCK_SIZE]] * 2


def test_a_step_takes_as_much_memory_at_ten_times_the_context():
    def peak_bytes(num_blocks):
        layer = BlockSparseLayer(width=num_blocks, max_requests=1)
        inputs = [npu(x) for x in layer.inputs(64)]
        layer.schedule([(64, num_blocks * BLOCK_SIZE)])
        gc.collect()
        torch.npu.reset_peak_memory_stats()
        before = torch.npu.memory_allocated()
        layer.attend_to_blocks(*inputs).cpu()
        return torch.npu.max_memory_allocated() - before

    assert peak_bytes(20) == pytest.approx(peak_bytes(200), abs=1024)


def test_short_prompts_read_their_keys_once_for_all_their_rows(calls):
    layer = BlockSparseLayer()
    assert_right(layer, [(1, 7), (1, 3000), (30, 30), (50, 2048)])
    assert calls == [[7, 1976], [30, 2048]]


@pytest.mark.nightly
def test_more_rows_than_a_call_takes_requests(calls):
    layer = BlockSparseLayer(heads=1, max_requests=2)
    requests = [(MAX_REQUESTS - 2, MAX_REQUESTS + 100), (6, 2500)]
    inputs = layer.inputs(MAX_REQUESTS + 4)
    query, signed_query = map(npu, inputs)
    layer.schedule(requests)
    expected = layer.expected(*inputs, requests)
    graph, output = captured(lambda: layer.attend_to_blocks(query, signed_query))
    graph.replay()
    assert difference(output, expected) is None
    assert difference(layer.attend_to_blocks(query, signed_query), expected) is None
    assert {len(kv_lens) for kv_lens in calls} == {MAX_REQUESTS, 4}
