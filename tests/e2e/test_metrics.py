"""Our Prometheus series, against what the software NPU ran."""

import gc
from collections import Counter

import pytest
import torch

from tests.support import hybrids, probe, routed
from tests.support.engine import Engine, greedy
from tests.support.reference import random_prompts

pytestmark = pytest.mark.software_npu
NIGHTLY = pytest.mark.nightly
GRAPHS = {
    "cudagraph_mode": "FULL_AND_PIECEWISE",
    "decode_cudagraph_capture_request_sizes": [1, 3],
    "prefill_cudagraph_capture_token_sizes": [8],
}


def watch_device(worker):
    """Records each target step's replays, and the slots of its first write to the cache."""
    from vllm_ascend.sim import launch, trace
    from vllm_ascend.sim.ops import attention

    scatter, execute, writes = attention._scatter, worker.model_runner.execute_model, []

    def watched_scatter(*tensors):
        writes.append(tensors[-1].tolist())
        scatter(*tensors)

    def watched(scheduled, *args, **kwargs):
        torch.npu.synchronize()
        writes.clear()
        with trace.record() as events:
            output = execute(scheduled, *args, **kwargs)
            torch.npu.synchronize()
        if writes:
            replays = sum(event.kind == "replay" for event in events)
            worker.ran.append((replays, writes[0], bool(scheduled.scheduled_new_reqs)))
        return output

    attention._scatter, worker.model_runner.execute_model, worker.ran = watched_scatter, watched, []
    gc.unfreeze()
    for captured in gc.get_objects():
        if type(captured) is launch.Operator and captured.compute is scatter:
            captured.compute = watched_scatter


def series(_):
    from prometheus_client import REGISTRY

    samples = (sample for family in REGISTRY.collect() for sample in family.samples)
    ours = (s for s in samples if s.name.startswith("vllm:ascend_") and "created" not in s.name)
    return {(s.name.removeprefix("vllm:ascend_"), *s.labels.values()): s.value for s in ours}


def expected(model, ranks, in_step):
    counts = Counter()
    for engine, steps in enumerate(ranks):
        for number, (replays, slots, has_prompt) in enumerate(steps):
            if real := sum(slot >= 0 for slot in slots):  # An idle rank's step has none.
                has_prompt |= in_step and any(rank[number][2] for rank in ranks)
                mode = ["eager", "graph", "piecewise"][min(replays, 2)]
                counts["steps_total", model, str(engine), mode, str(not has_prompt).lower()] += 1
                counts["rows_total", model, str(engine), "real"] += real
                counts["rows_total", model, str(engine), "padding"] += len(slots) - real
    return +counts


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("qwen3", {}),
        pytest.param("qwen3", {"tensor_parallel_size": 2}, marks=NIGHTLY),
        pytest.param("qwen3", {"pipeline_parallel_size": 2}, marks=NIGHTLY),
        pytest.param("qwen3", {"data_parallel_size": 2}, marks=NIGHTLY),
        pytest.param("qwen3_moe", {"data_parallel_size": 2}, marks=NIGHTLY),
    ],
    ids=["one card", "TP2", "PP2", "DP2", "DP2 in step"],
)
def test_the_series_equal_what_ran(checkpoints, kind, options):
    target, size = checkpoints.target(kind), options.get("data_parallel_size", 1)
    with Engine(
        target,
        asynchronous=True,
        speculative_config=checkpoints.speculation("dflash", target),
        max_num_batched_tokens=20,
        compilation_config=GRAPHS,
        **options,
    ) as engine:
        at_start = engine.call(series)
        engine.on_workers(watch_device)
        for lengths, ranks in ([5], [0]), ([2, 2], [0, 0]), ([12], [size - 1]):
            engine.tokens(random_prompts(lengths), greedy(12), ranks)
        for seed in (1, 2):  # More than have a graph, and more on one rank than on the other.
            prompts = random_prompts([2] * 5, seed=seed)
            engine.tokens(prompts, greedy(24), [0, 0, 0, 0, size - 1] if seed == 1 else [0] * 5)
        ran = engine.on_workers(lambda worker: worker.ran)
        found = engine.call(series)

    gauges = {
        (name, target, str(rank)): value
        for name, value in {"admitted_requests": 5, "largest_graph_batch": 3}.items()
        for rank in range(size)
    }
    assert {key: value for key, value in at_start.items() if value} == gauges
    counts = expected(target, ran[-size:], in_step=kind == "qwen3_moe")
    assert {key: value for key, value in found.items() if value} == counts | gauges
    seen = {key[3:] for key in counts}
    assert {("graph", "true"), ("piecewise", "false"), ("eager", "false"), ("padding",)} < seen
    assert ("eager", "true") in seen or "pipeline_parallel_size" in options  # Its batches halve.


@NIGHTLY
def test_a_hybrids_gauges_follow_its_states(checkpoints):
    target = hybrids.write(checkpoints)
    with Engine(
        target,
        asynchronous=True,
        speculative_config=routed.speculation(checkpoints, "mtp", target)[0],
        language_model_only=True,
        max_num_batched_tokens=160,
        num_gpu_blocks_override=58,
    ) as engine:
        engine.on_workers(probe.watch_dispatch)
        engine.tokens(random_prompts([5] * 8), greedy(24))
        most = max(len(rows) for *_, rows in engine.on_workers(probe.take_steps)[0])
        found = engine.call(series)
    assert found["admitted_requests", target, "0"] == found["largest_graph_batch", target, "0"]
    assert found["admitted_requests", target, "0"] == most < 8
