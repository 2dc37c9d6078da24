"""DeepSeek-V4 against transformers, and its two drafts against our references."""

import numpy as np
import pytest
import torch

from tests.e2e import test_adaptive, test_endurance, test_planned_memory
from tests.support import deepseek_v4, planted, probe
from tests.support.engine import EXACT, Engine, greedy
from tests.support.indexers import choices_in_prefill
from tests.support.latent import assert_one_key_fewer_would_show, few_graphs
from tests.support.noise import MOST_EXCESS, Judge
from tests.support.planning import Deployment
from tests.support.quantiles import assert_as_close_as_transformers
from tests.support.reference import (
    assert_greedy,
    random_prompts,
    tolerance,
    worst_draft_error,
)
from tests.support.routed import answers_joining
from tools.bench.steps import measure
from vllm_ascend.attention.deepseek_v4.kernels.keys import PHASES

nightly = pytest.mark.nightly
LONG, *SHORT = random_prompts([300, 5, 43, 1, 13], seed=3)
# The long ones pass the token budget and share 256 tokens. Others verify across a group's end.
PROMPTS = [SHORT[0], LONG, *SHORT[1:], LONG[:269]]
TP2 = dict(tensor_parallel_size=2)
DP2 = dict(data_parallel_size=2, enable_expert_parallel=True)


def assert_exact(checkpoints, target, draft, prompts, answers, drafts):
    model = checkpoints.models[target]
    assert_greedy(model, prompts, answers, EXACT)
    assert worst_draft_error(checkpoints.models[target, draft], model, drafts) < tolerance(EXACT)


@pytest.mark.parametrize(
    ("draft", "mode"),
    [
        ("mtp", "FULL_AND_PIECEWISE"),
        ("dspark", "FULL_AND_PIECEWISE"),
        pytest.param("mtp", "FULL", marks=nightly),
        pytest.param("dspark", "NONE", marks=nightly),
    ],
)
def test_the_target_and_its_draft_equal_their_references(checkpoints, draft, mode):
    target = deepseek_v4.write(checkpoints, draft)
    with Engine(
        target, speculative_config=deepseek_v4.speculation(draft), **few_graphs(mode)
    ) as engine:
        engine.watch()
        engine.on_workers(probe.watch_dispatch)
        answers, cached = answers_joining(engine, PROMPTS, greedy(8))
        drafts, steps = engine.drafts(), engine.on_workers(probe.take_steps)[0]
        accepted, drafted = (
            engine.counter(f"vllm:spec_decode_num_{kind}_tokens") for kind in ("accepted", "draft")
        )
        captured, planned = engine.on_workers(probe.captured_and_planned)[0]
        assert engine.on_workers(probe.null_blocks_are_finite) == [True]
        costs = EXACT and engine.call(measure, 2)
    assert_exact(checkpoints, target, draft, PROMPTS, answers, drafts)
    assert cached == 256 and captured == planned and 0 < accepted < drafted
    assert {step[0] for step in steps} - {"NONE"} == {m for m in ("FULL", "PIECEWISE") if m in mode}
    assert probe.pads_a_prompt_in_pieces(steps) == ("PIECEWISE" in mode)
    if EXACT:
        assert_one_key_fewer_would_show(checkpoints.models[target], PROMPTS, answers)
        assert costs["blocking_reads"] == costs["task_updates"] == 0
        if mode != "NONE":
            assert 0 < costs["draft_launches"] - probe.WATCHING_LAUNCHES <= 6


@nightly
def test_the_published_window_ratios_and_top_k(checkpoints):
    """The indexer begins to drop entries at 2,048 tokens, and a cached prefix is as long."""
    target, (long,) = deepseek_v4.write(checkpoints, short=False), random_prompts([2557])
    options = dict(max_model_len=2816, max_num_batched_tokens=1000, block_size=128)
    options.update(kv_cache_memory_bytes=1 << 28)
    options = few_graphs("FULL_AND_PIECEWISE") | options
    with Engine(target, speculative_config=deepseek_v4.speculation("mtp", 2), **options) as engine:
        engine.watch()
        answers = engine.tokens([long], greedy(6))
        later, cached = answers_joining(engine, [long[:2173]], greedy(6))
        drafts = engine.drafts()
    assert_exact(checkpoints, target, "mtp", [long, long[:2173]], answers + later, drafts)
    assert cached == 2048


@nightly
@pytest.mark.parametrize(
    ("draft", "options"),
    [
        ("mtp", DP2),
        ("dspark", DP2 | dict(enable_expert_parallel=False)),
        ("dspark", TP2),
        ("dspark", DP2 | TP2),
    ],
    ids=["mtp-dp2-ep", "dspark-dp2", "dspark-tp2", "dspark-dp2-tp2-ep"],
)
def test_ranks_of_which_one_may_idle(checkpoints, draft, options):
    target, options = (
        deepseek_v4.write(checkpoints, draft),
        options | few_graphs("FULL_AND_PIECEWISE"),
    )
    with Engine(target, speculative_config=deepseek_v4.speculation(draft), **options) as engine:
        engine.watch()
        answers = engine.tokens(PROMPTS[:2], greedy(6), ranks=[0, 0])
        answers += engine.tokens(PROMPTS[2:5], greedy(6), ranks=[1, 0, 1])
        assert_exact(checkpoints, target, draft, PROMPTS[:5], answers, engine.drafts())


@nightly
@pytest.mark.parametrize(("draft", "partition"), [("mtp", "1,1,1"), ("dspark", "1,2")])
def test_pipeline_stages(checkpoints, draft, partition):
    """No stage has every kind of cache, and the second routes a layer by its tokens' ids."""
    target = deepseek_v4.write(checkpoints, draft, num_hash_layers=2)
    with Engine(
        target,
        env={"VLLM_PP_LAYER_PARTITION": partition},
        pipeline_parallel_size=len(partition.split(",")),
        speculative_config=deepseek_v4.speculation(draft),
        block_size=32,  # As the official plugin's commands have it.
        **few_graphs("FULL_AND_PIECEWISE"),
    ) as engine:
        engine.watch()
        answers, cached = answers_joining(engine, PROMPTS, greedy(8), every=4)
        assert_exact(checkpoints, target, draft, PROMPTS, answers, engine.drafts())
        for captured, planned in engine.on_workers(probe.captured_and_planned):
            assert captured == planned
    assert cached == 256


@nightly
def test_adaptive_verification(checkpoints):
    target, prompts = deepseek_v4.write(checkpoints, "dspark"), random_prompts([5, 40, 1, 60, 17])
    with Engine(
        target,
        env={"VLLM_ADAPTIVE_VERIFICATION_PROFILE_CONTEXT_LEN": "16"},
        speculative_config=deepseek_v4.speculation("dspark", enable_adaptive_verification=True),
        max_num_seqs=6,
        max_num_batched_tokens=256,
    ) as engine:
        engine.watch()
        engine.on_workers(test_adaptive.make_rows_costly)
        engine.on_workers(test_adaptive.watch_budgets)
        answers = engine.tokens(prompts, greedy(12))
        assert_exact(checkpoints, target, "dspark", prompts, answers, engine.drafts())
        assert any(map(np.ptp, engine.on_workers(test_adaptive.take_budgets)[0]))


@nightly
def test_ngram_drafts_and_a_reload(checkpoints):
    first, second = deepseek_v4.write(checkpoints), deepseek_v4.write(checkpoints, seed=3)
    options = dict(speculative_config=dict(method="ngram", num_speculative_tokens=5))
    options["speculative_config"].update(prompt_lookup_min=1, prompt_lookup_max=3)
    with Engine(first, **options, **few_graphs("PIECEWISE")) as engine:
        engine.on_workers(lambda worker: worker.reload_weights(weights_path=second))
        assert_greedy(checkpoints.models[second], SHORT, engine.tokens(SHORT, greedy(16)), EXACT)
        assert engine.counter("vllm:spec_decode_num_draft_tokens") > 0


@nightly
def test_bf16_errs_no_more_than_twice_as_much_as_transformers(checkpoints):
    target, prompts = deepseek_v4.write(checkpoints), random_prompts([*range(5, 75, 10), 200])
    with Engine(target, dtype="bfloat16", enforce_eager=True) as engine:
        answers = engine.tokens(prompts, greedy(32))
    assert_as_close_as_transformers(checkpoints.models[target], prompts, answers)


@pytest.mark.parametrize(
    ("draft", "options"),
    [
        ("mtp", {}),
        pytest.param("dspark", {}, marks=nightly),
        pytest.param("mtp", TP2 | dict(enable_expert_parallel=True), marks=nightly),
        pytest.param("dspark", DP2 | TP2, marks=nightly),
    ],
    ids=["mtp", "dspark", "mtp-tp2-ep", "dspark-dp2-tp2-ep"],
)
def test_w8a8_in_bf16_with_graphs_and_a_draft_as_users_run_it(checkpoints, draft, options):
    """Every context is longer than the window, and than the entries that the indexer keeps."""
    target = deepseek_v4.write_w8a8(checkpoints, deepseek_v4.write(checkpoints, draft), draft)
    judge = Judge(checkpoints.models[target], torch.bfloat16)
    prompts = random_prompts(range(50, 120, 10))
    options = options | few_graphs("FULL_AND_PIECEWISE")
    speculation = deepseek_v4.speculation(draft)
    with Engine(target, dtype="bfloat16", speculative_config=speculation, **options) as engine:
        engine.watch()
        engine.on_workers(probe.watch_dispatch)
        answers = engine.tokens(prompts, greedy(16))
        assert "FULL" in {step[0] for step in engine.on_workers(probe.take_steps)[0]}
        assert judge.logprob_excess(prompts, answers) <= MOST_EXCESS
        assert judge.draft_excess(engine.drafts()) <= MOST_EXCESS
        assert judge.choice_excess(choices_in_prefill(engine, PHASES.value)) <= MOST_EXCESS

        # Neither planted fault reaches what the judge of the other one compares.
        engine.on_workers(planted.give_the_draft_other_rows_states)
        engine.tokens(prompts[:2], greedy(8))
        assert judge.draft_excess(engine.drafts()) > MOST_EXCESS
        engine.on_workers(planted.reverse_scales("indexer.wq_b"))
        assert judge.choice_excess(choices_in_prefill(engine, PHASES.value)) > MOST_EXCESS

        engine.on_workers(planted.reverse_scales("layers.1.attn.fused_wqa_wkv"))
        assert judge.logprob_excess(prompts, engine.tokens(prompts, greedy(4))) > MOST_EXCESS


@nightly
@pytest.mark.parametrize("draft", ["mtp", "dspark"])
def test_the_plan_counts_what_an_engine_takes(checkpoints, draft):
    """With many heads and rows, so that attention decides the activations."""
    deployment = Deployment(
        deepseek_v4.write(checkpoints, draft, num_attention_heads=16),
        speculative_config=deepseek_v4.speculation(draft),
        max_num_batched_tokens=2048,
        compilation_config={"decode_cudagraph_capture_request_sizes": [8]},
    )
    ratios = test_planned_memory.compare(deployment)
    test_planned_memory.assert_as_the_manual_says(ratios)
    assert ratios["activations"] < 1.1


@nightly
def test_soak(checkpoints):
    """Every page is soon one that another kind of cache has used."""
    target, outcomes = deepseek_v4.write(checkpoints), []
    options = dict(
        num_gpu_blocks_override=130, max_num_seqs=10, max_num_batched_tokens=64, max_model_len=288
    )
    with Engine(target, speculative_config=deepseek_v4.speculation("mtp"), **options) as engine:
        for seed in range(2):
            *counts, survivors = engine.call(test_endurance.churn, seed, 30)
            outcomes.append(counts)
            assert_greedy(checkpoints.models[target], *zip(*survivors, strict=True), EXACT)
        growing = random_prompts([1] * 10)  # All are let in, and then need twice the pages.
        assert_greedy(
            checkpoints.models[target], growing, engine.tokens(growing, greedy(40)), EXACT
        )
        assert engine.counter("vllm:num_preemptions") > 0
    finished, aborted = map(sum, zip(*outcomes, strict=True))
    assert finished + aborted == 60 and aborted > 0
