"""Turns a draft, as its trainer saved it, into the one form that our draft models read.

That form is vLLM's own, with every setting where vLLM looks for it, and with:

- `eagle_aux_hidden_state_layer_ids`: the target's states in the order that `fc` takes them.
  State 0 is the embedding, and state n is the output of the n-th layer.
- `reads_final_norm`: whether the last layer's state is taken after the target's final norm.
- `trained_tokens`: the K that the draft was trained for, if it says.
- `is_headless_dspark`: whether it was saved as DSpark, but runs as DFlash.
- `first_layer`: the number that vLLM gives its first layer, after the target's.
- `saved` and `saved_layer_ids`: its settings under their trainer's names.
"""

import re
from typing import Any

import torch
from transformers import PreTrainedConfig

from vllm_ascend.checkpoints import Weights

Settings = dict[str, Any]

DFLASH, DFLASH2, DSPARK = "DFlashDraftModel", "DFlash2DraftModel", "Qwen3DSparkModel"
LLAMA_EAGLE3, QWEN3_EAGLE3 = "Eagle3LlamaForCausalLM", "Eagle3Qwen3ForCausalLM"
DEEPSPEC_EAGLE3 = "Qwen3Eagle3Model"
# Domino is read only so that it can be refused by its head.
BLOCK_DRAFTS = (DFLASH, DFLASH2, DSPARK, "DominoDraftModel")
EAGLE3_DRAFTS = {
    LLAMA_EAGLE3: LLAMA_EAGLE3,
    "LlamaForCausalLMEagle3": LLAMA_EAGLE3,
    QWEN3_EAGLE3: QWEN3_EAGLE3,
    DEEPSPEC_EAGLE3: QWEN3_EAGLE3,
}
# EAGLE's authors keep the name of a plain model.
PLAIN_MODELS = {"LlamaForCausalLM": LLAMA_EAGLE3, "Qwen3ForCausalLM": QWEN3_EAGLE3}
# z-lab reads these at either level, and vLLM only inside `dflash_config`.
NESTED = (
    *("mask_token_id", "input_embedding_scale", "output_multiplier", "final_logit_softcapping"),
    *("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k"),
)
RENAMED = {
    r"^logit_head\.": "",  # SpecForge's early checkpoints.
    r"^(markov_w[12]|gate_proj|joint_proj)\.": r"markov_head.\1.",  # NVIDIA's are flat.
    r"^confidence_proj\.": "confidence_head.proj.",
    r"^markov_head\.(gate|joint)_proj\.": "markov_head.mix.",  # vLLM takes any gate for an MLP's.
    r"_codebook\.weight$": "_codebook",  # z-lab's, before it is published.
}


def convert_config(config: PreTrainedConfig, method: str | None, target_layers: int) -> None:
    """Leaves alone what no trainer that we know has saved."""
    name, saved = config.architectures[0], _settings(config)
    if (name, method) == ("DeepSeekV4MTPModel", "dspark"):
        return _own_dspark(config)
    if name in BLOCK_DRAFTS:
        form = _block_draft(name, saved, target_layers)
    elif name in EAGLE3_DRAFTS or (
        name in PLAIN_MODELS and (method == "eagle3" or "draft_vocab_size" in saved)
    ):
        form = _eagle3_draft(name, saved, target_layers)
    else:
        return
    dtype = saved.get("dtype", saved.get("torch_dtype"))
    form |= {"saved": saved, "first_layer": target_layers}
    config.update(form | {"dtype": dtype and getattr(torch, dtype)})


def _own_dspark(config: PreTrainedConfig) -> None:
    """vLLM takes whatever DeepSeek-V4 holds under `mtp.` for an MTP layer at first."""
    if not (layers := getattr(config, "dspark_target_layer_ids", None)):
        raise ValueError(
            f"The model {config.name_or_path} has no DSpark draft. Use the method mtp."
        )
    states = dict(eagle_aux_hidden_state_layer_ids=[n + 1 for n in layers], reads_final_norm=False)
    config.update(states | dict(model_type="deepseek_v4", architectures=["DSparkDraftModel"]))


def unused_tensors(config: PreTrainedConfig) -> list[str]:
    """Patterns for what a trainer saves and drafting does not read."""
    patterns = [r"(^|\.)t2d$", r"(^|\.)verifier_", r"^parallel_draft_heads\."]
    if config.draft_vocab_size == config.vocab_size:
        patterns.append(r"^d2t$")  # SpecForge saves its offsets even then, as zeros.
    if getattr(config, "is_headless_dspark", False):
        patterns.append(r"(^|\.)confidence_head\.")
    return patterns


def convert_tensors(tensors: Weights, config: PreTrainedConfig) -> Weights:
    unused = re.compile("|".join(unused_tensors(config)))
    for name, tensor in tensors:
        if not unused.search(name):
            for theirs, ours in RENAMED.items():
                name = re.sub(theirs, ours, name)
            yield name, tensor


def _settings(config: PreTrainedConfig) -> Settings:
    top = config.to_dict()
    eagle = dict(top.get("eagle_config") or {})
    # The same key as vLLM's, but SpecForge and NVIDIA count it as z-lab counts its own.
    eagle["eagle_layer_ids"] = eagle.pop("eagle_aux_hidden_state_layer_ids", None)
    tables = top, eagle, top.get("dflash_config") or {}, top.get("speculators") or {}
    return {key: value for table in tables for key, value in table.items() if value is not None}


def _states(saved: Settings, default: list[int]) -> Settings:
    """Trainers that ask an engine for the target's states get them in ascending order."""
    for key, first, order in (
        ("eagle_aux_hidden_state_layer_ids", 0, sorted),  # vLLM and speculators.
        ("target_layer_ids", 1, list),  # Every other block draft, and DeepSpec's EAGLE3.
        ("eagle_layer_ids", 1, sorted),
        ("layer_ids", 0, sorted),
    ):
        if ids := saved.get(key):
            if not isinstance(ids, list) or any(type(layer) is not int for layer in ids):
                raise ValueError(f"The draft's target layers are {ids!r}. List their numbers.")
            states = [layer + first for layer in order(ids)]
            return {"eagle_aux_hidden_state_layer_ids": states, "saved_layer_ids": ids}
    return {"eagle_aux_hidden_state_layer_ids": default, "saved_layer_ids": default}


def _block_draft(name: str, saved: Settings, target_layers: int) -> Settings:
    from_speculators, from_deepspec = "speculators" in saved, "num_anchors" in saved
    rank = saved.get("markov_rank", 0)
    # NVIDIA's DSpark has DFlash's name.
    is_dspark = name == DSPARK or rank > 0 or saved.get("projector_type") == "dspark"
    anchored = bool(saved.get("sample_from_anchor", is_dspark))
    options = saved.get("dflash_config", {}) | {key: saved[key] for key in NESTED if key in saved}
    options["sample_from_anchor"] = anchored
    if from_speculators:
        # Its flag concerns windowed layers only. Unset, vLLM makes just those causal.
        options["causal"] = False if saved.get("sliding_window_non_causal", True) else None
    form = _states(saved, _spread(saved["num_hidden_layers"], target_layers)) | {
        # DeepSpec's DFlash is its DSpark without a Markov head.
        "architectures": [DSPARK if rank else DFLASH2 if name == DFLASH2 else DFLASH],
        "is_headless_dspark": is_dspark and not rank,
        "dflash_config": options,
        "sample_from_anchor": anchored,
        # The others index transformers' `hidden_states`, whose last entry is normed.
        "reads_final_norm": not (from_speculators or from_deepspec),
        "trained_tokens": saved["block_size"] - (not anchored) if "block_size" in saved else None,
    }
    return form | _heads(saved) if rank else form


def _spread(draft_layers: int, target_layers: int) -> list[int]:
    """The states that z-lab and SpecForge read when none are named."""
    if draft_layers == 1:
        return [target_layers // 2 + 1]
    span, gaps = target_layers - 4, draft_layers - 1
    return [round(1 + i * span / gaps) + 1 for i in range(draft_layers)]


def _heads(saved: Settings) -> Settings:
    nvidias = saved.get("use_confidence_head", False)  # It always sees the Markov embedding.
    trained = nvidias or saved.get("confidence_head_alpha", 0) > 0
    return {
        "markov_rank": saved["markov_rank"],
        "markov_head_type": saved.get("markov_head_type", "vanilla").lower(),
        "enable_confidence_head": saved.get("enable_confidence_head", trained),
        "confidence_head_with_markov": saved.get("confidence_head_with_markov", nvidias),
    }


def _eagle3_draft(name: str, saved: Settings, target_layers: int) -> Settings:
    layers = _states(saved, sorted([2, target_layers // 2, target_layers - 3]))
    proposals = saved.get("speculators_config", {}).get("proposal_methods") or [{}]
    return layers | {
        "architectures": [(EAGLE3_DRAFTS | PLAIN_MODELS)[name]],
        "num_aux_hidden_states": len(layers["saved_layer_ids"]),
        "reads_final_norm": False,
        "trained_tokens": saved.get("ttt_length", proposals[0].get("speculative_tokens")),
    }
