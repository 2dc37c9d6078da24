"""DeepSeek, Kimi-K2 and GLM on latent and sparse attention, against transformers."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.e2e import test_adaptive, test_endurance, test_planned_memory
from tests.support import latent, noise, planted, probe, quantised
from tests.support.engine import EXACT, Engine, greedy
from tests.support.indexers import choices_in_prefill
from tests.support.latent import assert_one_key_fewer_would_show, few_graphs
from tests.support.noise import MOST_EXCESS, Judge
from tests.support.planning import Deployment
from tests.support.quantiles import assert_as_close_as_transformers
from tests.support.reference import (
    assert_greedy,
    median_draft_error,
    random_prompts,
    tolerance,
    worst_draft_error,
)
from tests.support.routed import answers_joining, speculation
from tools.bench.steps import measure

nightly = pytest.mark.nightly
LONG, *SHORT = random_prompts([740, 5, 40, 1, 17], seed=3)
# The long ones pass the token budget and ten times an indexer's top-k, and share two blocks.
PROMPTS = [SHORT[0], LONG[:300], *SHORT[1:], LONG[:280]]
# The expanded form: after a cached prefix, and with more keys than one call takes.
EXPANDED = [SHORT[0], LONG, *SHORT[1:], LONG[:300] + random_prompts([200])[0]]
TP2, DP2 = dict(tensor_parallel_size=2), dict(data_parallel_size=2)
EXPERT_PARALLEL = dict(enable_expert_parallel=True)


def mtp(checkpoints, target):
    return speculation(checkpoints, "mtp", target, tokens=2)[0]


def cached_values(worker):
    """For one token, over all layers."""
    return sum(cache[0].numel() for cache in worker.model_runner.kv_caches) // 128


@pytest.mark.parametrize(
    ("case", "draft", "mode"),
    [
        ("v3", "mtp", "FULL_AND_PIECEWISE"),
        ("v3.2", "mtp", "FULL_AND_PIECEWISE"),
        ("glm-flash", "mtp", "FULL_AND_PIECEWISE"),
        pytest.param("v2-lite", "eagle3", "FULL_AND_PIECEWISE", marks=nightly),
        pytest.param("glm-5", "mtp", "FULL", marks=nightly),
        pytest.param("v2", "dspark", "NONE", marks=nightly),
        pytest.param("kimi", "dflash-window", "FULL_DECODE_ONLY", marks=nightly),
        pytest.param("v3", "ngram", "PIECEWISE", marks=nightly),
        pytest.param("v3.2", "dflash", "FULL_AND_PIECEWISE", marks=nightly),
        pytest.param("glm-5-shared", "eagle3", "FULL_AND_PIECEWISE", marks=nightly),
    ],
)
def test_a_family_and_its_draft_equal_their_references(checkpoints, case, draft, mode):
    target, prompts = latent.write(checkpoints, case), EXPANDED if case == "v3" else PROMPTS
    config, reference = speculation(checkpoints, draft, target)
    with Engine(target, speculative_config=config, **few_graphs(mode)) as engine:
        engine.watch()
        engine.on_workers(probe.watch_dispatch)
        answers, cached = answers_joining(engine, prompts, greedy(6))
        drafts, steps = engine.drafts(), engine.on_workers(probe.take_steps)[0]
        captured, planned = engine.on_workers(probe.captured_and_planned)[0]
        (values,), costs = engine.on_workers(cached_values), EXACT and engine.call(measure, 2)
    model = checkpoints.models[target]
    assert_greedy(model, prompts, answers, EXACT)
    assert cached >= 128 and captured == planned
    assert {step[0] for step in steps} - {"NONE"} == {m for m in ("FULL", "PIECEWISE") if m in mode}
    assert probe.pads_a_prompt_in_pieces(steps) == ("PIECEWISE" in mode)
    if reference is not None:
        assert worst_draft_error(reference, model, drafts) < tolerance(EXACT)

    is_sparse = hasattr(model.config, "index_topk")
    if draft == "mtp":
        assert values == 4 * (576 + 128 * is_sparse)
    if EXACT and is_sparse:
        assert_one_key_fewer_would_show(model, prompts, answers)
    if EXACT and "FULL" in mode:
        on_the_device = is_sparse and draft == "mtp"  # Other drafts have ordinary attention.
        assert costs["blocking_reads"] == (not on_the_device)
        assert (costs["task_updates"] == 0) == on_the_device


@nightly
@pytest.mark.parametrize(
    ("case", "options"),
    [
        ("v3", DP2 | EXPERT_PARALLEL),
        ("v3.2", DP2 | EXPERT_PARALLEL),
        ("v3", TP2 | dict(enable_batch_sharded_sampling=True)),
    ],
    ids=["v3-dp2", "v3.2-dp2", "v3-tp2"],
)
def test_two_ranks_of_which_one_may_idle(checkpoints, case, options):
    target = latent.write(checkpoints, case)
    config, reference = speculation(checkpoints, "mtp", target, tokens=2)
    with Engine(
        target, speculative_config=config, **few_graphs("FULL_AND_PIECEWISE"), **options
    ) as engine:
        engine.watch()
        answers = engine.tokens(PROMPTS[:2], greedy(6), ranks=[0, 0])
        answers += engine.tokens(PROMPTS[2:5], greedy(6), ranks=[1, 0, 1])
        drafts = engine.drafts()
    assert_greedy(checkpoints.models[target], PROMPTS[:5], answers, EXACT)
    assert worst_draft_error(reference, checkpoints.models[target], drafts) < tolerance(EXACT)


@pytest.mark.nightly
def test_bf16_on_two_ranks_with_graphs_and_a_draft(checkpoints):
    """First one rank idles. Then one decodes while the other prefills, in the expanded form."""
    target = latent.write(checkpoints, "v3")
    reference = noise.with_draft(checkpoints.models[target], latent.Mtp(checkpoints, target))
    judge, config = Judge(reference, torch.bfloat16), mtp(checkpoints, target)
    alone, together = random_prompts([5, 40, 1, 17]), random_prompts([9, 300, 23], seed=1)
    options = DP2 | EXPERT_PARALLEL | few_graphs("FULL_AND_PIECEWISE")
    with Engine(target, dtype="bfloat16", speculative_config=config, **options) as engine:
        engine.watch()
        engine.on_workers(probe.watch_dispatch)
        answers = engine.tokens(alone, greedy(24), ranks=[0] * len(alone))
        busy, idle = engine.on_workers(probe.take_steps)
        assert "FULL" in {step[0] for step in busy} and not idle
        assert judge.logprob_excess(alone, answers) <= MOST_EXCESS
        assert judge.draft_excess(engine.drafts()) <= MOST_EXCESS

        answers = engine.tokens(together, greedy(24), ranks=[0, 1, 1])
        assert judge.logprob_excess(together, answers) <= MOST_EXCESS
        assert judge.draft_excess(engine.drafts()) <= MOST_EXCESS

        engine.on_workers(planted.give_the_draft_other_rows_states)
        engine.tokens(alone[:2], greedy(8), ranks=[0, 0])
        assert judge.draft_excess(engine.drafts()) > MOST_EXCESS
        engine.on_workers(planted.misplace_the_second_ranks_experts)
        answers = engine.tokens(alone, greedy(8), ranks=[0] * len(alone))
        assert judge.logprob_excess(alone, answers) > MOST_EXCESS


@nightly
@pytest.mark.parametrize("case", ["v3", "v3.2"])
def test_adaptive_verification(checkpoints, case):
    target, prompts = latent.write(checkpoints, case), random_prompts([5, 40, 1, 60, 17, 4])
    with test_adaptive.start(checkpoints, target) as engine:
        assert_greedy(
            checkpoints.models[target], prompts, engine.tokens(prompts, greedy(12)), EXACT
        )
        assert any(
            np.ptp(budget) > 1 for budget in engine.on_workers(test_adaptive.take_budgets)[0]
        )


@nightly
@pytest.mark.parametrize("case", ["v2-lite", "v3", "glm-flash", "v3.2", "glm-5"])
def test_bf16_errs_no_more_than_twice_as_much_as_transformers(checkpoints, case):
    target, prompts = latent.write(checkpoints, case), random_prompts([*range(5, 75, 10), 200])
    with Engine(target, dtype="bfloat16", enforce_eager=True, max_num_batched_tokens=512) as engine:
        answers = engine.tokens(prompts, greedy(32))
    assert_as_close_as_transformers(checkpoints.models[target], prompts, answers)


@nightly
@pytest.mark.parametrize("draft", ["mtp", "dflash"])
def test_drafts_in_fp16_where_vllm_shrinks_the_residual(checkpoints, draft):
    target, prompts = latent.write(checkpoints, "v3"), random_prompts([5, 40, 17])
    config, reference = speculation(checkpoints, draft, target)
    with Engine(target, dtype="float16", speculative_config=config, enforce_eager=True) as engine:
        engine.watch()
        answers, drafts = engine.tokens(prompts, greedy(8)), engine.drafts()
    assert_greedy(checkpoints.models[target], prompts, answers, exact=False)
    print(error := median_draft_error(reference, checkpoints.models[target], drafts))
    assert error < 0.1


def fold_final_norms(folder):
    """What ModelSlim's rotation does to GLM-5's heads and states, with no turn besides."""
    path, described = (
        Path(folder, "quant_model_weights.safetensors"),
        Path(folder, quantised.DESCRIPTION),
    )
    saved = {name: tensor.clone() for name, tensor in load_file(path).items()}
    saved["rot.weight"] = saved["model.norm.weight"].diag()
    mtp = "model.layers.3.shared_head"
    for norm, head in (("model.norm", "lm_head"), (f"{mtp}.norm", f"{mtp}.head")):
        saved[f"{head}.weight"] *= saved[f"{norm}.weight"]
        saved[f"{norm}.weight"].fill_(1)
    save_file(saved, path)
    described.write_text(json.dumps(json.loads(described.read_text()) | {"is_rot_used": True}))


@pytest.mark.parametrize(
    ("case", "recipe", "dtype", "options"),
    [
        ("v3", latent.RECIPE, "float16", {}),
        ("glm-5", latent.GLM_RECIPE, "bfloat16", {}),
        pytest.param("v3.2", latent.RECIPE, "bfloat16", TP2 | EXPERT_PARALLEL, marks=nightly),
        pytest.param(
            "glm-flash", {r"self_attn|mlp.*_proj": quantised.DYNAMIC}, "float16", {}, marks=nightly
        ),
    ],
    ids=["v3", "glm-5-folded", "v3.2-ep2", "glm-flash"],
)
def test_w8a8_with_its_mtp_layer(checkpoints, case, recipe, dtype, options):
    is_sparse, rounding = case in ("glm-5", "v3.2"), getattr(torch, dtype)
    source = latent.write(checkpoints, case, **({"index_topk": 48} if is_sparse else {}))
    draft = latent.Mtp(checkpoints, source)
    target = noise.write_w8a8(checkpoints, source, draft, recipe, rounding)
    if case == "glm-5":
        fold_final_norms(target)
    judge, config = Judge(checkpoints.models[target], rounding), mtp(checkpoints, source)
    options = options | few_graphs("FULL_AND_PIECEWISE")
    with Engine(target, dtype=dtype, speculative_config=config, **options) as engine:
        engine.watch()
        # An indexer keeps every key of these, so that no swapped key adds to the noise.
        short = random_prompts([*range(5, 33, 4)] * 3)
        answers = engine.tokens(short[:7], greedy(14))
        assert judge.draft_excess(engine.drafts()) <= MOST_EXCESS  # It is the slow one.
        answers += engine.tokens(short[7:], greedy(14))
        assert judge.logprob_excess(short, answers) <= MOST_EXCESS
        if is_sparse:
            long = random_prompts(range(80, 115, 5), seed=1)
            assert judge.logprob_excess(long, engine.tokens(long, greedy(14))) <= MOST_EXCESS
            assert judge.choice_excess(choices_in_prefill(engine)) <= MOST_EXCESS
        if case == "glm-5":  # Only its recipe has an int8 layer in the indexer.
            engine.on_workers(planted.reverse_scales("indexer.wq_b"))
            assert judge.choice_excess(choices_in_prefill(engine)) > MOST_EXCESS


@nightly
def test_a_reload_reaches_the_absorbed_weights_in_a_graph(checkpoints):
    first, second = latent.write(checkpoints, "v3.2"), latent.write(checkpoints, "v3.2", seed=2)
    with Engine(first, **few_graphs("FULL_AND_PIECEWISE")) as engine:
        engine.on_workers(lambda worker: worker.reload_weights(weights_path=second))
        assert_greedy(checkpoints.models[second], SHORT, engine.tokens(SHORT, greedy(6)), EXACT)


@nightly
@pytest.mark.parametrize(
    ("case", "draft"),
    [
        *(
            (case, "mtp" if case in latent.WITH_MTP else None)
            for case in latent.ARCHITECTURES.values()
        ),
        ("v3.2", "dflash"),  # Its dense attention takes a larger workspace than the target's.
    ],
)
def test_the_plan_counts_what_an_engine_takes(checkpoints, case, draft):
    """With many heads and rows, so that attention decides the activations."""
    target = latent.write(checkpoints, case, num_attention_heads=16, num_key_value_heads=16)
    deployment = Deployment(
        target,
        speculative_config=draft and speculation(checkpoints, draft, target)[0],
        max_num_batched_tokens=2048,
        compilation_config={"decode_cudagraph_capture_request_sizes": [8]},
    )
    ratios = test_planned_memory.compare(deployment)
    test_planned_memory.assert_as_the_manual_says(ratios)
    assert ratios["activations"] < 1.1


@nightly
@pytest.mark.parametrize("case", ["v3", "v3.2"])
def test_soak(checkpoints, case):
    target, (prompt,) = latent.write(checkpoints, case), random_prompts([30], seed=99)
    config, reference = speculation(checkpoints, "mtp", target)
    model, usage, outcomes = checkpoints.models[target], [], []
    options = dict(num_gpu_blocks_override=10, max_num_batched_tokens=256)
    with Engine(target, speculative_config=config, **options) as engine:
        engine.watch()
        for seed in range(4):
            *counts, survivors = engine.call(test_endurance.churn, seed, 50)
            outcomes.append(counts)
            assert_greedy(model, *zip(*survivors, strict=True), EXACT)
            engine.drafts()
            engine.tokens([prompt], greedy(6))
            assert worst_draft_error(reference, model, engine.drafts()) < tolerance(EXACT)
            usage += engine.on_workers(test_endurance.memory)
        assert engine.counter("vllm:num_preemptions") > 0
    finished, aborted = map(sum, zip(*outcomes, strict=True))
    assert finished + aborted == 200 and aborted > 0
    (device_early, host_early), (device_late, host_late) = usage[1], usage[-1]
    assert device_late - device_early < 1 << 20 and host_late - host_early < 64 << 20
