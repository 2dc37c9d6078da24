"""The manual's command for each latent family, at its published size, through `plan`."""

import json
import re

import pytest

from tests.support import latent, quantised
from tests.support.manual import serve_commands
from tests.support.planning import run_plan, write_config
from vllm_ascend.checkpoints.schemes import MODELSLIM, SCHEMES

COMMANDS = serve_commands("Latent attention")
YARN = dict(rope_parameters=latent.YARN | dict(original_max_position_embeddings=4096))
V3 = YARN | dict(max_position_embeddings=163840, num_nextn_predict_layers=1)
# transformers' defaults are the published sizes, but for these.
MODELS = {
    "DeepSeek-V2-Lite-Chat": (
        "deepseek_v2",
        V3
        | latent.ONE_GROUP
        | dict(hidden_size=2048, intermediate_size=10944, moe_intermediate_size=1408)
        | dict(num_hidden_layers=27, num_attention_heads=16, q_lora_rank=None)
        | dict(num_experts_per_tok=6, first_k_dense_replace=1, num_nextn_predict_layers=0),
    ),
    "GLM-4.7-Flash": ("glm4_moe_lite", dict(num_nextn_predict_layers=1, first_k_dense_replace=1)),
    "DeepSeek-V3-W8A8": ("deepseek_v3", V3),
    "DeepSeek-V3.2-W8A8": ("deepseek_v32", V3),
    "Kimi-K2-W8A8": (
        "deepseek_v3",
        V3
        | latent.ONE_GROUP
        | dict(n_routed_experts=384, num_attention_heads=64, num_key_value_heads=64)
        | dict(vocab_size=163840, first_k_dense_replace=1, num_nextn_predict_layers=0),
    ),
    "GLM-5-W8A8": ("glm_moe_dsa", dict(num_nextn_predict_layers=1)),
}
WHOLE = r"q_a_proj|kv_a_proj|indexer|norm|mlp\.gate\."  # On every rank.


def write(folder, name):
    """Only config.json and ModelSlim's description. Returns each parameter's bytes."""
    kind, options = MODELS[name]
    model = write_config(folder, kind, **options)
    recipe = latent.GLM_RECIPE if kind == "glm_moe_dsa" else latent.RECIPE
    sizes, described, layers = {}, {}, model.config.num_hidden_layers
    for saved, weight in model.named_parameters():
        layer = saved.removesuffix(".weight")
        found = (kind for pattern, kind in recipe.items() if re.search(pattern, layer))
        kind = next(found, "FLOAT") if "W8A8" in name and weight.dim() > 1 else "FLOAT"
        sizes[saved] = weight.numel() * (2 if kind == "FLOAT" else 1)
        expert = layer.replace("experts.", "experts.0.") if weight.dim() == 3 else layer
        tensors = () if kind == "FLOAT" else SCHEMES[MODELSLIM][kind].tensors
        for matrix in {expert.replace("gate_up", part) for part in ("gate", "up")}:
            described |= {f"{matrix}.{part}": kind for part in ("weight", *tensors)}
    if "W8A8" in name:  # The MTP layer is like the last, and has a head of its own.
        last, mtp = f"layers.{layers - 1}.", f"layers.{layers}."
        described |= {name.replace(last, mtp): kind for name, kind in described.items()}
        described[f"model.{mtp}shared_head.head.weight"] = "FLOAT"
        (folder / quantised.DESCRIPTION).write_text(json.dumps(described))
    return sizes


def share_of_a_rank(sizes, tp, dp):
    """By hand, from transformers' parameters. Under data parallelism the shared expert is whole."""
    total = 0
    for name, size in sizes.items():
        if ".experts." in name:
            total += size / (tp * dp)
        elif re.search(WHOLE, name) or (dp > 1 and "shared_experts" in name):
            total += size
        else:  # The absorbed form keeps a second copy of kv_b_proj.
            total += size / tp * (1 + ("kv_b_proj" in name))
    return total / 2**30


def test_the_manual_has_a_command_for_each():
    assert COMMANDS.keys() == MODELS.keys()


@pytest.mark.parametrize(
    ("name", "chip"),
    [
        pytest.param(
            name, chip, marks=[pytest.mark.nightly] * ((name, chip) != ("DeepSeek-V3.2-W8A8", "a3"))
        )
        for name in MODELS
        for chip in ("a2", "a3")
    ],
)
def test_the_command_fits_and_its_weights_add_up(tmp_path, name, chip):
    sizes, flags = write(tmp_path, name), COMMANDS[name]
    facts = run_plan(tmp_path, "--chip", chip, "--skip-tokenizer-init", *flags)
    assert isinstance(facts, dict), facts
    memory = facts["memory"]
    tp, dp = (int(flags[flags.index(flag) + 1]) if flag in flags else 1 for flag in ("-tp", "-dp"))
    print(name, chip, memory, facts["limits"], share_of_a_rank(sizes, tp, dp))
    assert memory["weights_gib"] == pytest.approx(share_of_a_rank(sizes, tp, dp), rel=0.01)
    assert not facts["limits"]


def test_an_int8_kv_b_proj_is_counted_beside_its_dequantised_copy(checkpoints):
    source = latent.write(checkpoints, "v3")

    def weight_bytes(recipe):
        facts = run_plan(quantised.modelslim(checkpoints, source, recipe), "--max-model-len", 512)
        assert isinstance(facts, dict), facts
        return facts["memory"]["weights_gib"] * 2**30

    channels = 3 * 2 * (128 + 128)  # In three layers of two heads.
    added = weight_bytes({"kv_b_proj|o_proj": quantised.DYNAMIC})
    added -= weight_bytes({"o_proj": quantised.DYNAMIC})
    assert added == pytest.approx(channels * (512 + 4), rel=0.01)
