"""Conversions for MindIE, Huawei's own engine, give every DeepSeek the model type `deepseekv2`."""

from typing import Any

from transformers import AutoConfig, DeepseekV2Config, DeepseekV3Config, PreTrainedConfig


class MindieDeepSeekConfig(PreTrainedConfig):
    model_type = "deepseekv2"

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        if config_dict.get("architectures") == ["DeepseekV2ForCausalLM"]:
            return DeepseekV2Config.from_dict(config_dict | {"model_type": "deepseek_v2"}, **kwargs)
        # vLLM renames this class's own model type once it has read a Kimi-K2.
        return DeepseekV3Config.from_dict(config_dict | {"model_type": "deepseek_v3"}, **kwargs)


def register() -> None:
    AutoConfig.register(MindieDeepSeekConfig.model_type, MindieDeepSeekConfig, exist_ok=True)
