"""Smoothing shifts a norm's output and corrects for that in its readers, so both gain a bias."""

from collections.abc import Container, Iterator
from typing import Any

import torch
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.utils import set_weight_attrs

from vllm_ascend.quantization.config import Int8Config

NORMS = (RMSNorm, GemmaRMSNorm)


def add_biases(model: torch.nn.Module, config: Int8Config) -> None:
    """Gives one to each layer that has one in the checkpoint."""
    for layer, prefix in list(_prefixed_layers(model)):
        names = (f"{name}.bias" for name in config.saved_names(layer, prefix))
        if getattr(layer, "bias", None) is not None or not any(map(config.has_tensor, names)):
            continue
        is_norm = isinstance(layer, NORMS)
        dtype = layer.weight.dtype if layer.weight.is_floating_point() else layer.params_dtype
        layer.bias = torch.nn.Parameter(torch.empty(len(layer.weight), dtype=dtype), False)
        if is_norm:
            layer.register_forward_hook(_add_bias)
        else:
            set_weight_attrs(layer.bias, {"output_dim": 0, "weight_loader": layer.weight_loader})


def check_biases_were_added(model: torch.nn.Module, called: Container[torch.nn.Module]) -> None:
    """Attention's kernels take a norm's weight without calling it, and know of no bias."""
    for name, norm in model.named_modules():
        bias = getattr(norm, "bias", None) if isinstance(norm, NORMS) else None
        if bias is not None and norm not in called and bias.any():
            raise ValueError(f"A bias in {name} is not supported on Ascend. Do not smooth it.")


def _prefixed_layers(model: torch.nn.Module) -> Iterator[tuple[Any, str]]:
    """A norm does not know its name in the checkpoint, but a linear layer beside it does."""
    for parent in model.modules():
        if isinstance(parent, LinearBase):
            yield parent, parent.prefix
        for name, norm in parent.named_children():
            if isinstance(norm, NORMS):
                near = ((p, m) for p, m in parent.named_modules() if isinstance(m, LinearBase))
                for path, linear in near:
                    if linear.prefix.endswith(path):
                        yield norm, linear.prefix.removesuffix(path) + name
                        break


def _add_bias(norm: Any, inputs: Any, output: Any) -> None:
    normed = output[0] if isinstance(output, tuple) else output
    if torch.is_tensor(normed):  # Otherwise it is int8, and its operator took the bias.
        normed.add_(norm.bias)
