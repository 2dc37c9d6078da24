"""Drafts with latent attention, beside Kimi-K2's layers."""

import pytest
import torch

from tests.e2e import test_planned_memory
from tests.support import latent, latent_drafts, probe
from tests.support.engine import EXACT, Engine, greedy
from tests.support.latent import few_graphs
from tests.support.planning import Deployment
from tests.support.reference import (
    assert_greedy,
    random_prompts,
    tolerance,
    worst_draft_error,
)
from tests.support.routed import answers_joining
from tools.bench.steps import measure

pytestmark = pytest.mark.nightly
LONG, *SHORT = random_prompts([300, 5, 40, 1], seed=3)
# The first long one passes the token budget and is expanded, and the second shares two blocks.
PROMPTS = [SHORT[0], LONG, *SHORT[1:], LONG[:280]]
GRAPHS = few_graphs("FULL_AND_PIECEWISE")


def flip_causality(worker):
    is_causal = worker.model_runner.speculator._group_causal
    for group in is_causal:
        is_causal[group] = not is_causal[group]


def drop_windows(worker):
    for layer in worker.model_runner.speculator.model.model.layers:
        layer.self_attn.attn.impl.reach = None


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("eagle3", {}),
        ("dspark", {}),
        ("dflash", {}),
        ("eagle3-normed", dict(tensor_parallel_size=2)),
        ("dspark-causal", dict(tensor_parallel_size=2)),
    ],
    ids=["eagle3", "dspark", "dflash", "eagle3-normed-tp2", "dspark-causal-tp2"],
)
def test_draft_logits_in_graphs(checkpoints, kind, options):
    target = latent.write(checkpoints, "kimi")
    config, reference = latent_drafts.speculation(checkpoints, kind, target)
    with Engine(target, speculative_config=config, **GRAPHS, **options) as engine:
        engine.watch()
        answers, cached = answers_joining(engine, PROMPTS, greedy(6))
        drafts = engine.drafts()
        captured, planned = engine.on_workers(probe.captured_and_planned)[0]
        if EXACT and not options:
            assert engine.call(measure, 2)["blocking_reads"] == 1
    model = checkpoints.models[target]
    assert_greedy(model, PROMPTS, answers, EXACT)
    assert cached >= 128 and captured == planned and captured[1]
    print(error := worst_draft_error(reference, model, drafts))
    assert error < tolerance(EXACT)


def test_a_wrong_mask_shows_in_an_eager_drafts_logits(checkpoints):
    target = latent.write(checkpoints, "kimi")
    config, reference = latent_drafts.speculation(checkpoints, "dflash", target)
    with Engine(target, speculative_config=config, enforce_eager=True) as engine:
        engine.watch()

        def error():
            engine.tokens(SHORT, greedy(4))
            return worst_draft_error(reference, checkpoints.models[target], engine.drafts())

        assert error() < tolerance(EXACT)
        engine.on_workers(flip_causality)
        assert error() > tolerance(False)
        engine.on_workers(flip_causality)
        engine.on_workers(drop_windows)
        assert error() > tolerance(False)


@torch.no_grad()
def test_dflash2_drafts_what_its_selector_does(checkpoints):
    target = latent.write(checkpoints, "kimi")
    model = checkpoints.models[target]
    config, reference = latent_drafts.speculation(checkpoints, "dflash2", target)
    config["draft_sample_method"] = "greedy"
    with Engine(target, speculative_config=config, **GRAPHS) as engine:
        engine.watch()
        assert_greedy(model, SHORT, engine.tokens(SHORT, greedy(12)), EXACT)
        drafts = engine.drafts()
    same = []
    for context, (tokens, _) in drafts.items():
        hidden = reference.hidden(model, list(context), 3)
        anchor = torch.tensor(context[-1:])
        expected, *_ = reference.backbone.propose(hidden, anchor, model.lm_head, 0)
        same.append(tokens == expected[0].tolist())
    assert same and sum(same) >= len(same) * (1 if EXACT else 0.8)


@pytest.mark.parametrize("kind", ["eagle3", "dspark"])
def test_the_plan_counts_what_an_engine_takes(checkpoints, kind):
    target = latent.write(checkpoints, "kimi", num_attention_heads=16, num_key_value_heads=16)
    config, _ = latent_drafts.speculation(checkpoints, kind, target)
    deployment = Deployment(
        target,
        speculative_config=config,
        max_num_batched_tokens=2048,
        compilation_config={"decode_cudagraph_capture_request_sizes": [8]},
    )
    test_planned_memory.assert_as_the_manual_says(test_planned_memory.compare(deployment))
