"""Each test shows upstream's missing seam. When one fails, review or delete its patch."""

import dataclasses
import inspect

import msgspec
from vllm.compilation.cuda_graph import CUDAGraphStat
from vllm.v1.metrics.stats import SchedulerStats
from vllm.v1.worker.gpu.spec_decode.ngram import config as ngram

from vllm_ascend import patches
from vllm_ascend.graph.stats import StepStat


def test_step_stats():
    patches.apply("step_stats")
    step = StepStat(3, 4, 1, "FULL", decode_only=True, admitted=5, covered=2, lookup_accepted=7)
    assert "cudagraph_stats: CUDAGraphStat | None" in inspect.getsource(SchedulerStats)
    upstream = msgspec.msgpack.decode(msgspec.msgpack.encode(step), type=CUDAGraphStat)
    assert not hasattr(upstream, "admitted")

    sent = msgspec.msgpack.encode(SchedulerStats(cudagraph_stats=step))
    received = msgspec.msgpack.decode(sent, type=SchedulerStats).cudagraph_stats
    assert dataclasses.astuple(received) == dataclasses.astuple(step)


def test_ngram_options():
    """tests/ut/test_lookup_options.py shows the sentence that takes the place of vLLM's."""
    assert "speculator_options" not in inspect.getsource(ngram)
