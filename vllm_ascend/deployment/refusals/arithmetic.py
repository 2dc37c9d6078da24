"""Settings of config.json that change a model's arithmetic, and that vLLM's model would ignore."""

from collections.abc import Iterator
from typing import Any

from vllm.config import ModelConfig
from vllm.transformers_utils.config import iter_rope_parameters

from vllm_ascend.deployment import support

# In transformers, the other listed families rotate whole heads whatever the setting says.
PARTLY_ROTARY = (
    *("Glm4ForCausalLM", "Glm4MoeForCausalLM", "MiniMaxM2ForCausalLM"),
    *("Phi3ForCausalLM", "Qwen3NextForCausalLM", "DeepseekV4ForCausalLM"),
    *("Qwen3_5ForConditionalGeneration", "Qwen3_5MoeForConditionalGeneration"),
)
# vLLM's models of these give attention's output no bias, and all layers one window.
QWEN3 = ("Qwen3ForCausalLM", "Qwen3MoeForCausalLM")


def causes(model: ModelConfig) -> Iterator[str]:
    """The settings that cannot be served as transformers serves them, in a sentence each."""
    native = not model.using_transformers_backend()
    takes_images = model.architecture in support.MEDIA_FAMILIES
    listed = takes_images or model.architecture in support.FAMILIES
    activation = getattr(model.hf_text_config, "hidden_act", "silu")
    if model.is_moe and activation not in ("silu", "swish") and (listed or not native):
        yield (
            f"The model {model.model} sets hidden_act {activation}, and vLLM would give its "
            "experts silu. It is not supported on Ascend."
        )
    elif native and listed:
        fix = "It is not supported on Ascend." if takes_images else "Add --model-impl transformers."
        for setting in _misread_settings(model):
            yield (
                f"The model {model.model} sets {setting}, which vLLM's own model does not compute "
                f"as transformers does. {fix}"
            )
    for rope in iter_rope_parameters(model.hf_text_config):
        if (reach := _reach(model, rope, native)) and model.max_model_len > reach:
            yield (
                f"The model {model.model} has rope_type {rope['rope_type']}, which is served as "
                f"transformers serves it only up to {reach} tokens. Add --max-model-len {reach}."
            )


def _misread_settings(model: ModelConfig) -> Iterator[str]:
    text = model.hf_text_config
    if text.hidden_act != "silu":
        yield f"hidden_act {text.hidden_act}"
    if model.architecture in QWEN3:
        if getattr(text, "attention_bias", False):
            yield "attention_bias"
        window, kinds = model.get_sliding_window(), getattr(text, "layer_types", None) or ()
        if window and window < model.max_model_len and len(set(kinds)) > 1:
            yield "a sliding_window for some layers only (layer_types, max_window_layers)"
    for rope in iter_rope_parameters(text):
        yield from _misread_rope_settings(model, rope)


def _misread_rope_settings(model: ModelConfig, rope: dict[str, Any]) -> Iterator[str]:
    kind = rope.get("rope_type")
    partial = rope.get("partial_rotary_factor", 1) != 1 and kind != "proportional"
    if partial and model.architecture not in PARTLY_ROTARY:
        yield "partial_rotary_factor"
    if kind == "yarn" and rope.get("factor") is None:
        yield "yarn without a factor"
    if kind == "longrope":
        longest = model.hf_text_config.max_position_embeddings
        if rope.get("factor") not in (None, longest / rope["original_max_position_embeddings"]):
            yield "longrope's factor"
        scales = ("attention_factor", "short_mscale", "long_mscale")
        yield from (f"longrope's {key}" for key in scales if rope.get(key) is not None)


def _reach(model: ModelConfig, rope: dict[str, Any], native: bool) -> int | None:
    """The length beyond which vLLM's rotary table ends, or differs from transformers'."""
    kind, original = rope.get("rope_type"), rope.get("original_max_position_embeddings")
    if kind == "dynamic" and "alpha" not in rope:  # Further on, each length has its own base.
        return getattr(model.hf_text_config, "max_position_embeddings", None)
    if kind == "yarn" and native and original and rope.get("factor"):
        return int(original * rope["factor"])
    # A longer limit gives short requests the long factors too. Only the user may choose that.
    if kind == "longrope" and model.original_max_model_len in (None, -1):
        return original
    return None
