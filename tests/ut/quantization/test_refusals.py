"""What is not W8A8, or is not what it says, is refused by name before any weights load."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import quantised
from tests.support.checkpoints import edit_config
from tests.support.planning import run_plan
from tests.support.quantised import DESCRIPTION, DYNAMIC, ROTATED, SMOOTHED, STATIC
from vllm_ascend.checkpoints.description import needed_tensors

KEYS, EXPERT = "model.layers.0.self_attn.k_proj", "model.layers.0.mlp.experts.3.up_proj"
INT8 = dict(type="int", num_bits=8, symmetric=True)
WEIGHTS, INPUTS = INT8 | dict(strategy="channel"), INT8 | dict(strategy="token", dynamic=True)


def described(source, tmp_path, changes, weights=True):
    ignored = None if weights else shutil.ignore_patterns("*.safetensors*")
    folder = shutil.copytree(source, tmp_path / "model", ignore=ignored)
    types = json.loads((folder / DESCRIPTION).read_text()) | changes
    (folder / DESCRIPTION).write_text(json.dumps({k: v for k, v in types.items() if v is not None}))
    return str(folder)


def as_dynamic(layer):
    return {f"{layer}.weight": DYNAMIC, f"{layer}.weight_scale": DYNAMIC}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({f"{EXPERT}.weight": "W4A4_DYNAMIC"}, "the type W4A4_DYNAMIC"),
        ({f"{KEYS}.weight": "W8A8_MXFP8"}, "the type W8A8_MXFP8"),
        ({"group_size": 128}, "per-group weights"),
        ({"metadata": {"quarot": {"heads_rotation": {"layers": [KEYS]}}}}, "online rotations"),
        ({"kv_cache_type": "C8", f"{KEYS}.kv_cache_scale": "C8"}, "a quantised KV cache"),
        ({"fa_quant_type": "FAKQuant"}, "quantised attention"),
        ({f"{EXPERT}.weight": STATIC}, "static experts"),
        ({f"{EXPERT}.weight": "FLOAT"}, "experts of several types"),
        ({f"{KEYS}.weight": "FLOAT"}, f"{KEYS}.weight is FLOAT, but holds I8"),
        ({f"{KEYS}.weight": None}, f"{KEYS}.weight is not described, but holds I8"),
        ({f"{KEYS}.deq_scale": None}, f"is W8A8, but {KEYS}.deq_scale is not"),
        (as_dynamic(KEYS), f"the files lack {KEYS}.weight_scale"),
        (as_dynamic("lm_head"), "lm_head.weight is W8A8_DYNAMIC, but holds BF16"),
    ],
)
def test_a_description(tmp_path, changes, cause):
    assert cause in run_plan(described(ROTATED, tmp_path, changes), "--card-gib", 61)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (as_dynamic(KEYS), "are quantised in different ways"),
        (as_dynamic("lm_head"), "A quantised lm_head is not supported"),
    ],
)
def test_what_only_the_layers_show(tmp_path, changes, cause):
    assert cause in run_plan(described(ROTATED, tmp_path, changes, weights=False), "--card-gib", 61)


def test_per_group_scales_that_are_not_declared(configure, tmp_path):
    (file,) = Path(folder := described(ROTATED, tmp_path, {})).glob("*.safetensors")
    save_file(load_file(file) | {f"{EXPERT}.weight_scale": torch.ones(64, 4)}, file)
    with pytest.raises(ValueError, match=r"is by channel, but has the shape \[64, 4\]"):
        configure(folder)


def test_a_missing_or_damaged_description(configure, target, tmp_path):
    with pytest.raises(ValueError, match=f"has no {DESCRIPTION}"):
        configure(target, quantization="ascend")
    Path(folder := described(SMOOTHED, tmp_path, {}), DESCRIPTION).write_text('{"version": ')
    with pytest.raises(ValueError, match=f"{DESCRIPTION} is damaged"):
        configure(folder)


def test_a_drafts_description(checkpoints, configure, target, tmp_path):
    speculation = checkpoints.speculation("dflash", target)
    draft = quantised.modelslim(checkpoints, speculation["model"])
    speculation["model"] = described(draft, tmp_path, {"group_size": 64})
    with pytest.raises(ValueError, match="The draft .* uses per-group weights"):
        configure(target, speculative_config=speculation)


def test_asymmetric_weights(configure):
    weights = [(f"{KEYS}.weight_offset", torch.ones(4, 1))]
    with pytest.raises(ValueError, match="Asymmetric weights"):
        list(needed_tensors(weights, configure(SMOOTHED).model_config))


@pytest.mark.parametrize(
    ("group", "settings", "cause"),
    [
        ({"weights": WEIGHTS | {"num_bits": 4}}, {}, "uses W4A8"),
        ({"input_activations": None}, {"format": "pack-quantized"}, "uses W8A16"),
        ({"weights": WEIGHTS | {"type": "float"}}, {}, "uses FP8"),
        ({"weights": INT8 | {"strategy": "group", "group_size": 32}}, {}, "per-group weights"),
        ({"weights": WEIGHTS | {"symmetric": False}}, {}, "asymmetric weights"),
        ({"input_activations": INPUTS | {"symmetric": False}}, {}, "asymmetric dynamic"),
        ({}, {"kv_cache_scheme": {"type": "float", "num_bits": 8}}, "a quantised KV cache"),
        ({}, {"format": "pack-quantized"}, "the format pack-quantized"),
        (
            {},
            {
                "transform_config": {
                    "config_groups": {
                        "u": {"type": "hadamard", "apply": [{"targets": [], "location": "input"}]}
                    }
                }
            },
            "online rotations",
        ),
    ],
)
def test_compressed_tensors(target, tmp_path, group, settings, cause):
    group = dict(targets=["Linear"], weights=WEIGHTS, input_activations=INPUTS) | group
    config = dict(quant_method="compressed-tensors", format="int-quantized", ignore=["lm_head"])
    config |= {"config_groups": {"all": group}} | settings
    folder = edit_config(target, tmp_path, quantization_config=config)
    assert cause in run_plan(folder, "--card-gib", 61)


def test_plan_counts_int8_weights(checkpoints, tmp_path):
    source = checkpoints.target(max_position_embeddings=512)
    target = quantised.modelslim(checkpoints, source)
    plain, int8 = (run_plan(m, "--card-gib", 61)["memory"]["weights_gib"] for m in (source, target))
    weights = load_file(f"{target}/quant_model_weights.safetensors").values()
    matrices = [weight for weight in weights if weight.dtype == torch.int8]
    saved = sum(matrix.numel() - 4 * len(matrix) for matrix in matrices)  # Less an fp32 scale each.
    assert (plain - int8) * 2**30 == pytest.approx(saved, rel=0.01)


def test_a_direct_reload(checkpoints, target, monkeypatch):
    monkeypatch.setenv("VLLM_RELOAD_MODE", "direct")
    assert "Unset VLLM_RELOAD_MODE" in run_plan(quantised.modelslim(checkpoints, target))


def test_an_int8_layer_that_is_too_wide_for_one_rank(tmp_path):
    folder = described(SMOOTHED, tmp_path, {}, weights=False)
    edit_config(SMOOTHED, Path(folder), intermediate_size=40_000)  # Gate and up are one layer.
    assert "gate_up_proj is 80,000 wide on a rank" in run_plan(folder, "--card-gib", 61)
    assert isinstance(run_plan(folder, "--card-gib", 61, "-tp", 2), dict)
