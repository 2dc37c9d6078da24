"""Lets checkpoints/trainers.py read a draft's configuration, and our classes set the draft up.

Cause: vLLM has no hook between reading a draft's config.json and choosing its model. It drops
most of what speculators saves, and takes the flag for causal windows to mean every layer. Once a
method is named, it sets the draft up by that method's class, not by the one that the model
declares. Remove when it has such a hook and follows the model.
"""

import functools
from collections.abc import Callable
from typing import Any, cast

from transformers import PreTrainedConfig
from vllm.config import SpeculativeConfig
from vllm.transformers_utils.configs.speculators.algos import SUPPORTED_SPECULATORS_TYPES
from vllm.v1.worker.gpu.spec_decode import speculator_config
from vllm.v1.worker.gpu.spec_decode.speculator_config import DraftModelSpeculatorConfig

from vllm_ascend.checkpoints import trainers

HfOverrides = Callable[[PreTrainedConfig], PreTrainedConfig]
ConfigClass = type[DraftModelSpeculatorConfig]

CONVERTERS = dict(SUPPORTED_SPECULATORS_TYPES)
# The class method is unbound here, so that a subclass can be passed to it.
draft_hf_overrides = DraftModelSpeculatorConfig.draft_hf_overrides.__func__  # type: ignore[attr-defined]
resolve_class = speculator_config._resolve_checkpoint_config_class


def _keep_settings(
    convert: Callable[..., None], config_dict: dict[str, Any], pre_trained_config: dict[str, Any]
) -> None:
    convert(config_dict=config_dict, pre_trained_config=pre_trained_config)
    settings = {key: value for key, value in config_dict.items() if value is not pre_trained_config}
    pre_trained_config["speculators"] = settings


def _convert(upstream: HfOverrides, config: PreTrainedConfig, **context: Any) -> PreTrainedConfig:
    architectures = config.architectures
    config = upstream(config)
    if architectures[0] in trainers.EAGLE3_DRAFTS:
        config.architectures = architectures  # vLLM takes any draft of DeepSeek's type for MTP.
    trainers.convert_config(config, **context)
    return config


def _draft_hf_overrides(cls: ConfigClass, spec: SpeculativeConfig) -> HfOverrides:
    target = spec.target_model_config
    return functools.partial(
        _convert,
        draft_hf_overrides(cls, spec),
        method=spec.method,
        target_layers=target.get_total_num_hidden_layers(),
        has_attention_residuals=bool(getattr(target.hf_text_config, "attn_res_block_size", None)),
    )


def _resolve_class(spec_config: SpeculativeConfig, configured_cls: ConfigClass) -> ConfigClass:
    config = spec_config.draft_model_config.hf_config
    is_ours = hasattr(config, "saved") or spec_config.method == "mtp"
    if spec_config.custom_method or not is_ours:
        return resolve_class(spec_config, configured_cls)
    if spec_config.method == "dspark" and getattr(config, "is_headless_dspark", False):
        spec_config.method = "dflash"
    # This call also refuses a method that is not the draft's.
    resolved = resolve_class(spec_config, configured_cls)
    declared = speculator_config._get_draft_declared_config_class(spec_config)
    return cast(ConfigClass, declared or resolved)


def apply() -> None:
    for name, convert in CONVERTERS.items():
        SUPPORTED_SPECULATORS_TYPES[name] = functools.partial(_keep_settings, convert)
    DraftModelSpeculatorConfig.draft_hf_overrides = classmethod(_draft_hf_overrides)  # type: ignore[assignment]
    speculator_config._resolve_checkpoint_config_class = _resolve_class
