"""Settings of config.json that change a model's arithmetic, and that vLLM's model would ignore."""

from collections.abc import Iterator
from typing import Any

from vllm.config import ModelConfig
from vllm.transformers_utils.config import iter_rope_parameters

from vllm_ascend.models.families import Family, family_of


def causes(model: ModelConfig) -> Iterator[str]:
    """The settings that cannot be served as transformers serves them, in a sentence each."""
    family = family_of(model)
    is_native = not model.using_transformers_backend()
    activation = getattr(model.hf_text_config, "hidden_act", "silu")
    served = (*family.activations, "swish") if family and is_native else ("silu", "swish")
    if model.is_moe and activation not in served and (family or not is_native):
        yield (
            f"The model {model.model} sets hidden_act {activation}, and vLLM would give its "
            "experts silu. It is not supported on Ascend."
        )
    elif family and is_native:
        fix = "It is not supported on Ascend." if family.tower else "Add --model-impl transformers."
        for setting in _misread_settings(model, family):
            yield (
                f"The model {model.model} sets {setting}, which vLLM's own model does not compute "
                f"as transformers does. {fix}"
            )
    for rope in iter_rope_parameters(model.hf_text_config):
        max_len = _max_exact_len(model, rope, is_native)
        if max_len and model.max_model_len > max_len:
            yield (
                f"The model {model.model} has rope_type {rope['rope_type']}, which is served as "
                f"transformers serves it only up to {max_len} tokens. "
                f"Add --max-model-len {max_len}."
            )


def _misread_settings(model: ModelConfig, family: Family) -> Iterator[str]:
    text_config = model.hf_text_config
    if text_config.hidden_act not in family.activations:
        yield f"hidden_act {text_config.hidden_act}"
    if family.drops_output_bias and getattr(text_config, "attention_bias", False):
        yield "attention_bias"
    if family.has_one_window:
        window = model.get_sliding_window()
        layer_types = getattr(text_config, "layer_types", None) or ()
        if window and window < model.max_model_len and len(set(layer_types)) > 1:
            yield "a sliding_window for some layers only (layer_types, max_window_layers)"
    for rope in iter_rope_parameters(text_config):
        yield from _misread_rope_settings(model, family, rope)


def _misread_rope_settings(
    model: ModelConfig, family: Family, rope: dict[str, Any]
) -> Iterator[str]:
    rope_type = rope.get("rope_type")
    is_partial = rope.get("partial_rotary_factor", 1) != 1 and rope_type != "proportional"
    if is_partial and not family.has_partial_rotary:
        yield "partial_rotary_factor"
    if rope_type == "yarn" and rope.get("factor") is None:
        yield "yarn without a factor"
    if rope_type == "longrope":
        longest = model.hf_text_config.max_position_embeddings
        if rope.get("factor") not in (None, longest / rope["original_max_position_embeddings"]):
            yield "longrope's factor"
        for key in ("attention_factor", "short_mscale", "long_mscale"):
            if rope.get(key) is not None:
                yield f"longrope's {key}"


def _max_exact_len(model: ModelConfig, rope: dict[str, Any], is_native: bool) -> int | None:
    """The length beyond which vLLM's cos_sin_cache ends, or differs from transformers'."""
    rope_type = rope.get("rope_type")
    original_len = rope.get("original_max_position_embeddings")
    if rope_type == "dynamic" and "alpha" not in rope:
        # Further on, each length has its own base.
        return getattr(model.hf_text_config, "max_position_embeddings", None)
    if rope_type == "yarn" and is_native and original_len and rope.get("factor"):
        return int(original_len * rope["factor"])
    # A longer limit gives short requests the long factors too. Only the user may choose that.
    if rope_type == "longrope" and model.original_max_model_len in (None, -1):
        return original_len
    return None
