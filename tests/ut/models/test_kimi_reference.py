"""Our references for Kimi-K3 and its tower, against Moonshot's own model on the same files."""

import json
import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.support import kimi, moonshot, moonvit
from tests.support.reference import random_prompts

# A folder with the .py files of moonshotai/Kimi-K3, whose licence keeps them out of this project.
CODE = os.environ.get("KIMI_K3_CODE")
pytestmark = pytest.mark.skipif(not CODE, reason="set KIMI_K3_CODE to Moonshot's model files")


@pytest.fixture(scope="module")
def published():
    with moonshot.modules(CODE) as modules, torch.no_grad():
        yield modules


def saved(folder, prefix):
    tensors = load_file(Path(folder, "model.safetensors"))
    return {n.removeprefix(prefix): t for n, t in tensors.items() if n.startswith(prefix)}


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
    print("FIGURES", error.item())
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
    print("FIGURES", error := (ours - expected).abs().max())
    assert error < 1e-4
