"""The manual's commands for Kimi-Linear and Kimi-K3, at their published sizes, through `plan`."""

import json
import re

import pytest
import torch

from tests.support import kimi, moonvit, quantised, releases
from tests.support.manual import commands
from tests.support.planning import run_plan
from vllm_ascend.checkpoints.schemes import MODELSLIM, SCHEMES

LINEAR_FLAGS, K3_FLAGS, SHARDED_K3_FLAGS = (
    words[3:] for words in commands("models.md", "Kimi-Linear and Kimi-K3")
)
# Which parameters every rank holds whole.
WHOLE = r"q_a_proj|kv_a_proj|[fg]_a_proj|norm|res_proj|\.gate\.|routed_expert_"
BITS = {"FLOAT": 16, quantised.DYNAMIC: 8, quantised.W4A8: 4}


def describe(folder, text, kind, recipe):
    """Writes the configuration and any description. Returns each tensor's bytes."""
    with torch.device("meta"):
        weights = dict(kimi.published_weights(kimi.build(kind, text), first_expert_only=True))
    kimi.write_config(folder, kind, text, dtype="bfloat16")
    sizes, described = {}, {}
    for name, weight in weights.items():
        types = (type for pattern, type in recipe.items() if re.search(pattern, name))
        type = next(types, "FLOAT") if weight.dim() == 2 else "FLOAT"
        sizes[name] = weight.numel() * BITS[type] / 8
        described[f"language_model.{name}"] = type
        if type != "FLOAT":
            layer = f"language_model.{name.removesuffix('.weight')}"
            described |= {f"{layer}.{part}": type for part in SCHEMES[MODELSLIM][type].tensors}
    if recipe:
        (folder / quantised.DESCRIPTION).write_text(json.dumps(described | {"version": "1.0.0"}))
    return sizes


def share_of_a_rank(sizes, num_experts, tp, dp):
    total = 0
    for name, size in sizes.items():
        if ".experts." in name:
            total += size * num_experts / (tp * dp)
        elif re.search(WHOLE, name):
            total += size
        else:  # The absorbed form keeps a second copy of kv_b_proj.
            total += size / tp * (1 + ("kv_b_proj" in name))
    return total / 2**30


@pytest.mark.nightly
@pytest.mark.parametrize(
    ("flags", "kind", "text", "recipe"),
    [
        (LINEAR_FLAGS, "linear", kimi.PUBLISHED_LINEAR, {}),
        (K3_FLAGS, "k3", kimi.PUBLISHED_K3, kimi.RECIPE),
    ],
    ids=["linear", "k3"],
)
def test_the_command_fits_and_its_weights_add_up(tmp_path, flags, kind, text, recipe):
    sizes = describe(tmp_path, text, kind, recipe)
    tower_bytes = moonvit.describe_published(tmp_path) if kind == "k3" else 0
    facts = run_plan(tmp_path, "--chip", "a3", *flags, "--tokenizer-mode", "hf")
    assert isinstance(facts, dict), facts
    tp, dp = (int(flags[flags.index(flag) + 1]) if flag in flags else 1 for flag in ("-tp", "-dp"))
    expected = share_of_a_rank(sizes, text["num_experts"], tp, dp) + tower_bytes / 2**30
    print(kind, facts["memory"], facts["limits"], expected)
    # The sum leaves out the scales, and the buffer of the attention residuals.
    assert expected <= facts["memory"]["weights_gib"] <= 1.05 * expected
    assert not facts["limits"]


def test_tensor_parallelism_must_divide_the_kda_heads(checkpoints):
    refusal = run_plan(kimi.write(checkpoints, "linear"), "-tp", 4, "--max-model-len", 512)
    assert "the model's 6 KDA heads. Use 1 or 2." in refusal


def test_the_mxfp4_release_keeps_its_method(configure, tmp_path):
    text = kimi.K3 | dict(quantization_config=releases.MXFP4.config)
    kimi.write_config(tmp_path, "k3", text, dtype="bfloat16")
    config = configure(str(tmp_path), **kimi.ENGINE_OPTIONS)
    assert config.model_config.quantization == "compressed-tensors"


def test_a_conversion_that_kept_the_releases_config_is_modelslims(configure, tmp_path):
    text = kimi.K3 | dict(quantization_config=releases.MXFP4.config)
    describe(tmp_path, text, "k3", kimi.RECIPE)
    config = configure(str(tmp_path), **kimi.ENGINE_OPTIONS)
    assert config.quant_config.get_name() == MODELSLIM


def test_the_indexer_of_k3_1_is_refused(configure, tmp_path):
    text = kimi.K3 | dict(dsa_config=dict(dsa_layers=kimi.KDA["full_attn_layers"]))
    kimi.write_config(tmp_path, "k3-text", text, dtype="bfloat16")
    with pytest.raises(ValueError, match="an indexer beside recurrent layers"):
        configure(str(tmp_path))
