"""Drafts beside a quantised or rotated target, and drafts that are quantised themselves."""

import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from tests.support import quantised, trainers
from tests.support.engine import EXACT, Engine, greedy
from tests.support.quantised import DYNAMIC, ROTATED, STATIC
from tests.support.reference import assert_greedy, draft_logits, tolerance, worst_draft_error

NIGHTLY = pytest.mark.nightly


def drafts_of(target, speculation, prompts, **options):
    with Engine(target, speculative_config=speculation, max_num_seqs=2, **options) as engine:
        engine.watch()
        return engine.tokens(prompts, greedy(8)), engine.drafts()


def usual_error(draft, target, drafts):
    """The median of each draft's worst error, over the tokens that it scores."""
    errors = []
    for context, (tokens, logits) in drafts.items():
        error = torch.tensor(logits) - draft_logits(draft, target, list(context), tokens)
        errors.append(error[~error.isnan()].abs().max().item())
    print("Median error:", np.median(errors))
    return np.median(errors)


def with_the_final_norm(checkpoints, speculation, source, tmp_path):
    """As the warning at start-up advises."""
    folder = shutil.copytree(speculation["model"], tmp_path / "draft")
    weight = checkpoints.models[source].model.norm.weight
    save_file({"verifier_norm.weight": weight.clone()}, folder / "final_norm.safetensors")
    return speculation | {"model": str(folder)}


@pytest.mark.parametrize(
    ("kind", "tied", "options"),
    [
        ("dflash", True, {}),
        pytest.param("dflash", False, {"tensor_parallel_size": 2}, marks=NIGHTLY),
        pytest.param("dflash", True, {"tensor_parallel_size": 2}, marks=NIGHTLY),
        pytest.param("dspark", False, {}, marks=NIGHTLY),
        pytest.param("eagle3-reduced", False, {}, marks=NIGHTLY),
    ],
)
def test_a_rotated_target_changes_no_draft(checkpoints, prompts, tmp_path, kind, tied, options):
    # With two layers, DFlash also reads the state after the final norm.
    layers = 2 if kind == "dflash" else 3
    source = checkpoints.target("qwen3", num_hidden_layers=layers, tie_word_embeddings=tied)
    speculation = checkpoints.speculation(kind, source)
    models = checkpoints.models[speculation["model"]], checkpoints.models[source]
    if "reduced" not in kind and not tied:  # It shares the head.
        speculation = with_the_final_norm(checkpoints, speculation, source, tmp_path)
    target = quantised.rotated(checkpoints, source)
    answers, drafts = drafts_of(target, speculation, prompts, **options)
    assert_greedy(models[1], prompts, answers, EXACT)
    assert worst_draft_error(*models, drafts) < 2 * tolerance(EXACT)


@NIGHTLY
def test_beside_modelslims_own_rotation(checkpoints, prompts, tmp_path):
    source = checkpoints.target("qwen3_moe", num_hidden_layers=2)
    speculation = checkpoints.speculation("dflash", source)
    models = checkpoints.models[speculation["model"]], checkpoints.models[source]
    speculation = with_the_final_norm(checkpoints, speculation, source, tmp_path)
    options = dict(dtype="bfloat16", skip_tokenizer_init=True)
    assert usual_error(*models, drafts_of(ROTATED, speculation, prompts, **options)[1]) < 1


@pytest.mark.parametrize(
    ("kind", "rotated"),
    [
        ("dflash", False),
        pytest.param("dflash", True, marks=NIGHTLY),
        pytest.param("dspark", False, marks=NIGHTLY),
        pytest.param("eagle3", False, marks=NIGHTLY),
    ],
)
def test_a_quantised_draft_loads_by_its_own_description(
    checkpoints, prompts, tmp_path, kind, rotated
):
    source = checkpoints.target()
    target = (quantised.rotated if rotated else quantised.modelslim)(checkpoints, source)
    speculation = checkpoints.speculation(kind, source)
    types = {r"self_attn|^fc": DYNAMIC, "gate_proj|up_proj": STATIC}
    speculation["model"] = quantised.modelslim(checkpoints, speculation["model"], types)
    models = checkpoints.models[speculation["model"]], checkpoints.models[target]
    if rotated:
        speculation = with_the_final_norm(checkpoints, speculation, source, tmp_path)
    assert usual_error(*models, drafts_of(target, speculation, prompts, dtype="float16")[1]) < 0.6


@NIGHTLY
def test_a_qwen3_eagle3_draft_with_int8_attention(checkpoints, prompts, tmp_path):
    target = checkpoints.target(num_hidden_layers=9)
    source = tmp_path / "draft"
    checkpoints.models[str(source)] = trainers.deepspec_eagle3(source, checkpoints.models[target])
    draft = quantised.modelslim(checkpoints, str(source), {"self_attn": DYNAMIC})
    speculation = dict(method="eagle3", model=draft, draft_sample_method="probabilistic")
    _, drafts = drafts_of(target, speculation, prompts, dtype="float16", enforce_eager=True)
    assert usual_error(checkpoints.models[draft], checkpoints.models[target], drafts) < 0.6


@NIGHTLY
@pytest.mark.parametrize("kind", ["dflash", "dspark", "eagle3"])
def test_a_plain_draft_stays_plain(checkpoints, prompts, kind):
    source = checkpoints.target()
    target, speculation = (
        quantised.modelslim(checkpoints, source),
        checkpoints.speculation(kind, source),
    )
    models = checkpoints.models[speculation["model"]], checkpoints.models[target]
    assert usual_error(*models, drafts_of(target, speculation, prompts, dtype="float16")[1]) < 0.4
