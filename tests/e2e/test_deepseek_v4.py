"""DeepSeek-V4 against transformers, and its two drafts against our references."""

import pytest

from tests.e2e.test_latent import assert_one_key_fewer_would_show, graphs, join_one_by_one
from tests.support import deepseek_v4, probe
from tests.support.engine import EXACT, Engine, greedy
from tests.support.reference import assert_greedy, random_prompts, tolerance, worst_draft_error
from tools.bench.steps import measure

nightly = pytest.mark.nightly
LONG, *SHORT = random_prompts([300, 5, 43, 1, 13], seed=3)
# The long ones pass the token budget and share 256 tokens. Others verify across a group's end.
PROMPTS = [SHORT[0], LONG, *SHORT[1:], LONG[:269]]


@pytest.mark.parametrize(
    ("draft", "mode"),
    [
        ("mtp", "FULL_AND_PIECEWISE"),
        ("dspark", "FULL_DECODE_ONLY"),
        pytest.param("mtp", "FULL", marks=nightly),
        pytest.param("dspark", "NONE", marks=nightly),
    ],
)
def test_the_target_and_its_draft_equal_their_references(checkpoints, draft, mode):
    target = deepseek_v4.write(checkpoints, draft)
    with Engine(
        target, speculative_config=deepseek_v4.speculation(draft), **graphs(mode)
    ) as engine:
        engine.watch()
        engine.on_workers(probe.watch_dispatch)
        answers, cached = engine.call(join_one_by_one, PROMPTS, greedy(8))
        drafts, steps = engine.drafts(), engine.on_workers(probe.take_steps)[0]
        accepted, drafted = (
            engine.counter(f"vllm:spec_decode_num_{kind}_tokens") for kind in ("accepted", "draft")
        )
        captured, planned = engine.on_workers(probe.captured_and_planned)[0]
        costs = EXACT and engine.call(measure, 2)
    model = checkpoints.models[target]
    assert_greedy(model, PROMPTS, answers, EXACT)
    assert worst_draft_error(checkpoints.models[target, draft], model, drafts) < tolerance(EXACT)
    assert cached == 256 and captured == planned and 0 < accepted < drafted
    assert {step[0] for step in steps} - {"NONE"} == {m for m in ("FULL", "PIECEWISE") if m in mode}
    if EXACT:
        assert_one_key_fewer_would_show(model, PROMPTS, answers)
        assert costs["blocking_reads"] == costs["task_updates"] == 0
