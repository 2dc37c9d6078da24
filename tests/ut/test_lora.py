"""What needs no engine. tests/e2e/test_lora.py compares adapters with `peft`."""

import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import deepseek_v4, inkling, kimi, quantised
from tests.support.manual import section, serve_commands
from tests.support.planning import run_plan, write_config
from vllm_ascend.cli.plan.table import table
from vllm_ascend.lora import origin

QWEN3_8B = dict(
    intermediate_size=12288,
    num_hidden_layers=36,
    num_key_value_heads=8,
    max_position_embeddings=40960,
)


def test_the_manuals_command_and_figures(tmp_path):
    write_config(tmp_path, "qwen3", **QWEN3_8B)
    (flags,) = serve_commands("LoRA adapters").values()
    facts = run_plan(tmp_path, *flags)
    # For each unit of rank, a fused layer has an input and all its outputs for each of its parts.
    layer = 3 * (4096 + 6144) + (4096 + 4096) + 2 * (4096 + 24576) + (12288 + 4096)
    assert facts["memory"]["adapters"]["slots_gib"] * 2**30 == 4 * 32 * 36 * layer * 2
    (line,) = (line for line in table(facts).splitlines() if line.startswith("Adapters"))
    assert line in section("models.md", "LoRA adapters")
    assert facts["requests_with_graphs"] == facts["admitted_requests"]
    assert facts["streams"]["used"] <= facts["streams"]["available"]

    refusal = run_plan(tmp_path, "--enable-lora", "--max-loras", 32, "--max-lora-rank", 256)
    assert "a lower --max-loras or --max-lora-rank" in refusal


@pytest.mark.nightly
@pytest.mark.parametrize("family", [deepseek_v4, kimi, inkling], ids=lambda it: it.__name__)
def test_a_family_without_adapters_is_refused(checkpoints, family):
    flags = ["--enable-lora", "--dtype", "bfloat16", "--language-model-only"]
    refusal = run_plan(family.write(checkpoints), *flags)
    assert isinstance(refusal, str) and re.search("(Remove --|without `)enable.lora", refusal)


@pytest.fixture(scope="module")
def causes(configure):
    def causes(model, trained_on):
        return " ".join(origin.causes(configure(str(model)).model_config, trained_on))

    return causes


def test_a_rotated_or_shifted_model_takes_only_its_own_adapters(causes):
    assert "as its description says" in causes(quantised.ROTATED, "publisher/original")
    assert "as the biases of its norms show" in causes(quantised.SMOOTHED, None)
    assert not causes(quantised.SMOOTHED, f"{quantised.SMOOTHED}/")


def test_smoothing_shows_in_a_recipe_or_beside_the_original(checkpoints, target, causes, tmp_path):
    shutil.copytree(quantised.modelslim(checkpoints, target), tmp_path, dirs_exist_ok=True)
    recipe = tmp_path / "Qwen3_best_practice.yaml"
    recipe.write_text("spec:\n  process:\n  - type: linear_quant\n")
    assert not causes(tmp_path, target)

    file = Path(tmp_path, "quant_model_weights.safetensors")
    tensors = load_file(file)
    tensors["model.layers.1.input_layernorm.weight"] *= torch.linspace(0.5, 2, 128)
    save_file(tensors, file)
    assert "layers.1.input_layernorm.weight shows" in causes(tmp_path, target)

    recipe.write_text("spec:\n  process:\n  - type: iter_smooth\n")
    assert "as its Qwen3_best_practice.yaml says" in causes(tmp_path, "publisher/original")
