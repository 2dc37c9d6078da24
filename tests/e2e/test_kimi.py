"""Kimi-Linear against transformers, and Kimi-K3 against a reference built around that."""

import pytest

from tests.e2e.test_hybrids import assert_drafts, assert_joining, start
from tests.support import kimi, probe, routed
from tests.support.reference import random_prompts
from tools.bench.steps import measure

NIGHTLY = pytest.mark.nightly


@pytest.fixture(scope="module")
def k3(checkpoints):
    """K3 with a DFlash draft, and too few blocks for all its requests to grow."""
    target = kimi.write(checkpoints)
    speculation, reference = routed.speculation(checkpoints, "dflash", target)
    with start(target, speculation, **kimi.ENGINE_OPTIONS) as engine:
        yield checkpoints.models[target], reference, engine


def test_k3_with_requests_joining_and_crossing_blocks(k3):
    model, reference, engine = k3
    steps, _ = assert_joining(model, engine, random_prompts([120, 1, 250, 40, 3]))
    assert_drafts(reference, model, engine)
    assert any(mode == "FULL" and real < padded for mode, real, padded, _ in steps)
    assert probe.pads_a_prompt_in_pieces(steps, verify_len=4)
    assert any(mode == "PIECEWISE" and max(rows) > 64 for mode, *_, rows in steps)


@pytest.mark.software_npu
def test_a_step_reads_once_and_updates_no_task_for_kda(k3):
    step = k3[2].call(measure, 2)
    latent_layers, draft_layers = len(kimi.KDA["full_attn_layers"]), 2
    assert (step["blocking_reads"], step["task_updates"]) == (1, latent_layers + draft_layers)


@NIGHTLY
def test_kimi_linear_with_ngram_and_prefix_hits(checkpoints):
    target = kimi.write(checkpoints, "linear")
    shared, *others = random_prompts([260, 5, 1, 70, 9], seed=3)
    prompts = [shared + others[0], *others[1:], shared + others[-1]]
    with start(target, checkpoints.speculation("ngram", target)) as engine:
        _, cached = assert_joining(checkpoints.models[target], engine, prompts)
    assert cached
