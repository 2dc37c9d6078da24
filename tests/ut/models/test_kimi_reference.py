"""Our references for Kimi-K3 and its tower, against Moonshot's own model on the same files."""

import json
import os
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.support import kimi, moonshot, moonvit
from tests.support.reference import random_prompts

# A folder with moonshotai/Kimi-K3's .py and .json files. Their licence keeps them out of here.
CODE = os.environ.get("KIMI_K3_CODE")
pytestmark = pytest.mark.skipif(not CODE, reason="set KIMI_K3_CODE to Moonshot's model files")


@pytest.fixture(scope="module")
def published():
    with moonshot.modules(CODE) as modules, torch.no_grad():
        yield modules


def saved(folder, prefix):
    tensors = load_file(Path(folder, "model.safetensors"))
    return {n.removeprefix(prefix): t for n, t in tensors.items() if n.startswith(prefix)}


def test_our_published_sizes_are_the_releases():
    text = json.loads(Path(CODE, "config.json").read_text())["text_config"]
    ours = {key: value for key, value in kimi.PUBLISHED_K3.items() if "_token_id" not in key}
    assert ours == {key: text[key] for key in ours}


def test_our_checkpoints_have_the_releases_tensors():
    index = json.loads(Path(CODE, "model.safetensors.index.json").read_text())
    released = {
        name.removesuffix("_packed")
        for name in index["weight_map"]
        if not re.search(r"\.experts\.[1-9]|weight_scale", name)
    }
    with torch.device("meta"):
        model = kimi.build("k3", kimi.PUBLISHED_K3)
    weights = kimi.published_weights(model, first_expert_only=True)
    _, tower = moonvit.build(is_k3=True, sizes=moonvit.K3 | dict(num_hidden_layers=27))
    assert {f"language_model.{name}" for name, _ in weights} | tower.keys() == released


def test_the_language_model(checkpoints, published):
    language, _ = published
    target = kimi.write(checkpoints)
    config = language.KimiLinearConfig(**kimi.K3, attn_implementation="eager")
    theirs = language.KimiLinearForCausalLM(config).eval()
    config._attn_implementation = "eager"
    tensors = saved(target, "language_model.")
    for name in [name for name in tensors if name.endswith("A_log")]:
        tensors[name] = tensors[name][: kimi.KDA["num_heads"]]
    theirs.load_state_dict(tensors)

    tokens = torch.tensor(random_prompts([300]))
    expected = theirs(tokens, use_cache=False).logits.log_softmax(-1)
    error = (checkpoints.models[target](tokens).logits.log_softmax(-1) - expected).abs().max()
    assert error < 2e-4


@pytest.mark.parametrize("grid", [(8, 8), (6, 26)], ids=["as learned", "resampled"])
def test_the_tower(checkpoints, published, grid):
    _, whole = published
    target = moonvit.write(checkpoints, "k3")
    settings = json.loads(Path(target, "config.json").read_text())["vision_config"]
    settings.update(text_hidden_size=moonvit.WIDTH, _attn_implementation="eager")
    vision = whole.KimiK3Config(vision_config=settings).vision_config
    vision._attn_implementation = "eager"
    tower = whole.MoonViT3dPretrainedModel(whole.VisionTowerConfig(vision)).eval()
    tower.load_state_dict(saved(target, "vision_tower."))
    projector = whole.PatchMergerMLPV2(whole.ProjectorConfig(vision))
    projector.load_state_dict(saved(target, "mm_projector."))

    patches = torch.randn(grid[0] * grid[1], 3, vision.patch_size, vision.patch_size)
    grids = torch.tensor([[1, *grid]])
    (expected,) = projector(tower(patches, grids))
    (ours,) = checkpoints.models[target, "tower"].get_image_features(patches, grids).pooler_output
    assert (ours - expected).abs().max() < 1e-4
