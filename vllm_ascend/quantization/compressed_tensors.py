"""Checkpoints of compressed-tensors. vLLM's class matches their targets to layers."""

from collections.abc import Iterator
from typing import Any

import torch
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import (
    CompressedTensorsConfig,
)

from vllm_ascend.quantization.config import Int8Config
from vllm_ascend.quantization.linear import Scheme

METHOD = "compressed-tensors"
FORMATS = ("int-quantized", "naive-quantized")


@register_quantization_config(METHOD)
class AscendCompressedConfig(Int8Config, CompressedTensorsConfig):
    def scheme_of(self, layer: torch.nn.Module, name: str) -> Scheme | None:
        self._add_fused_moe_to_target_scheme_map()
        found = self.get_scheme_dict(layer, name)
        if not (found and (inputs := found["input_activations"])):
            return None
        offset = None if inputs.symmetric else "input_zero_point"
        return Scheme(not inputs.dynamic, offset, by_channel=found["weights"].strategy == "channel")

    def unsupported(self) -> Iterator[str]:
        yield from ["a quantised KV cache"] * bool(self.kv_cache_scheme)
        yield from ["online rotations (transform_config)"] * any(self._online_transforms())
        for group in self.target_scheme_map.values():
            if faults := list(_faults(group["weights"], group["input_activations"])):
                yield from faults
            elif (saved := group["format"] or self.quant_format) not in FORMATS:
                yield f"the format {saved}"
            yield from ["quantised outputs"] * bool(group["output_activations"])

    def _online_transforms(self) -> Iterator[bool]:
        groups = self.transform_config.config_groups.values() if self.transform_config else ()
        return (use.is_online() for group in groups for use in group.apply)


def _faults(weights: Any, inputs: Any) -> Iterator[str]:
    kinds = [(part.type, part.num_bits) for part in (weights, inputs) if part]
    if kinds != [("int", 8)] * 2:
        floats = f"FP{weights.num_bits} " * (weights.type == "float")
        yield f"{floats}W{weights.num_bits}A{inputs.num_bits if inputs else 16}"
        return
    if weights.strategy not in ("channel", "tensor"):
        yield f"per-{weights.strategy} weights"
    if not weights.symmetric:
        yield "asymmetric weights"
    if inputs.strategy != ("token" if inputs.dynamic else "tensor"):
        yield f"{'dynamic' if inputs.dynamic else 'static'} per-{inputs.strategy} activations"
    elif inputs.dynamic and not inputs.symmetric:
        yield "asymmetric dynamic activations"
