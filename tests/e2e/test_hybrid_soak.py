"""A hybrid under churn: requests come, go, are aborted and preempted, on one rank or two."""

import asyncio
import random

import pytest

from tests.e2e.test_endurance import churn, memory
from tests.e2e.test_hybrids import assert_drafts, start
from tests.support import hybrids, routed
from tests.support.engine import EXACT, greedy
from tests.support.reference import Answer, assert_greedy, random_prompts

pytestmark = pytest.mark.nightly


def test_soak(checkpoints):
    target = hybrids.write(checkpoints)
    speculation, reference = routed.speculation(checkpoints, "mtp", target)
    model, usage, ended = checkpoints.models[target], [], 0
    with start(target, speculation, max_num_seqs=8, num_gpu_blocks_override=58) as engine:
        for seed in range(5):
            finished, aborted, survivors = engine.call(churn, seed, 60)
            ended += finished + aborted
            assert_greedy(model, *zip(*survivors, strict=True), EXACT)
            assert_drafts(reference, model, engine, every=40)
            usage += engine.on_workers(memory)
        assert ended == 300 and engine.counter("vllm:num_preemptions") > 0
    assert usage[-1][0] - usage[1][0] < 1 << 20


def churn_on_two_ranks(host, seed, count):
    """Bursts go to one rank or to both, so that each idles at times. Returns the survivors."""
    chance = random.Random(seed)

    async def one(name, rank):
        (prompt,) = random_prompts([chance.choice([1, 4, 30, 120, 129, 250])], chance.randrange(20))
        params, gives_up = greedy(chance.randint(1, 24)), chance.random() < 0.1
        stream = host.llm.generate(
            {"prompt_token_ids": prompt}, params, name, data_parallel_rank=rank
        )
        async for output in stream:
            if gives_up and not output.finished:
                return await stream.aclose()
        return prompt, Answer.of_output(output)

    async def bursts():
        results = []
        for burst in range(count):
            ranks = chance.choices(chance.choice([[0], [1], [0, 1]]), k=chance.randint(1, 10))
            names = (f"{burst}-{index}" for index in range(len(ranks)))
            results += await asyncio.gather(*map(one, names, ranks))
        return [*filter(None, results)]

    return host.run(bursts())


def test_soak_on_two_data_parallel_ranks(checkpoints):
    target = hybrids.write(checkpoints, "qwen3_5_moe")
    speculation, reference = routed.speculation(checkpoints, "mtp", target)
    options = dict(data_parallel_size=2, enable_expert_parallel=True, num_gpu_blocks_override=58)
    with start(target, speculation, max_num_seqs=8, **options) as engine:
        survivors = engine._on_host(churn_on_two_ranks, 0, 30)
        assert len(survivors) > 100
        assert_greedy(checkpoints.models[target], *zip(*survivors, strict=True), EXACT)
        assert_drafts(reference, checkpoints.models[target], engine, every=40)
