"""Kimi-K3's drafts, each against a reference that reads the stream it was trained on."""

import json
from pathlib import Path

import pytest

from tests.e2e.test_hybrids import assert_joining, start
from tests.support import disaggregation, kimi, kimi_views, latent_drafts, trainers
from tests.support.checkpoints import MASK
from tests.support.disaggregation import needs_mooncake  # noqa: F401
from tests.support.engine import EXACT, greedy
from tests.support.kimi_views import View
from tests.support.reference import (
    BlockDraft,
    assert_greedy,
    median_draft_error,
    random_prompts,
    tolerance,
    worst_draft_error,
)

NIGHTLY = pytest.mark.nightly
LONG, *SHORT = random_prompts([200, 30, 1], seed=3)
PROMPTS = [SHORT[0], LONG, SHORT[1], LONG[:170]]
# After the first layer of a block, after its second, and after the last layer.
LAYER_IDS = [0, 3, 4]


def specforge_dspark(folder, target, layer_ids=LAYER_IDS):
    """As RadixArk's, which says nothing of its stream."""
    draft, tensors = trainers.block_draft(layer_ids, "vanilla", normed=False)
    options = dict(mask_token_id=MASK, target_layer_ids=layer_ids, projector_type="dspark")
    config = trainers.qwen3("DSparkDraftModel", block_size=3, dflash_config=options)
    trainers.save(folder, config | dict(markov_rank=trainers.RANK), tensors)
    return draft


def dflash(folder, target, **settings):
    model = trainers.zlab(folder, target, LAYER_IDS)
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | dict(dflash_config=settings)))
    return BlockDraft(model, LAYER_IDS, normed=False)


def eagle3(folder, target):
    model, config = trainers._eagle3(target, [layer + 1 for layer in LAYER_IDS])
    options = dict(eagle_aux_hidden_state_layer_ids=LAYER_IDS)
    config.update(architectures=["LlamaForCausalLMEagle3"], eagle_config=options)
    trainers.save(folder, config, trainers._tensors(model))
    return model


# How each is written, and whether it reads the mixtures.
DRAFTS = {
    "latent-dspark": (lambda *given: latent_drafts.dspark(*given, LAYER_IDS), False),
    "latent-eagle3": (lambda *given: latent_drafts.eagle3(*given, LAYER_IDS), False),
    "latent-dflash": (lambda *given: latent_drafts.dflash(*given, [0, 3]), False),
    "specforge-dspark": (specforge_dspark, True),
    # The first of two pipeline stages ends with layer 2.
    "specforge-dspark-between-stages": (lambda *given: specforge_dspark(*given, [0, 2, 4]), True),
    "dflash-attn-res": (lambda *given: dflash(*given, aux_hidden_stream="attn_res"), True),
    "dflash": (dflash, False),
    "speculators-dspark": (
        lambda *given: trainers.speculators_block(*given, "dspark", states=(1, 4), markov_rank=16),
        False,
    ),
    "eagle3": (eagle3, False),
}


def watch_compiles(worker):
    """vLLM only logs an earlier stage's error, so jit_monitor_mode cannot fail a test there."""
    from vllm.utils import jit_monitor

    worker.late_kernels = []
    jit_monitor._handle_jit_event = lambda fn_name, **_: worker.late_kernels.append(fn_name)


def assert_reads_its_stream(checkpoints, folder, target, kind, is_rotated=False, **options):
    model = checkpoints.models[target]
    write, reads_mixtures = DRAFTS[kind]
    reference = write(folder, model)
    if is_rotated:
        kimi_views.add_final_norm(folder, model)
    speculation = dict(
        model=str(folder), num_speculative_tokens=3, draft_sample_method="probabilistic"
    )
    with start(target, speculation, **kimi.ENGINE_OPTIONS, **options) as engine:
        engine.on_workers(watch_compiles)
        steps, _ = assert_joining(model, engine, PROMPTS, tokens=8)
        assert not any(engine.on_workers(lambda worker: worker.late_kernels))
        drafts = dict([*engine.drafts().items()][::2])
    assert {"FULL", "PIECEWISE"} <= {mode for mode, *_ in steps}
    right = worst_draft_error(reference, View(model, reads_mixtures), drafts)
    wrong = worst_draft_error(reference, View(model, not reads_mixtures), drafts)
    print({"right": right, "wrong": wrong})
    assert right < tolerance(EXACT) and wrong > tolerance(False)


@NIGHTLY
@pytest.mark.parametrize("kind", DRAFTS)
def test_a_draft_gets_the_stream_that_it_was_trained_on(checkpoints, tmp_path, kind):
    stages = dict(pipeline_parallel_size=2 if kind.endswith("stages") else 1)
    assert_reads_its_stream(checkpoints, tmp_path / "d", kimi.write(checkpoints), kind, **stages)


@NIGHTLY
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("latent-dspark", dict(tensor_parallel_size=2)),
        ("latent-dspark", dict(pipeline_parallel_size=2)),
        ("latent-eagle3", {}),
        ("specforge-dspark", {}),
    ],
    ids=["tensor", "pipeline", "latent-eagle3", "specforge-dspark"],
)
def test_beside_a_rotated_target(checkpoints, tmp_path, kind, options):
    target = kimi_views.rotated(checkpoints, kimi.write(checkpoints))
    assert_reads_its_stream(checkpoints, tmp_path / "d", target, kind, is_rotated=True, **options)


@NIGHTLY
@pytest.mark.parametrize("kind", ["latent-dspark", "specforge-dspark"])
def test_beside_a_rotated_w4a8_target_in_bf16(checkpoints, tmp_path, kind):
    target = kimi_views.rotated_w4a8(checkpoints, kimi.write(checkpoints))
    model, folder = checkpoints.models[target], tmp_path / "draft"
    write, reads_mixtures = DRAFTS[kind]
    reference = write(folder, model)
    kimi_views.add_final_norm(folder, model)
    config = dict(model=str(folder), num_speculative_tokens=3, draft_sample_method="probabilistic")
    with start(target, config, dtype="bfloat16", **kimi.ENGINE_OPTIONS) as engine:
        engine.tokens(SHORT, greedy(8))
        drafts = engine.drafts()
    right = median_draft_error(reference, View(model, reads_mixtures), drafts)
    wrong = median_draft_error(reference, View(model, not reads_mixtures), drafts)
    print({"right": right, "wrong": wrong})
    assert right < tolerance(False) < wrong


@NIGHTLY
@pytest.mark.usefixtures("needs_mooncake")
def test_a_prefill_server_in_stages_sends_a_latent_dsparks_cache(checkpoints):
    """The official tutorial's layout. Only the prefill server sees the prompts' states."""
    target = kimi.write(checkpoints)
    model = checkpoints.models[target]
    config, draft = latent_drafts.speculation(checkpoints, "dspark", target, layer_ids=LAYER_IDS)
    prefill = dict(pipeline_parallel_size=2, enforce_eager=True)
    prompts = random_prompts([129, 128, 2, 270], seed=3)
    with disaggregation.pair(
        target, prefill, speculative_config=config, **kimi.ENGINE_OPTIONS
    ) as servers:
        servers.decode.watch()
        answers = servers.tokens(prompts, greedy(6))
        drafts = servers.decode.drafts()
    assert_greedy(model, prompts, answers, EXACT)
    print(error := worst_draft_error(draft, View(model), drafts))
    assert error < tolerance(EXACT)
