"""Checkpoints of compressed-tensors. vLLM's class matches their targets to layers."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from compressed_tensors.quantization import QuantizationArgs
from typing_extensions import override
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import (
    CompressedTensorsConfig,
)

from vllm_ascend.checkpoints import releases
from vllm_ascend.checkpoints.schemes import COMPRESSED_TENSORS, SCHEMES, Scheme
from vllm_ascend.quantization.config import AscendQuantConfig


@register_quantization_config(COMPRESSED_TENSORS)
class AscendCompressedConfig(AscendQuantConfig, CompressedTensorsConfig):
    @classmethod
    @override
    def from_config(cls, config: dict[str, Any]) -> CompressedTensorsConfig:
        if releases.of_compressed_tensors(config):
            releases.drop_cache_settings(config)
        return super().from_config(config)

    def scheme_of(self, layer: torch.nn.Module, name: str) -> Scheme | None:
        self._add_fused_moe_to_target_scheme_map()
        group = self.get_scheme_dict(layer, name)
        if not group:
            return None
        weights, inputs = group["weights"], group["input_activations"]
        if weights is None:
            return None
        assert not isinstance(weights, str) and not isinstance(inputs, str)
        if (scheme := _find_scheme(weights, inputs)) is None:
            return None  # `unsupported` has refused such a checkpoint.
        if weights.type == "float" and not isinstance(layer, RoutedExperts):
            return None  # It is converted to the model's dtype.
        tensors = list(scheme.tensors)
        if inputs is not None and not inputs.dynamic:
            tensors.append("input_scale")
            if not inputs.symmetric:
                tensors.append("input_zero_point")
        strategy = next(known for known in scheme.strategies if known == weights.strategy)
        group_sizes = tuple(size for size in scheme.group_sizes if size == weights.group_size)
        return replace(
            scheme, tensors=tuple(tensors), strategies=(strategy,), group_sizes=group_sizes
        )

    def unsupported(self) -> Iterator[str]:
        if self.kv_cache_scheme:
            yield "a quantised KV cache"
        if self._has_online_transforms():
            yield "online rotations (transform_config)"
        for group in self.target_scheme_map.values():
            weights, inputs = group["weights"], group["input_activations"]
            saved_format = group["format"] or self.quant_format
            if (scheme := _find_scheme(weights, inputs)) is None:
                yield _scheme_name(weights, inputs)
            elif faults := list(_faults(scheme, weights, inputs)):
                yield from faults
            elif saved_format not in scheme.formats:
                yield f"the format {saved_format}"
            if group["output_activations"]:
                yield "quantised outputs"

    def _has_online_transforms(self) -> bool:
        if not self.transform_config:
            return False
        groups = self.transform_config.config_groups.values()
        return any(use.is_online() for group in groups for use in group.apply)


def _scheme_name(weights: QuantizationArgs, inputs: QuantizationArgs | None) -> str:
    name = f"W{weights.num_bits}A{inputs.num_bits if inputs else 16}"
    return f"FP{weights.num_bits} {name}" if weights.type == "float" else name


def _find_scheme(weights: QuantizationArgs, inputs: QuantizationArgs | None) -> Scheme | None:
    if inputs is not None and inputs.type != weights.type:
        return None  # The name tells only the weights' type.
    return SCHEMES[COMPRESSED_TENSORS].get(_scheme_name(weights, inputs))


def _faults(
    scheme: Scheme, weights: QuantizationArgs, inputs: QuantizationArgs | None
) -> Iterator[str]:
    if weights.strategy not in scheme.strategies:
        yield f"per-{weights.strategy} weights in {_scheme_name(weights, inputs)}"
    elif weights.strategy == "group" and weights.group_size not in scheme.group_sizes:
        sizes = " or ".join(map(str, scheme.group_sizes))
        yield f"groups of {weights.group_size} weights (not {sizes})"
    if not weights.symmetric:
        yield "asymmetric weights"
    if inputs is None or weights.type == "float":  # A converted layer ignores its calibration.
        return
    if inputs.strategy != ("token" if inputs.dynamic else "tensor"):
        yield f"{'dynamic' if inputs.dynamic else 'static'} per-{inputs.strategy} activations"
    elif inputs.dynamic and not inputs.symmetric:
        yield "asymmetric dynamic activations"
