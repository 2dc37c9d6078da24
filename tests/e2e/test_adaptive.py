"""Adaptive verification, which chooses each request's query length on the device."""

import contextlib

import numpy as np
import pytest

from tests.support import probe
from tests.support.engine import EXACT, Engine, greedy
from tests.support.reference import (
    assert_greedy,
    assert_same_drafts,
    random_prompts,
    tolerance,
    worst_draft_error,
)


def make_rows_costly(worker):
    """Measured costs would make the test depend on the machine's load."""
    manager = worker.model_runner.adaptive_verification
    manager.set_cost_curves([(1, 1.0), (8, 1.0)], [(rows, 4 + rows / 4) for rows in range(1, 65)])


def watch_budgets(worker):
    manager = worker.model_runner.adaptive_verification
    reallocate = manager.reallocate_drafts
    worker.seen_budgets = []

    def watched(slots):
        result = reallocate(slots)
        worker.seen_budgets.append(manager._batch_draft_capacity[: len(slots)].clone())
        return result

    manager.reallocate_drafts = watched


def take_budgets(worker):
    budgets, worker.seen_budgets = worker.seen_budgets, []
    return [budget.tolist() for budget in budgets]


@contextlib.contextmanager
def start(checkpoints, target, **options):
    with Engine(
        target,
        env={"VLLM_ADAPTIVE_VERIFICATION_PROFILE_CONTEXT_LEN": "16"},
        speculative_config=checkpoints.speculation(
            "dspark", target, enable_adaptive_verification=True
        ),
        max_num_seqs=6,
        max_num_batched_tokens=256,
        **options,
    ) as engine:
        engine.watch()
        for step in (make_rows_costly, watch_budgets, probe.watch_dispatch):
            engine.on_workers(step)
        yield engine


@pytest.fixture(
    scope="module", params=["CUSTOM", pytest.param("FLASH_ATTN", marks=pytest.mark.nightly)]
)
def engine(checkpoints, request):
    with start(checkpoints, checkpoints.target("qwen3"), attention_backend=request.param) as engine:
        yield engine


def test_text_equals_the_fixed_length_run(checkpoints, eager_run, prompts, engine):
    target = checkpoints.target("qwen3")
    expected, expected_drafts = eager_run(target, "dspark")
    answers = engine.tokens(prompts)
    assert_greedy(checkpoints.models[target], prompts, answers, EXACT)
    assert answers == expected or not EXACT
    drafts = engine.drafts()
    shared = drafts.keys() & expected_drafts.keys()
    assert_same_drafts(*({c: d[c] for c in shared} for d in (drafts, expected_drafts)), EXACT)
    # The host takes the budget to be spread evenly, so these steps would show its lengths.
    budgets = engine.on_workers(take_budgets)[0]
    assert any(np.ptp(budget) > 1 for budget in budgets), budgets
    assert {mode for mode, *_ in engine.on_workers(probe.take_steps)[0][1:]} == {"FULL"}
    ((captured, planned),) = engine.on_workers(probe.captured_and_planned)
    assert captured == planned


def test_chosen_logprobs_follow_the_rows_that_are_verified(engine, prompts):
    chosen = [[3 + request, 300] for request in range(len(prompts))]
    params = [greedy(logprobs=2, logprob_token_ids=ids) for ids in chosen]
    results = engine.generate(prompts, params)
    assert any(np.ptp(budget) > 1 for budget in engine.on_workers(take_budgets)[0])
    for ids, (answer,) in zip(chosen, (result.outputs for result in results), strict=True):
        expected = [{token, *ids} for token in answer.token_ids]
        assert [set(entry) for entry in answer.logprobs] == expected


def test_placeholders_get_no_budget(engine):
    prompts = random_prompts([129], seed=7)
    engine.tokens(prompts, greedy(1))
    engine.on_workers(take_budgets)
    engine.on_workers(probe.take_steps)
    engine.tokens(prompts, greedy(2))
    assert engine.on_workers(probe.take_steps)[0][0][3] == [4]
    assert engine.on_workers(take_budgets)[0][0] == [0]


@pytest.mark.software_npu
def test_it_adds_vllms_read_and_one_for_fused_attention(engine):
    from tools.bench.steps import measure

    backend = engine.call(lambda llm: llm.llm_engine.vllm_config.attention_config.backend)
    step = engine.call(measure, 4)
    assert step["blocking_reads"] == (1 if backend and backend.name == "FLASH_ATTN" else 3)
    assert step["idle_reads"] == 0


@pytest.mark.nightly
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("qwen3", {"tensor_parallel_size": 2}),
        ("qwen3", {"num_gpu_blocks_override": 6}),
        ("qwen3_moe", {"data_parallel_size": 2, "enable_expert_parallel": True}),
    ],
    ids=["tp2", "preemption", "dp2"],
)
def test_with_several_cards_or_too_few_blocks(checkpoints, prompts, kind, options):
    target = checkpoints.target(kind)
    prompts = prompts + random_prompts([120] * 3)
    with start(checkpoints, target, **options) as engine:
        assert_greedy(checkpoints.models[target], prompts, engine.tokens(prompts), EXACT)
        assert any(np.ptp(budget) > 1 for budget in engine.on_workers(take_budgets)[0])
        models = checkpoints.models[checkpoints.draft("dspark", target)], checkpoints.models[target]
        assert worst_draft_error(*models, engine.drafts()) < tolerance(EXACT)
