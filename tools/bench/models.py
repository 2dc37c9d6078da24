"""Thin models, as configurations alone: what a step costs does not depend on its weights."""

import json
from pathlib import Path
from typing import Any

DRAFT_LAYERS, DRAFT_TOKENS = 5, 8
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
    max_position_embeddings=4096,
    tie_word_embeddings=False,
    dtype="bfloat16",
)
TARGETS = {
    "dense": dict(model_type="qwen3", architectures=["Qwen3ForCausalLM"]),
    "MoE": dict(
        model_type="qwen3_moe",
        architectures=["Qwen3MoeForCausalLM"],
        num_experts=16,
        num_experts_per_tok=8,
        moe_intermediate_size=64,
        norm_topk_prob=True,
    ),
}
# The model, the type of its attention and that of the rest. As in ModelSlim's recipes for Qwen3,
# the norms have a bias.
RECIPES = {
    "dense-W8A8": ("dense", "W8A8_DYNAMIC", "W8A8_DYNAMIC"),
    "dense-static": ("dense", "W8A8", "W8A8"),
    "MoE-W8A8": ("MoE", "W8A8", "W8A8_DYNAMIC"),
}
TARGETS |= {name: TARGETS[kind] for name, (kind, *_) in RECIPES.items()}
TENSORS = {
    "W8A8": ("weight", "input_scale", "input_offset", "deq_scale", "quant_bias"),
    "W8A8_DYNAMIC": ("weight", "weight_scale", "weight_offset"),
}


def describe(folder: Path, recipe: str) -> None:
    """Makes the model in `folder` one of ModelSlim's."""
    config, (_, attention, rest) = json.loads((folder / "config.json").read_text()), RECIPES[recipe]
    blocks = [f"mlp.experts.{n}" for n in range(config.get("num_experts", 0))] or ["mlp"]
    linears = {f"self_attn.{part}_proj": attention for part in "qkvo"}
    linears |= {f"{block}.{part}_proj": rest for block in blocks for part in ("gate", "up", "down")}
    layer = {f"{name}.{part}": kind for name, kind in linears.items() for part in TENSORS[kind]}
    for norm in ("input_layernorm", "post_attention_layernorm"):
        layer |= {f"{norm}.weight": "FLOAT", f"{norm}.bias": "FLOAT"}
    layer |= {"mlp.gate.weight": "FLOAT"} if "num_experts" in config else {}
    types = dict.fromkeys(["model.embed_tokens.weight", "lm_head.weight"], "FLOAT")
    for index in range(config["num_hidden_layers"]):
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
    folder: Path, kind: str, method: str | None, layers: int, vocabulary: int
) -> dict[str, Any]:
    """Writes a target and its draft under `folder`, and returns the arguments of vllm.LLM."""

    def write(name: str, config: dict[str, Any]) -> str:
        (folder / name).mkdir(parents=True, exist_ok=True)
        text = json.dumps(THIN | config | {"vocab_size": vocabulary})
        (folder / name / "config.json").write_text(text)
        return str(folder / name)

    options = dict(
        model=write(kind, TARGETS[kind] | {"num_hidden_layers": layers}),
        load_format="dummy",
        skip_tokenizer_init=True,
        max_num_seqs=256,
        max_model_len=2048,
        max_num_batched_tokens=4096,
        disable_log_stats=True,
        use_tqdm_on_load=False,
    )
    if kind in RECIPES:
        describe(folder / kind, kind)
    if method:
        draft = write(method, _draft(method, layers, vocabulary))
        options["speculative_config"] = dict(
            method=method, model=draft, num_speculative_tokens=DRAFT_TOKENS
        )
    return options
