"""The manual's commands for Flash-Next and Qwen4, at their published sizes, through `plan`."""

import json
import re

import pytest
import torch
import transformers

from tests.support import quantised, qwen4
from tests.support.manual import section, serve_commands
from tests.support.planning import flags_of, run_plan

pytestmark = pytest.mark.nightly
HEADING = "Qwen4 and Qwen3.8-Flash-Next"
COMMANDS = serve_commands(HEADING)
WHOLE = r"norm|hyper_connection|indexer|ple\.(key|value|conv)|\.gate\.|expert_gate"
ROPE = dict(
    rope_type="default",
    rope_theta=1e7,
    partial_rotary_factor=0.25,
    mrope_section=[11, 11, 10],
    mrope_interleaved=True,
)


def describe_four_bit_experts(folder, num_layers):
    layers = [f"model.language_model.layers.{index}" for index in range(num_layers)]
    described = {
        f"{layer}.mlp.experts.0.{matrix}_proj.{part}": quantised.W4A8
        for layer in (*layers, "mtp.layers.0")
        for matrix in ("gate", "up", "down")
        for part in ("weight", "weight_scale", "weight_offset", "scale_bias")
    }
    described |= {"lm_head.weight": "FLOAT", "version": "1.0.0"}
    (folder / quantised.DESCRIPTION).write_text(json.dumps(described))


def gib_of_a_rank(config, is_four_bit, tp_size, dp_size):
    """By hand, from the shapes of transformers' model."""
    with torch.device("meta"):
        model = transformers.Qwen4ExpForConditionalGeneration(config)
    total = 0
    for name, weight in model.named_parameters():
        is_routed = ".experts." in name
        size = weight.numel() * (0.5 if is_routed and is_four_bit else 2)
        if is_routed or "ngram_embedding" in name:
            size /= dp_size
        total += size if re.search(WHOLE, name) else size / tp_size
    return total / 2**30


@pytest.mark.parametrize("name", COMMANDS)
def test_the_command_fits_and_its_weights_add_up(tmp_path, name):
    sizes = qwen4.QWEN4_35B if "Qwen4" in name else qwen4.FLASH_NEXT
    config = qwen4.write_config(tmp_path, rope_parameters=dict(ROPE), **sizes)
    if "Qwen4" in name:
        qwen4.name_as_qwen4(tmp_path)
    if is_four_bit := "w4a8" in name:
        describe_four_bit_experts(tmp_path, sizes["num_hidden_layers"])
    flags = COMMANDS[name]
    facts = run_plan(tmp_path, *flags)
    assert isinstance(facts, dict), facts
    ranks = [int(flags[flags.index(flag) + 1]) if flag in flags else 1 for flag in ("-tp", "-dp")]
    expected = gib_of_a_rank(config, is_four_bit, *ranks)
    print(name, expected, facts["memory"], facts["limits"])
    # The rest is the rotary table, the streams that MTP reads, and the experts' scales.
    assert 0 <= facts["memory"]["weights_gib"] - expected < 1
    assert not facts["limits"]


def test_the_manuals_stages_hold_the_table_and_a_million_tokens(tmp_path, monkeypatch):
    """The other flags are those of the official tutorial's prefill server for long contexts."""
    qwen4.write_config(tmp_path, rope_parameters=dict(ROPE), **qwen4.FLASH_NEXT)
    describe_four_bit_experts(tmp_path, qwen4.FLASH_NEXT["num_hidden_layers"])
    partition = re.search(r"PARTITION=([\d,]+)", section("models.md", HEADING))[1]
    monkeypatch.setenv("VLLM_PP_LAYER_PARTITION", partition)
    yarn = ROPE | dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=262144)
    options = dict(
        tensor_parallel_size=2,
        pipeline_parallel_size=4,
        enable_expert_parallel=True,
        max_model_len=1_010_000,
        max_num_seqs=32,
        gpu_memory_utilization=0.95,
        enforce_eager=True,
        mamba_ssm_cache_dtype="bfloat16",
        speculative_config=dict(method="qwen3_5_mtp", num_speculative_tokens=3),
        hf_overrides={"text_config": {"rope_parameters": yarn}},
    )
    facts = run_plan(tmp_path, *flags_of(options))
    assert isinstance(facts, dict), facts
    print(facts["memory"], facts["stages"], facts["limits"])
    assert facts["memory"]["kv_cache_tokens"] > 1_010_000
