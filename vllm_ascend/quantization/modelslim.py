"""Checkpoints that ModelSlim wrote."""

import re
from typing import TYPE_CHECKING, Any, cast

import torch
from transformers import PreTrainedConfig
from typing_extensions import override
from vllm.model_executor.layers.quantization import (
    QuantizationMethods,
    register_quantization_config,
)

from vllm_ascend.checkpoints import description
from vllm_ascend.checkpoints.schemes import MODELSLIM, SCHEMES, Scheme
from vllm_ascend.quantization.config import StandaloneQuantConfig

if TYPE_CHECKING:
    from vllm.model_executor.models.utils import WeightsMapper

# vLLM's type names only its own methods, and not those that are registered.
METHOD = cast(QuantizationMethods, MODELSLIM)
# The first expert stands for all, since checkpoints/description.py has checked that they agree.
NEEDED = re.compile(r"(?!.*\.experts\.[1-9]).*\.(weight|bias)$")


@register_quantization_config(MODELSLIM)
class ModelSlimConfig(StandaloneQuantConfig):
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
        cls,
        hf_quant_cfg: dict[str, Any],
        user_quant: str | None,
        hf_config: PreTrainedConfig | None = None,
    ) -> QuantizationMethods | None:
        is_ours = user_quant == MODELSLIM or description.is_description(hf_quant_cfg)
        return METHOD if is_ours else None

    @override
    def get_name(self) -> QuantizationMethods:
        return METHOD

    @override
    def apply_vllm_mapper(self, hf_to_vllm_mapper: "WeightsMapper") -> None:
        # The old names stay, for a draft in the same checkpoint.
        self._types |= hf_to_vllm_mapper.apply_dict(self._types)

    @override
    def maybe_update_config(
        self,
        model_name: str,
        hf_config: PreTrainedConfig | None = None,
        revision: str | None = None,
    ) -> None:
        super().maybe_update_config(model_name, hf_config, revision)
        assert hf_config is not None
        described = description.find(model_name, revision, hf_config)
        self._types = {name: kind for name, kind in described.items() if NEEDED.match(name)}
        if self._first_draft_layer is not None:
            self._types = {
                name.removeprefix("model.").replace("midlayer.", "layers.0."): kind
                for name, kind in self._types.items()
            }

    def has_tensor(self, name: str) -> bool:
        return name in self._types

    def scheme_of(self, layer: torch.nn.Module, name: str) -> Scheme | None:
        return SCHEMES[MODELSLIM].get(self._types.get(f"{name}.weight", "FLOAT"))
