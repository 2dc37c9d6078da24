"""Thin models, as configurations alone: what a step costs does not depend on its weights."""

import json
from pathlib import Path
from typing import Any

DRAFT_LAYERS = 5
DRAFT_TOKENS = 8
QWEN3_VOCABULARY = 151_936
THIN = dict(
    hidden_size=128,
    intermediate_size=128,
    num_attention_heads=2,
    num_key_value_heads=1,
    head_dim=128,
    hidden_act="silu",
    rms_norm_eps=1e-6,
    rope_theta=1e6,
    max_position_embeddings=262_144,
    tie_word_embeddings=False,
    dtype="bfloat16",
)
EXPERTS = dict(num_experts_per_tok=8, moe_intermediate_size=64, norm_topk_prob=True)
LATENT = EXPERTS | dict(
    hidden_size=256,  # With less, the official plugin would not use its gating operator.
    num_key_value_heads=2,
    head_dim=64,
    q_lora_rank=128,
    n_routed_experts=32,
    first_k_dense_replace=1,
    scoring_func="sigmoid",
    topk_method="noaux_tc",
    num_nextn_predict_layers=1,
)
TARGETS = {
    "dense": dict(model_type="qwen3", architectures=["Qwen3ForCausalLM"]),
    "MoE": dict(
        EXPERTS, model_type="qwen3_moe", architectures=["Qwen3MoeForCausalLM"], num_experts=16
    ),
    "hybrid": dict(
        model_type="qwen3_5_text",
        architectures=["Qwen3_5ForCausalLM"],
        linear_num_key_heads=1,
        linear_num_value_heads=3,
        linear_key_head_dim=32,
        linear_value_head_dim=32,
        mamba_ssm_dtype="float32",
        mtp_num_hidden_layers=1,
    ),
    "MLA": dict(LATENT, model_type="deepseek_v3", architectures=["DeepseekV3ForCausalLM"]),
    "sparse": dict(
        LATENT,
        model_type="deepseek_v32",
        architectures=["DeepseekV32ForCausalLM"],
        index_n_heads=2,
        index_topk=16,
    ),
    "V4": dict(
        model_type="deepseek_v4",
        architectures=["DeepseekV4ForCausalLM"],
        compress_ratios=[0, 128, *[4] * 6],  # So that the usual layer is of the costliest kind.
        head_dim=512,
        q_lora_rank=128,
        o_groups=2,
        o_lora_rank=64,
        index_n_heads=16,
        index_topk=16,
        n_routed_experts=32,
        moe_intermediate_size=64,
        num_hash_layers=1,
        topk_method="noaux_tc",
        rope_scaling=dict(type="yarn", factor=4, original_max_position_embeddings=65536),
    ),
}
STATIC = "W8A8"
DYNAMIC = "W8A8_DYNAMIC"
W4A8 = "W4A8_DYNAMIC"
# The model, the type of its attention and that of the rest, as in ModelSlim's recipes.
RECIPES = {
    "dense-W8A8": ("dense", DYNAMIC, DYNAMIC),
    "dense-static": ("dense", STATIC, STATIC),
    "MoE-W8A8": ("MoE", STATIC, DYNAMIC),
    "MoE-W4A8": ("MoE", STATIC, W4A8),
    "MLA-W8A8": ("MLA", STATIC, DYNAMIC),
    "V4-W8A8": ("V4", DYNAMIC, DYNAMIC),
}
TARGETS |= {name: TARGETS[kind] for name, (kind, *_) in RECIPES.items()}
# As Kimi-K2.5 is released, only the routed experts are quantised.
TARGETS["MoE-W4A16"] = TARGETS["MoE"] | {
    "quantization_config": dict(
        quant_method="compressed-tensors",
        format="pack-quantized",
        config_groups={
            "experts": dict(
                targets=["Linear"],
                weights=dict(num_bits=4, type="int", strategy="group", group_size=32),
            )
        },
        ignore=["lm_head", "re:.*self_attn.*", "re:.*mlp.gate$"],
    )
}
TENSORS = {
    "FLOAT": ("weight",),
    STATIC: ("weight", "input_scale", "input_offset", "deq_scale", "quant_bias"),
    DYNAMIC: ("weight", "weight_scale", "weight_offset"),
    W4A8: ("weight", "weight_scale", "weight_offset", "scale_bias"),
}


def describe_v4(folder: Path, drafts: int) -> None:
    """Describes it as W8A8 under DeepSeek's own tensor names.

    The first expert speaks for all, and each draft has a head.
    """
    layers = json.loads((folder / "config.json").read_text())["num_hidden_layers"]
    linears = [f"attn.{name}" for name in ("wq_a", "wkv", "wq_b", "indexer.wq_b")]
    linears += [f"ffn.{block}.w{n}" for block in ("shared_experts", "experts.0") for n in (1, 2, 3)]
    layer = {f"{name}.{part}": DYNAMIC for name in linears for part in TENSORS[DYNAMIC]}
    layer |= {f"{name}.weight": "FLOAT" for name in ("attn.wo_b", "e_proj", "h_proj", "main_proj")}
    types = dict.fromkeys(["embed.weight", "head.weight", f"mtp.{drafts - 1}.head.weight"], "FLOAT")
    stages = [f"layers.{n}" for n in range(layers)] + [f"mtp.{n}" for n in range(drafts)]
    for stage in stages:
        types |= {f"{stage}.{name}": kind for name, kind in layer.items()}
    (folder / "quant_model_description.json").write_text(json.dumps(types))


def describe(folder: Path, recipe: str) -> None:
    """Makes the model in `folder` one of ModelSlim's. Smoothing gives its norms a bias."""
    config = json.loads((folder / "config.json").read_text())
    _, attention, rest = RECIPES[recipe]
    experts = config.get("num_experts") or config.get("n_routed_experts", 0)
    is_latent = "q_lora_rank" in config
    if is_latent:
        projections = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"]
    else:
        projections = ["q_proj", "k_proj", "v_proj", "o_proj"]
    # Only routed experts have four bits.
    blocks = dict.fromkeys(["mlp", "mlp.shared_experts"], DYNAMIC if rest == W4A8 else rest)
    blocks |= {f"mlp.experts.{n}": rest for n in range(experts)}
    linears = {f"self_attn.{name}": attention for name in projections}
    for block, kind in blocks.items():
        linears |= {f"{block}.{part}_proj": kind for part in ("gate", "up", "down")}
    linears |= dict.fromkeys(["mlp.gate", "self_attn.kv_b_proj", "shared_head.head"], "FLOAT")
    layer = {f"{name}.{part}": kind for name, kind in linears.items() for part in TENSORS[kind]}
    for norm in ("input_layernorm", "post_attention_layernorm"):
        layer |= {f"{norm}.weight": "FLOAT", f"{norm}.bias": "FLOAT"}
    types = dict.fromkeys(["model.embed_tokens.weight", "lm_head.weight"], "FLOAT")
    num_layers = config["num_hidden_layers"]
    if is_latent:
        num_layers += 1  # The MTP layer follows the last.
    for index in range(num_layers):
        types |= {f"model.layers.{index}.{name}": kind for name, kind in layer.items()}
    (folder / "quant_model_description.json").write_text(json.dumps(types | {"version": "1.0.0"}))


def _draft(method: str, layers: int, vocabulary: int) -> dict[str, Any]:
    if method == "eagle3":
        return dict(
            model_type="llama",
            architectures=["LlamaForCausalLMEagle3"],
            num_hidden_layers=1,
            draft_vocab_size=vocabulary,
        )
    num_taps = min(DRAFT_LAYERS, layers // 4)  # So that the usual layer feeds no draft.
    taps = [n * (layers - 1) // num_taps for n in range(num_taps)]
    block = dict(model_type="qwen3", num_hidden_layers=DRAFT_LAYERS, num_target_layers=layers)
    inputs = dict(mask_token_id=vocabulary - 1, target_layer_ids=taps)
    if method == "dspark":
        markov = dict(markov_rank=16, block_size=DRAFT_TOKENS)
        return block | inputs | markov | dict(architectures=["Qwen3DSparkModel"])
    return block | dict(
        architectures=["DFlashDraftModel"], block_size=DRAFT_TOKENS + 1, dflash_config=inputs
    )


def engine_options(
    folder: Path, kind: str, method: str | None, layers: int, vocabulary: int, **sizes: Any
) -> dict[str, Any]:
    """Writes a target and its draft under `folder`, and returns the arguments of vllm.LLM."""

    def write(name: str, config: dict[str, Any]) -> str:
        (folder / name).mkdir(parents=True, exist_ok=True)
        text = json.dumps(THIN | config | {"vocab_size": vocabulary})
        (folder / name / "config.json").write_text(text)
        return str(folder / name)

    draft_is_in_target = method == "mtp" or kind.startswith("V4")
    if draft_is_in_target and method == "dspark":
        sizes.update(
            dspark_target_layer_ids=[layers - 1],
            dspark_block_size=DRAFT_TOKENS,
            dspark_noise_token_id=vocabulary - 1,
            dspark_markov_rank=16,
            n_mtp_layers=3,
        )
    options = dict(
        model=write(kind, TARGETS[kind] | {"num_hidden_layers": layers} | sizes),
        load_format="dummy",
        skip_tokenizer_init=True,
        max_num_seqs=256,
        max_model_len=2048,
        max_num_batched_tokens=4096,
        disable_log_stats=True,
        use_tqdm_on_load=False,
    )
    if kind == "V4-W8A8":
        describe_v4(folder / kind, sizes.get("n_mtp_layers", 1))
    elif kind in RECIPES:
        describe(folder / kind, kind)
    if method:
        draft = None
        if not draft_is_in_target:
            width = {"hidden_size": (THIN | TARGETS[kind] | sizes)["hidden_size"]}
            draft = write(method, _draft(method, layers, vocabulary) | width)
        options["speculative_config"] = dict(
            method=method, model=draft, num_speculative_tokens=DRAFT_TOKENS
        )
    return options
