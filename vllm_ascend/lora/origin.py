"""Whether a quantised model's layers still read what an adapter was trained on.

Smoothing and rotation keep a model's results, but change each layer's inputs and outputs. The
original's adapter would still fit, and give fluent answers that are wrong.
"""

import re
from collections.abc import Iterator
from pathlib import Path

from safetensors import safe_open
from torch import Tensor
from vllm.config import ModelConfig
from vllm.transformers_utils.repo_utils import try_get_local_file

from vllm_ascend.checkpoints import description
from vllm_ascend.quantization.rotation import rotation_file

# ModelSlim and llm-compressor each save their recipe beside the weights.
RECIPES = ("*_best_practice.yaml", "recipe.yaml")
CHANGING_STEP = re.compile(
    r"type: *['\"]?\w*(smooth|awq|quarot|rotation|flatquant)|(SmoothQuant|AWQ|SpinQuant)Modifier"
)
NORM = re.compile(r"layers\.\d+\.(input|post_attention)_layernorm\.weight$")
# Smoothing multiplies a norm's weight by factors far from 1. Fine-tuning hardly moves it.
MOST_NORM_CHANGE = 0.1


def causes(model: ModelConfig, trained_on: str | None) -> Iterator[str]:
    """`trained_on` is the adapter's base_model_name_or_path."""
    if not model.quantization:
        return
    folder = _folder_of(model.model, model.revision)
    origin = _folder_of(trained_on) if trained_on else None
    if trained_on == model.model or (origin and origin == folder):
        return
    if evidence := next(_evidence(model, folder, origin), None):
        yield (
            f"The model {model.model} was smoothed or rotated, as {evidence}, so its layers read "
            "other values than its original's. Use a checkpoint that was only quantised, or merge "
            "the adapter before quantising. If it was trained on this very checkpoint, name that "
            'as "base_model_name_or_path" in its adapter_config.json.'
        )


def _evidence(model: ModelConfig, folder: Path | None, origin: Path | None) -> Iterator[str]:
    described = description.of(model)
    if rotation_file(model) or described.get("is_rot_used"):
        yield "its description says"
    if folder is None:
        return
    for recipe in (file for pattern in RECIPES for file in folder.glob(pattern)):
        if CHANGING_STEP.search(recipe.read_text(errors="replace")):
            yield f"its {recipe.name} says"
    if any(name.endswith("_layernorm.bias") for name in described):
        yield "the biases of its norms show"
    original_norms = dict(_norms(origin)) if origin else {}
    for name, weight in _norms(folder) if original_norms else ():
        original = original_norms.get(name)
        if original is None or original.shape != weight.shape:
            continue
        if (weight - original).norm() > MOST_NORM_CHANGE * original.norm():
            yield f"its {name} shows beside that of {origin}"


def _folder_of(model: str, revision: str | None = None) -> Path | None:
    """It downloads nothing."""
    config_file = try_get_local_file(model, "config.json", revision)
    return config_file.parent.resolve() if isinstance(config_file, Path) else None


def _norms(folder: Path) -> Iterator[tuple[str, Tensor]]:
    for path in folder.glob("*.safetensors"):
        with safe_open(path, framework="pt") as file:
            for name in filter(NORM.search, file.keys()):
                yield name, file.get_tensor(name).float()
