"""Conversions for MindIE, Huawei's own engine, give every DeepSeek the model type `deepseekv2`."""

from typing import Any

from transformers import AutoConfig, DeepseekV2Config, DeepseekV3Config, PreTrainedConfig


class MindieDeepSeekConfig(PreTrainedConfig):
    model_type = "deepseekv2"

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        is_v2 = config_dict.get("architectures") == ["DeepseekV2ForCausalLM"]
        original = DeepseekV2Config if is_v2 else DeepseekV3Config
        return original.from_dict(config_dict | {"model_type": original.model_type}, **kwargs)


def register() -> None:
    AutoConfig.register(MindieDeepSeekConfig.model_type, MindieDeepSeekConfig, exist_ok=True)
