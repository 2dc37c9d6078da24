"""Pipeline stages give transformers' text and drafts. The software HCCL reports a missing wait."""

import re

import pytest
from vllm import SamplingParams
from vllm.sampling_params import StructuredOutputsParams

from tests.support import families, hybrids, probe, routed
from tests.support.checkpoints import byte_tokenizer
from tests.support.engine import Engine
from tests.support.marks import nightly
from tests.support.planning import Deployment
from tests.support.reference import random_prompts

TARGETS = {
    "qwen3": lambda checkpoints: checkpoints.target("qwen3"),
    "phi3": lambda checkpoints: families.write(checkpoints, *families.SERVED["phi3"]),
    "glm": lambda checkpoints: routed.write(checkpoints, "glm"),
    "minimax": lambda checkpoints: routed.write(checkpoints, "minimax"),
    "qwen3_5": lambda checkpoints: hybrids.write(checkpoints, "qwen3_5"),
}
GRAPHS = {
    "decode_cudagraph_capture_request_sizes": [1, 3, 8],
    "prefill_cudagraph_capture_token_sizes": [16, 64],
}


@pytest.mark.parametrize(
    ("case", "kind", "options"),
    [
        ("glm", "mtp", {}),
        nightly("qwen3", "dflash", dict(pipeline_parallel_size=3)),
        nightly("qwen3", "dspark", dict(tensor_parallel_size=2)),
        nightly("phi3", "eagle3", {}),
        nightly("minimax", "ngram", dict(enforce_eager=True)),
        nightly("minimax", None, dict(async_scheduling=False)),
        nightly("qwen3_5", "mtp", {}),
    ],
)
def test_as_transformers(checkpoints, case, kind, options):
    target = TARGETS[case](checkpoints)
    speculation, draft = routed.speculation(checkpoints, kind, target) if kind else (None, None)
    usual = dict(pipeline_parallel_size=2, compilation_config=GRAPHS, max_num_batched_tokens=128)
    with Engine(
        target, speculative_config=speculation, jit_monitor_mode="error", **usual | options
    ) as engine:
        for captured, planned in engine.on_workers(probe.captured_and_planned):
            assert captured == planned
        engine.on_workers(probe.watch_dispatch)
        routed.assert_serves(checkpoints, engine, target, draft)
        for steps in engine.on_workers(probe.take_steps):
            assert probe.pads_a_prompt_in_pieces(steps) != ("enforce_eager" in options)
        if draft:
            accepted = engine.counter("vllm:spec_decode_num_accepted_tokens")
            assert 0 < accepted < engine.counter("vllm:spec_decode_num_draft_tokens")
        # A grammar takes the drafts to the host, while they are on their way to the first stage.
        grammar = StructuredOutputsParams(regex="[AB]{9}")
        params = SamplingParams(max_tokens=12, seed=1, structured_outputs=grammar)
        answers = engine.tokens(random_prompts([3] * 4), params)
        texts = byte_tokenizer().batch_decode(answers)
        assert all(re.fullmatch("[AB]{9}<eos>", text) for text in texts), texts


def memory_of(worker):
    runner = worker.model_runner
    caches = {(s := cache.untyped_storage()).data_ptr(): s.nbytes() for cache in runner.kv_caches}
    return runner.model_memory_usage, sum(caches.values())


@pytest.mark.nightly
@pytest.mark.software_npu
@pytest.mark.parametrize(("case", "kind"), [("glm", "mtp"), ("qwen3", "dflash")])
def test_the_plan_of_each_stage(checkpoints, monkeypatch, case, kind):
    for name in ("HCCL_BUFFSIZE", "P2P_HCCL_BUFFSIZE"):  # The software NPU has no such buffers.
        monkeypatch.setenv(name, "0")
    target = TARGETS[case](checkpoints)
    speculation, _ = routed.speculation(checkpoints, kind, target)
    deployment = Deployment(
        target,
        gib=1.5,
        speculative_config=speculation,
        pipeline_parallel_size=2,
        compilation_config=GRAPHS,
    )
    planned = deployment.plan()["stages"]
    with deployment.start() as engine:
        measured = engine.on_workers(memory_of)
    for stage, (models, cache) in zip(planned, measured, strict=True):
        assert (stage["weights_gib"] + stage["draft_gib"]) * 2**30 == pytest.approx(
            models, rel=0.01
        )
        # The estimates allow workspace for 24 cores, and this chip has 20.
        assert 0.92 < stage["kv_cache_gib"] * 2**30 / cache <= 1
