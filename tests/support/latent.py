"""Tiny models with latent attention. Their heads have the published sizes: the operators' own."""

import copy
import functools
import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import quantised
from tests.support.families import Rope
from tests.support.mtp_layers import add_mtp_layer, randomize_routing_bias
from tests.support.reference import assert_greedy

TOP_K = 24  # Of the indexers.
YARN = dict(
    rope_type="yarn",
    rope_theta=1e4,
    factor=40.0,
    original_max_position_embeddings=128,
    beta_fast=32.0,
    beta_slow=1.0,
    mscale=1.0,
    mscale_all_dim=1.0,
)
V2 = dict(
    num_attention_heads=2,
    num_key_value_heads=2,
    q_lora_rank=48,
    first_k_dense_replace=1,
    n_routed_experts=12,
    num_experts_per_tok=3,
    moe_intermediate_size=64,
    n_group=4,
    topk_group=2,
    routed_scaling_factor=2.5,
    max_position_embeddings=5120,
    rope_parameters=YARN,
)
ONE_GROUP = dict(n_group=1, topk_group=1)
PLAIN_ROTARY = dict(rope_parameters={"rope_type": "default", "rope_theta": 1e6})
INDEXER = dict(index_topk=TOP_K, index_n_heads=16)  # With fewer heads, many scores tie at zero.
FAMILIES = {
    "v2": ("deepseek_v2", V2 | dict(topk_method="group_limited_greedy")),
    "v2-lite": (
        "deepseek_v2",
        V2
        | ONE_GROUP
        | dict(q_lora_rank=None, routed_scaling_factor=1.0)
        | dict(rope_parameters=YARN | dict(mscale=0.707, mscale_all_dim=0.707)),
    ),
    "v3": ("deepseek_v3", V2),
    "kimi": ("deepseek_v3", V2 | ONE_GROUP | dict(rope_parameters=YARN | dict(beta_fast=1.0))),
    "glm-flash": (
        "glm4_moe_lite",
        V2 | ONE_GROUP | PLAIN_ROTARY | dict(num_attention_heads=5, num_key_value_heads=5),
    ),
    "v3.2": ("deepseek_v32", V2 | INDEXER),
    "glm-5": ("glm_moe_dsa", V2 | ONE_GROUP | PLAIN_ROTARY | INDEXER),
    "glm-5-shared": (
        "glm_moe_dsa",
        V2 | ONE_GROUP | PLAIN_ROTARY | INDEXER | dict(index_topk_pattern="FSF"),
    ),
}
ARCHITECTURES = {  # test_latent.py holds `plan` to these.
    "DeepseekV2ForCausalLM": "v2-lite",
    "DeepseekV3ForCausalLM": "v3",
    "DeepseekV32ForCausalLM": "v3.2",
    "Glm4MoeLiteForCausalLM": "glm-flash",
    "GlmMoeDsaForCausalLM": "glm-5",
}
# ModelSlim's lab_practice: the recipe of V3.2 and Kimi-K2. GLM-5's adds the indexer's query.
RECIPE = {r"kv_b_proj|indexer|mlp\.gate$": "FLOAT", "self_attn": "W8A8", "mlp": "W8A8_DYNAMIC"}
GLM_RECIPE = {"wq_b": "W8A8"} | RECIPE
WITH_MTP = ("v3", "glm-flash", "v3.2", "glm-5")


@functools.cache
def write(checkpoints, case, **overrides):
    """Returns the folder. The reference of an MTP layer is `checkpoints.models[folder, "mtp"]`."""
    kind, options = FAMILIES[case]
    options = options | dict(num_mtp_layers=1) | overrides
    options["rope_parameters"] = Rope(options["rope_parameters"])
    folder = checkpoints.target(kind, pad_token_id=None, **options)
    model = randomize_routing_bias(checkpoints.models[folder], seed=6)
    for name, weight in model.named_parameters():
        if "q_b_proj" in name:
            weight *= 2  # Sharp attention, so that a wrong key changes the answer.
    model.save_pretrained(folder)
    if case in WITH_MTP:
        for key in ("layer_types", "mlp_layer_types"):  # The MTP layer is like the last.
            if kinds := getattr(model.config, key, None):
                setattr(model.config, f"mtp_{key}", kinds[-1:])
        checkpoints.models[folder, "mtp"] = add_mtp_layer(folder, model)
    path = Path(folder, "config.json")
    config = json.loads(path.read_text())
    config.pop("num_mtp_layers", None)
    config["num_nextn_predict_layers"] = int(case in WITH_MTP)
    if case == "kimi":
        config.update(model_type="kimi_k2", scoring_func="sigmoid", topk_method="noaux_tc")
    path.write_text(json.dumps(config))
    return folder


class Mtp(torch.nn.Module):
    """The reference of a checkpoint's MTP layer, as a module that noise.py can copy and round."""

    def __init__(self, checkpoints, folder):
        super().__init__()
        self.logits = checkpoints.models[folder, "mtp"]
        (self.layer,) = self.logits.args


def few_graphs(mode):
    """Few sizes, so that nearly every step is padded."""
    return dict(
        compilation_config={
            "cudagraph_mode": mode,
            "decode_cudagraph_capture_request_sizes": [2, 7],
            "prefill_cudagraph_capture_token_sizes": [11, 64],
        },
        max_num_seqs=7,
        max_model_len=768,
        max_num_batched_tokens=256,
    )


def assert_one_key_fewer_would_show(model, prompts, answers):
    poorer = copy.deepcopy(model)
    for indexer in (m for m in poorer.modules() if hasattr(m, "index_topk")):
        indexer.index_topk -= 1
    with pytest.raises(AssertionError):
        assert_greedy(poorer, prompts, answers, exact=True)


def add_to_description(folder, entries):
    described = Path(folder, quantised.DESCRIPTION)
    described.write_text(json.dumps(json.loads(described.read_text()) | entries))


def mark_as_c8(folder):
    """What ModelSlim 26.1's fa3_quant and online_quarot steps add for GLM-5's indexers."""
    weights = Path(folder, "quant_model_weights.safetensors")
    saved = {name: tensor.clone() for name, tensor in load_file(weights).items()}
    added = {"indexer_quant_type": "INT8_DYNAMIC"}
    for layer in range(1, 4):  # The last is MTP's.
        indexer = f"model.layers.{layer}.self_attn.indexer"
        added[f"{indexer}.quant_type"] = "QK_INT8_DYNAMIC"
        for name in (f"{indexer}.q_rot", f"{indexer}.k_rot"):
            saved[name] = torch.eye(128, dtype=torch.bfloat16).flip(0)
            added[name] = "FLOAT"
    save_file(saved, weights)
    add_to_description(folder, added)
