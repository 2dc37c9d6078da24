"""Checkpoints that ModelSlim wrote."""

import re
from typing import Any

import torch
from typing_extensions import override
from vllm.model_executor.layers.quantization import register_quantization_config

from vllm_ascend.checkpoints import description
from vllm_ascend.quantization.config import Int8Config
from vllm_ascend.quantization.linear import Scheme

# W8A8_MIX has both sets of tensors. Scaling by row is the more accurate, and costs no operator.
SCHEMES = {
    "W8A8": Scheme(static=True, offset="input_offset", folded=True),
    "W8A8_DYNAMIC": Scheme(),
    "W8A8_MIX": Scheme(),
}


@register_quantization_config(description.METHOD)
class ModelSlimConfig(Int8Config):
    """vLLM looks for one file name, and prefers whatever config.json says. So this gives it none,
    and finds the description once vLLM has named the checkpoint."""

    def __init__(self, types: dict[str, str] | None = None) -> None:
        super().__init__()
        self._types = types or {}

    @classmethod
    @override
    def from_config(cls, config: dict[str, Any]) -> "ModelSlimConfig":
        return cls()

    @classmethod
    @override
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, hf_config: Any = None
    ) -> str | None:
        is_ours = user_quant == description.METHOD or description.is_description(hf_quant_cfg)
        return description.METHOD if is_ours else None

    @override
    def get_name(self) -> str:
        return description.METHOD

    @classmethod
    @override
    def get_min_capability(cls) -> int:
        return 0

    @staticmethod
    @override
    def get_config_filenames() -> list[str]:
        return []

    @override
    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        # The old names stay, for a draft in the same checkpoint.
        self._types |= hf_to_vllm_mapper.apply_dict(self._types)

    @override
    def maybe_update_config(self, model_name: str, hf_config: Any = None, **options: Any) -> None:
        super().maybe_update_config(model_name, hf_config)
        described = description.find(model_name, options.get("revision"), hf_config)
        # The first expert stands for all: description.py has seen that they agree.
        needed = re.compile(r"(?!.*\.experts\.[1-9]).*\.(weight|bias)$")
        self._types = {name: kind for name, kind in described.items() if needed.match(name)}
        if self._first_draft_layer is not None:
            self._types = {
                name.removeprefix("model.").replace("midlayer.", "layers.0."): kind
                for name, kind in self._types.items()
            }

    def has_tensor(self, name: str) -> bool:
        return name in self._types

    def scheme_of(self, layer: torch.nn.Module, name: str) -> Scheme | None:
        return SCHEMES.get(self._types.get(f"{name}.weight", "FLOAT"))
