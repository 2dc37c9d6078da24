"""With --enable-batch-sharded-sampling, each tensor-parallel rank samples some requests."""

import pytest
from vllm import SamplingParams

from tests.support import placeholders, probe
from tests.support.engine import EXACT, Engine
from tests.support.reference import assert_greedy

NIGHTLY = pytest.mark.nightly


@pytest.fixture(
    scope="module",
    params=[
        ("qwen3_moe", "dflash", {"draft_sample_method": "greedy"}),
        pytest.param(("qwen3", "dflash", {}), marks=NIGHTLY),
        pytest.param(("qwen3", "dspark", {"enable_adaptive_verification": True}), marks=NIGHTLY),
    ],
    ids=["greedy drafts", "probabilistic drafts", "adaptive"],
)
def engine(checkpoints, request):
    family, draft, options = request.param
    target = checkpoints.target(family)
    with Engine(
        target,
        speculative_config=checkpoints.speculation(draft, target, **options),
        tensor_parallel_size=2,
        enable_batch_sharded_sampling=True,
        max_num_seqs=4,
        max_num_batched_tokens=256,
        kv_cache_memory_bytes=None,  # So that profiling samples in shards too.
        gpu_memory_utilization=0.1,
    ) as engine:
        assert all(engine.on_workers(lambda worker: bool(worker.model_runner.batch_sharder)))
        engine.on_workers(probe.watch_dispatch)
        engine.target = checkpoints.models[target]
        yield engine


def test_text_and_log_probabilities(engine, prompts):
    for batch in (prompts, prompts[:1]):  # With one request, the other rank gets no row.
        assert_greedy(engine.target, batch, engine.tokens(batch), EXACT)
    assert engine.counter("vllm:spec_decode_num_accepted_tokens") > 0


def test_each_request_keeps_its_own_options(engine, prompts):
    params = [SamplingParams(top_k=5, allowed_token_ids=[i, i + 1], seed=i) for i in (10, 20, 30)]
    for answer, each in zip(engine.tokens(prompts[:3], params), params, strict=True):
        assert set(answer) <= set(each.allowed_token_ids)


def test_placeholders_are_still_rejected(engine):
    placeholders.assert_rejected_and_uncounted(engine, engine.target, drafts=3)
