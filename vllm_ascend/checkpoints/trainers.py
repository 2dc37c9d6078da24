"""Turns a draft, as its trainer saved it, into the one form that our draft models read.

That form is vLLM's own, with every setting where vLLM looks for it, and with:

- `eagle_aux_hidden_state_layer_ids`: the target's states in the order that `fc` takes them.
  State 0 is the embedding, and state n is the output of the n-th layer.
- `reads_final_norm`: whether the last layer's state is taken after the target's final norm.
- `aux_hidden_stream`: which of `STREAMS` a target with attention residuals gives as its states.
- `is_latent`: whether its attention is latent (MLA).
- `trained_tokens`: the K that the draft was trained for, if it says.
- `is_headless_dspark`: whether it was saved as DSpark, but runs as DFlash.
- `first_layer`: the number that vLLM gives its first layer, after the target's.
- `saved` and `saved_layer_ids`: its settings under their trainer's names.
"""

import math
import re
from typing import Any

import torch
from transformers import PreTrainedConfig
from vllm import envs

from vllm_ascend.checkpoints import Weights

Settings = dict[str, Any]

DFLASH = "DFlashDraftModel"
DFLASH2 = "DFlash2DraftModel"
DSPARK = "Qwen3DSparkModel"
LATENT_DSPARK = "K3DSparkModel"
MINIMAX_DSPARK = "DSparkMiniMaxDraftModel"
LATENT_EAGLE3 = "Eagle3DeepseekV2ForCausalLM"
LLAMA_EAGLE3 = "Eagle3LlamaForCausalLM"
QWEN3_EAGLE3 = "Eagle3Qwen3ForCausalLM"
DEEPSPEC_EAGLE3 = "Qwen3Eagle3Model"
# Domino is read only so that it can be refused by its head.
BLOCK_DRAFTS = (DFLASH, DFLASH2, DSPARK, LATENT_DSPARK, "DominoDraftModel")
EAGLE3_DRAFTS = {
    LLAMA_EAGLE3: LLAMA_EAGLE3,
    "LlamaForCausalLMEagle3": LLAMA_EAGLE3,
    QWEN3_EAGLE3: QWEN3_EAGLE3,
    DEEPSPEC_EAGLE3: QWEN3_EAGLE3,
    LATENT_EAGLE3: LATENT_EAGLE3,
    "Eagle3DeepseekV3ForCausalLM": LATENT_EAGLE3,
    "DeepseekV3ForCausalLMEagle3": LATENT_EAGLE3,
}
# After a layer: the running sum of its block, or the mixture of sums that the next layer reads.
RUNNING_SUM = "prefix"
MIXTURE = "attn_res"
STREAMS = (RUNNING_SUM, MIXTURE)
# EAGLE's authors keep the name of a plain model.
PLAIN_MODELS = {"LlamaForCausalLM": LLAMA_EAGLE3, "Qwen3ForCausalLM": QWEN3_EAGLE3}
# z-lab reads these at either level, and vLLM only inside `dflash_config`.
DFLASH_CONFIG_KEYS = (
    "mask_token_id",
    "input_embedding_scale",
    "output_multiplier",
    "final_logit_softcapping",
    "conv_kernel_size",
    "conv_group_size",
    "selector_rank",
    "selector_top_k",
)
MINIMAX_KEYS = {
    "dspark_block_size": "block_size",
    "dspark_markov_head_type": "markov_head_type",
    "dspark_noise_token_id": "mask_token_id",
    "dspark_target_layer_ids": "target_layer_ids",
}
RENAMED = {
    r"^logit_head\.": "",  # SpecForge's early checkpoints.
    r"^(markov_w[12]|gate_proj|joint_proj)\.": r"markov_head.\1.",  # NVIDIA's are flat.
    r"^confidence_proj\.": "confidence_head.proj.",
    r"^markov_head\.(gate|joint)_proj\.": "markov_head.mix.",  # vLLM takes any gate for an MLP's.
    r"_codebook\.weight$": "_codebook",  # z-lab's, before it is published.
    r"^context_proj\.": "fc.",  # These three are TorchSpec's.
    r"^context_norm\.": "hidden_norm.",
    r"^final_norm\.": "norm.",
}


def convert_config(
    config: PreTrainedConfig, method: str | None, target_layers: int, has_attention_residuals: bool
) -> None:
    """Leaves alone what no trainer that we know has saved. The last two describe the target."""
    architecture = config.architectures[0]
    saved = _settings(config)
    if architecture == "DeepSeekV4MTPModel" and method == "dspark":
        _own_dspark(config)
        return

    may_be_eagle3 = method == "eagle3" or "draft_vocab_size" in saved
    if architecture in BLOCK_DRAFTS:
        settings = _block_draft(architecture, saved, target_layers)
    elif architecture == MINIMAX_DSPARK:
        saved = {usual: saved[key] for key, usual in MINIMAX_KEYS.items() if key in saved} | saved
        settings = _block_draft(DSPARK, saved, target_layers) | _minimax_layers(saved)
    elif architecture in EAGLE3_DRAFTS or (architecture in PLAIN_MODELS and may_be_eagle3):
        settings = _eagle3_draft(architecture, saved, target_layers)
    else:
        return

    settings["aux_hidden_stream"] = _stream(architecture, saved)
    if has_attention_residuals:
        settings["reads_final_norm"] = False  # Neither stream has been through it.
    settings["is_latent"] = _is_latent(architecture, saved)
    if settings["is_latent"]:
        _as_latent(config, settings)

    dtype_name = saved.get("dtype", saved.get("torch_dtype"))
    settings["saved"] = saved
    settings["first_layer"] = target_layers
    settings["dtype"] = getattr(torch, dtype_name) if dtype_name else None
    config.update(settings)


def _stream(saved_architecture: str, saved: Settings) -> str:
    """SpecForge trains its DSpark on SGLang's states, and the others on vLLM's."""
    if "aux_hidden_stream" in saved:
        return str(saved["aux_hidden_stream"]).lower()
    if envs.is_set("VLLM_KIMI_K3_AUX_ATTN_RES_STREAM"):
        return MIXTURE if envs.VLLM_KIMI_K3_AUX_ATTN_RES_STREAM else RUNNING_SUM
    is_from_vllm = "speculators" in saved or "_torchspec_version" in saved
    return MIXTURE if saved_architecture == DSPARK and not is_from_vllm else RUNNING_SUM


def _is_latent(saved_architecture: str, saved: Settings) -> bool:
    return (
        saved_architecture == LATENT_DSPARK
        or EAGLE3_DRAFTS.get(saved_architecture) == LATENT_EAGLE3
        or str(saved.get("attention_mode")).lower() == "mla"
    )


def _as_latent(config: PreTrainedConfig, settings: Settings) -> None:
    """vLLM takes a draft for latent only by DeepSeek's type, and only without `is_causal`."""
    settings["model_type"] = "deepseek_v3"
    settings["n_routed_experts"] = 0  # That type's default is 256.
    is_causal = vars(config).pop("is_causal", None)
    if is_causal is not None and "dflash_config" in settings:
        settings["dflash_config"]["causal"] = is_causal

    # vLLM ignores YaRN's `attn_factor` in latent layers, so it joins the other gain of the angles.
    rope = dict(config.rope_parameters)
    if "attn_factor" in rope and rope.get("factor", 1) > 1:
        slope = 0.1 * math.log(rope["factor"])
        gain = (slope * rope.get("mscale", 1) + 1) * rope.pop("attn_factor")
        settings["rope_parameters"] = rope | {"mscale": (gain - 1) / slope}


def _own_dspark(config: PreTrainedConfig) -> None:
    """vLLM takes whatever DeepSeek-V4 holds under `mtp.` for an MTP layer at first."""
    layer_ids = getattr(config, "dspark_target_layer_ids", None)
    if not layer_ids:
        raise ValueError(
            f"The model {config.name_or_path} has no DSpark draft. Use the method mtp."
        )
    config.update(
        {
            "eagle_aux_hidden_state_layer_ids": [layer_id + 1 for layer_id in layer_ids],
            "reads_final_norm": False,
            "model_type": "deepseek_v4",
            "architectures": ["DSparkDraftModel"],
        }
    )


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
            for pattern, replacement in RENAMED.items():
                name = re.sub(pattern, replacement, name)
            yield name, tensor


def _settings(config: PreTrainedConfig) -> Settings:
    """Every setting that has a value, whichever section of config.json holds it."""
    top_level = config.to_dict()
    eagle_config = dict(top_level.get("eagle_config") or {})
    # This key is vLLM's too, but SpecForge and NVIDIA count it as z-lab counts its own.
    eagle_config["eagle_layer_ids"] = eagle_config.pop("eagle_aux_hidden_state_layer_ids", None)
    sections = (
        top_level,
        eagle_config,
        top_level.get("dflash_config") or {},
        top_level.get("speculators") or {},
    )
    return {
        key: value for section in sections for key, value in section.items() if value is not None
    }


def _states(saved: Settings, default: list[int]) -> Settings:
    """Trainers that ask an engine for the target's states get them in ascending order."""
    for key, offset, order in (
        ("eagle_aux_hidden_state_layer_ids", 0, sorted),  # vLLM and speculators.
        ("target_layer_ids", 1, list),  # Every other block draft, and DeepSpec's EAGLE3.
        ("eagle_layer_ids", 1, sorted),
        ("layer_ids", 0, sorted),
    ):
        if layer_ids := saved.get(key):
            if not isinstance(layer_ids, list) or any(type(i) is not int for i in layer_ids):
                raise ValueError(
                    f"The draft's target layers are {layer_ids!r}. List their numbers."
                )
            states = [layer_id + offset for layer_id in order(layer_ids)]
            return {"eagle_aux_hidden_state_layer_ids": states, "saved_layer_ids": layer_ids}
    return {"eagle_aux_hidden_state_layer_ids": default, "saved_layer_ids": default}


def _block_draft(saved_architecture: str, saved: Settings, target_layers: int) -> Settings:
    from_speculators = "speculators" in saved
    from_deepspec = "num_anchors" in saved
    from_torchspec = "_torchspec_version" in saved or saved_architecture == LATENT_DSPARK
    markov_rank = saved.get("markov_rank", 0)
    # NVIDIA's DSpark has DFlash's name.
    is_dspark = (
        saved_architecture in (DSPARK, LATENT_DSPARK)
        or markov_rank > 0
        or saved.get("projector_type") == "dspark"
    )
    sample_from_anchor = bool(saved.get("sample_from_anchor", is_dspark))

    if markov_rank:
        architecture = DSPARK
    elif saved_architecture == DFLASH2:
        architecture = DFLASH2
    else:
        architecture = DFLASH  # DeepSpec's DFlash is its DSpark without a Markov head.

    dflash_config = dict(saved.get("dflash_config", {}))
    dflash_config |= {key: saved[key] for key in DFLASH_CONFIG_KEYS if key in saved}
    dflash_config["sample_from_anchor"] = sample_from_anchor
    if from_speculators:
        # Its flag concerns windowed layers only. Unset, vLLM makes just those causal.
        dflash_config["causal"] = False if saved.get("sliding_window_non_causal", True) else None
    if saved.get("full_attention_causal") and dflash_config.get("causal") is None:
        dflash_config["causal"] = True

    trained_tokens = saved.get("block_size")
    if trained_tokens is not None and not sample_from_anchor:
        trained_tokens -= 1  # The anchor takes a row of the block, and gives no token.

    settings = _states(saved, default=_spread(saved["num_hidden_layers"], target_layers))
    settings |= {
        "architectures": [architecture],
        "is_headless_dspark": is_dspark and not markov_rank,
        "dflash_config": dflash_config,
        "sample_from_anchor": sample_from_anchor,
        # The others index transformers' `hidden_states`, whose last entry is normed.
        "reads_final_norm": not (from_speculators or from_deepspec or from_torchspec),
        "trained_tokens": trained_tokens,
    }
    if markov_rank:
        settings |= _heads(saved)
    return settings


def _minimax_layers(saved: Settings) -> Settings:
    """Its configuration has its target's class, which has experts by default."""
    return {
        "architectures": [MINIMAX_DSPARK],
        "intermediate_size": saved.get("dspark_ffn_hidden_size", saved["dense_intermediate_size"]),
        "num_local_experts": 0,
        "confidence_head_with_markov": saved.get("confidence_head_with_markov", True),
        "reads_final_norm": False,
    }


def _spread(draft_layers: int, target_layers: int) -> list[int]:
    """The states that z-lab and SpecForge read when none are named."""
    if draft_layers == 1:
        return [target_layers // 2 + 1]
    span = target_layers - 4
    gaps = draft_layers - 1
    return [round(1 + i * span / gaps) + 1 for i in range(draft_layers)]


def _heads(saved: Settings) -> Settings:
    # NVIDIA's confidence head always sees the Markov embedding.
    has_nvidia_head = saved.get("use_confidence_head", False)
    is_head_trained = has_nvidia_head or saved.get("confidence_head_alpha", 0) > 0
    return {
        "markov_rank": saved["markov_rank"],
        "markov_head_type": saved.get("markov_head_type", "vanilla").lower(),
        "enable_confidence_head": saved.get("enable_confidence_head", is_head_trained),
        "confidence_head_with_markov": saved.get("confidence_head_with_markov", has_nvidia_head),
    }


def _eagle3_draft(saved_architecture: str, saved: Settings, target_layers: int) -> Settings:
    states = _states(saved, default=sorted([2, target_layers // 2, target_layers - 3]))
    proposals = saved.get("speculators_config", {}).get("proposal_methods") or [{}]
    return states | {
        "architectures": [(EAGLE3_DRAFTS | PLAIN_MODELS)[saved_architecture]],
        "num_aux_hidden_states": len(states["saved_layer_ids"]),
        "reads_final_norm": False,
        "trained_tokens": saved.get("ttt_length", proposals[0].get("speculative_tokens")),
    }
