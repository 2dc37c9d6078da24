"""Makes a rotary override in --hf-overrides change only the scaling.

Cause: vLLM replaces the checkpoint's whole dictionary, so an override that names only YaRN's keys
loses the rotary base. It also leaves a multimodal model's text unscaled. Both give wrong answers.
Remove when it merges the override into the text model's parameters.
"""

from typing import Any

from transformers import PreTrainedConfig
from vllm.config import ModelConfig, speculative
from vllm.transformers_utils.config import patch_legacy_rope_type

SPELLINGS = ("rope_parameters", "rope_scaling")  # transformers keeps the second as an alias.
NOT_SCALING = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")

apply_overrides = ModelConfig._apply_dict_overrides


def _keep_the_base(config: PreTrainedConfig, overrides: dict[str, Any]) -> None:
    text_config = config.get_text_config()
    saved = dict(getattr(text_config, "rope_parameters", None) or {})
    # Older commands give the base beside rope_scaling.
    if rope_theta := getattr(text_config, "rope_theta", None):
        saved["rope_theta"] = rope_theta
    other_overrides = {key: value for key, value in overrides.items() if key not in SPELLINGS}
    apply_overrides(config, other_overrides)
    kept = {key: saved[key] for key in NOT_SCALING if key in saved}
    for spelling in SPELLINGS:
        if given := overrides.get(spelling):
            names_a_scaling = "rope_type" in given or "type" in given
            text_config.rope_parameters = (kept if names_a_scaling else saved) | given
            patch_legacy_rope_type(text_config.rope_parameters)  # vLLM has done so only before.


def apply() -> None:
    ModelConfig._apply_dict_overrides = staticmethod(_keep_the_base)
    # Otherwise an MTP layer would stay unscaled under the older spelling.
    speculative._ROPE_HF_OVERRIDE_KEYS |= set(SPELLINGS)
