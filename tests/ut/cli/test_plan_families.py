"""The manual's commands for the dense, hybrid and multimodal families, through `plan`."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.support import media
from tests.support.manual import serve_commands
from tests.support.planning import run_plan, write_config

COMMANDS = (
    serve_commands("Qwen3, Llama and their like")
    | serve_commands("Hybrids")
    | serve_commands("Images and video")
    | serve_commands("Settings in config.json")
)

# transformers' defaults are the published sizes, but for these.
QWEN3_8B = dict(intermediate_size=12288, num_hidden_layers=36, num_key_value_heads=8)
QWEN3_30B = dict(num_hidden_layers=48, head_dim=128, norm_topk_prob=True)
TEXT_MODELS = {
    "Qwen/Qwen3-8B": ("qwen3", QWEN3_8B | dict(max_position_embeddings=40960)),
    "Qwen/Qwen3-32B": (
        "qwen3",
        dict(
            hidden_size=5120,
            intermediate_size=25600,
            num_hidden_layers=64,
            num_attention_heads=64,
            num_key_value_heads=8,
            max_position_embeddings=40960,
        ),
    ),
    "Qwen/Qwen3-30B-A3B": ("qwen3_moe", QWEN3_30B | dict(max_position_embeddings=40960)),
    "Qwen/Qwen2.5-7B-Instruct": (
        "qwen2",
        dict(
            vocab_size=152064,
            hidden_size=3584,
            intermediate_size=18944,
            num_hidden_layers=28,
            num_attention_heads=28,
            num_key_value_heads=4,
        ),
    ),
    "meta-llama/Llama-2-7b-chat-hf": ("llama", dict(max_position_embeddings=4096)),
    "mistralai/Mistral-7B-Instruct-v0.1": ("mistral", dict(max_position_embeddings=32768)),
    "zai-org/GLM-4-9B-0414": ("glm4", dict(max_position_embeddings=32768)),
    "microsoft/Phi-3-mini-4k-instruct": ("phi3", {}),
    "Qwen/Qwen3-Next-80B-A3B-Instruct": (
        "qwen3_next",
        dict(max_position_embeddings=262144, num_nextn_predict_layers=1),
    ),
}

MROPE = dict(rope_type="default", rope_theta=1e7, mrope_interleaved=True)
QWEN3_VL = dict(rope_parameters=MROPE | dict(mrope_section=[24, 20, 20]))
QWEN3_5 = dict(
    rope_parameters=MROPE | dict(mrope_section=[11, 11, 10], partial_rotary_factor=0.25),
    mamba_ssm_dtype="float32",
    mtp_num_hidden_layers=1,
)
MEDIA_MODELS = {
    "Qwen/Qwen3-VL-8B-Instruct": ("qwen3_vl", QWEN3_VL | QWEN3_8B),
    "Qwen/Qwen3-VL-30B-A3B-Instruct": (
        "qwen3_vl_moe",
        dict(
            **QWEN3_VL,
            **QWEN3_30B,
            num_attention_heads=32,
            num_key_value_heads=4,
            num_experts=128,
            num_experts_per_tok=8,
            moe_intermediate_size=768,
        ),
    ),
    "Qwen/Qwen3.5-27B": (
        "qwen3_5",
        dict(
            **QWEN3_5,
            hidden_size=5120,
            intermediate_size=17408,
            num_hidden_layers=64,
            num_attention_heads=24,
            linear_num_value_heads=48,
        ),
    ),
    "Qwen/Qwen3.5-35B-A3B": ("qwen3_5_moe", QWEN3_5),
}


def write_media_config(folder, kind, text):
    """Saves config.json and the processors. Returns transformers' model, on the meta device."""
    config = AutoConfig.for_model(
        kind,
        text_config=text | dict(max_position_embeddings=262144),
        tie_word_embeddings=False,
        **media.TOKEN_IDS,
    )
    config.vision_config.out_hidden_size = config.text_config.hidden_size
    if kind.startswith("qwen3_5"):
        config.vision_config.deepstack_visual_indexes = []
    with torch.device("meta"):
        model = AutoModelForImageTextToText.from_config(config)
    config.update(dict(architectures=[type(model).__name__], dtype="bfloat16"))
    config.save_pretrained(folder)
    media.save_processor(folder, patch_size=16, most_tokens=(16384, 12288))
    return model


def test_the_manual_has_a_command_for_each():
    assert COMMANDS.keys() == TEXT_MODELS.keys() | MEDIA_MODELS.keys()


@pytest.mark.parametrize("chip", ["a2", pytest.param("a3", marks=pytest.mark.nightly)])
@pytest.mark.parametrize("name", COMMANDS)
def test_the_command_fits_and_its_weights_add_up(tmp_path, name, chip):
    flags = COMMANDS[name]
    if name in MEDIA_MODELS:
        model = write_media_config(tmp_path, *MEDIA_MODELS[name])
    else:
        kind, options = TEXT_MODELS[name]
        model = write_config(tmp_path, kind, **options)
        flags = [*flags, "--skip-tokenizer-init"]
    facts = run_plan(tmp_path, "--chip", chip, *flags)
    assert isinstance(facts, dict), facts
    assert not facts["limits"]

    ranks = int(flags[flags.index("-tp") + 1]) if "-tp" in flags else 1
    even_share = 2 * model.num_parameters() / ranks / 2**30
    print(name, model.num_parameters(), facts["memory"], even_share)
    # Each rank also holds the rotary table, and the few weights that are not split.
    assert even_share <= facts["memory"]["weights_gib"] <= 1.02 * even_share
