"""Releases in FP8 or FP4 by DeepSeek's or MiniMax's recipe or by ModelOpt, in place of vLLM's.

They are converted as they load, so all that is asked here is which experts become int8.
"""

from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any, Self

import torch
from transformers import PreTrainedConfig
from typing_extensions import override
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.quantization import (
    QuantizationMethods,
    register_quantization_config,
)

from vllm_ascend.checkpoints import releases
from vllm_ascend.checkpoints.schemes import DEEPSEEK_V4, FP8, MODELOPT, MXFP8, SCHEMES, Scheme
from vllm_ascend.quantization.config import StandaloneQuantConfig

if TYPE_CHECKING:
    from vllm.model_executor.models.utils import WeightsMapper


class ReleaseConfig(StandaloneQuantConfig):
    method: QuantizationMethods
    # The settings that may list the modules which the release has left unquantised.
    exclusion_keys: tuple[str, ...]

    def __init__(self, config: dict[str, Any] | None = None) -> None:
        super().__init__()
        self._config = config or {}
        settings = releases.modelopt_settings(self._config)
        # Each ends in a dot, so that it matches, and is renamed, by whole parts of a name.
        self._excluded = {
            f"{pattern}." for key in self.exclusion_keys for pattern in settings.get(key) or ()
        }

    def algorithms(self) -> set[str]:
        """The rows of its tool's schemes that the release names."""
        raise NotImplementedError

    def unsupported(self) -> Iterator[str]:
        for name in sorted(self.algorithms() - SCHEMES[self.method].keys()):
            yield f"the quantization {self.method} as {name}"

    @override
    def scheme_of(self, layer: torch.nn.Module, name: str) -> Scheme | None:
        if not isinstance(layer, RoutedExperts) or any(
            fnmatchcase(f".{name}.", f"*.{pattern}*") for pattern in self._excluded
        ):
            return None
        return SCHEMES[self.method][min(self.algorithms())]  # All convert their experts alike.

    @classmethod
    @override
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(config)

    @override
    def get_name(self) -> QuantizationMethods:
        return self.method

    @override
    def apply_vllm_mapper(self, hf_to_vllm_mapper: "WeightsMapper") -> None:
        # The old names stay, for a draft in the same checkpoint.
        self._excluded.update(hf_to_vllm_mapper.apply_list(list(self._excluded)))


@register_quantization_config(FP8)
class Fp8ReleaseConfig(ReleaseConfig):
    method: QuantizationMethods = FP8
    exclusion_keys = ("modules_to_not_convert", "ignored_layers")

    @override
    def algorithms(self) -> set[str]:
        name = str(self._config.get("fmt") or "e4m3")
        return {name.removeprefix("float8_").removesuffix("fn")}  # MiniMax gives PyTorch's name.


@register_quantization_config(MXFP8)
class Mxfp8ReleaseConfig(Fp8ReleaseConfig):
    method = MXFP8


@register_quantization_config(DEEPSEEK_V4)
class DeepSeekV4ReleaseConfig(Fp8ReleaseConfig):
    method = DEEPSEEK_V4

    @classmethod
    @override
    def override_quantization_method(
        cls,
        hf_quant_cfg: dict[str, Any],
        user_quant: str | None,
        hf_config: PreTrainedConfig | None = None,
    ) -> QuantizationMethods | None:
        """Its drafts have another `model_type`, and are given their target's method."""
        is_v4 = getattr(hf_config, "model_type", None) == "deepseek_v4" or user_quant == DEEPSEEK_V4
        return cls.method if is_v4 and hf_quant_cfg["quant_method"] in (FP8, DEEPSEEK_V4) else None


@register_quantization_config(MODELOPT)
class ModelOptReleaseConfig(ReleaseConfig):
    method = MODELOPT
    exclusion_keys = ("exclude_modules", "ignore")

    @override
    def algorithms(self) -> set[str]:
        return releases.modelopt_algorithms(self._config)

    @classmethod
    @override
    def override_quantization_method(
        cls,
        hf_quant_cfg: dict[str, Any],
        user_quant: str | None,
        hf_config: PreTrainedConfig | None = None,
    ) -> QuantizationMethods | None:
        """vLLM has a method for each of ModelOpt's algorithms, and this one stands for them all."""
        # Older releases name only their producer.
        tool = hf_quant_cfg["quant_method"] or hf_quant_cfg.get("producer", {}).get("name", "")
        if not tool.startswith(MODELOPT):
            return None
        # No later hook comes before vLLM turns these settings into --kv-cache-dtype fp8.
        releases.drop_cache_settings(getattr(hf_config, "quantization_config", None) or {})
        return cls.method
