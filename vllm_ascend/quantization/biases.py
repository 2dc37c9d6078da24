"""Smoothing shifts a norm's output and corrects for that in its readers, so both gain a bias."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.utils import set_weight_attrs

from vllm_ascend.quantization.config import AscendQuantConfig

NORMS = (RMSNorm, GemmaRMSNorm)


def add_biases(model: nn.Module, config: AscendQuantConfig) -> None:
    """Gives a bias to each layer that has one in the checkpoint."""
    for layer, prefix in list(_prefixed_layers(model)):
        names = (f"{name}.bias" for name in config.saved_names(layer, prefix))
        if getattr(layer, "bias", None) is not None or not any(map(config.has_tensor, names)):
            continue
        dtype = layer.weight.dtype if layer.weight.is_floating_point() else layer.params_dtype
        layer.bias = nn.Parameter(torch.empty(len(layer.weight), dtype=dtype), requires_grad=False)
        if isinstance(layer, NORMS):
            layer.register_forward_hook(_add_bias)
        else:
            set_weight_attrs(layer.bias, {"output_dim": 0, "weight_loader": layer.weight_loader})


class BiasCheck:
    """Attention's kernels take a norm's weight without calling the norm, and know of no bias.

    So this notes which of the norms with a bias are called, from now until `finish`.
    """

    def __init__(self, model: nn.Module) -> None:
        self._uncalled = {
            norm: name
            for name, norm in model.named_modules()
            if isinstance(norm, NORMS) and getattr(norm, "bias", None) is not None
        }
        self._hooks = [norm.register_forward_pre_hook(self._note_call) for norm in self._uncalled]

    def _note_call(self, norm: nn.Module, inputs: object) -> None:
        self._uncalled.pop(norm, None)

    def finish(self) -> None:
        for hook in self._hooks:
            hook.remove()
        for norm, name in self._uncalled.items():
            if norm.bias.any():
                raise ValueError(f"A bias in {name} is not supported on Ascend. Do not smooth it.")


def _prefixed_layers(model: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    for parent in model.modules():
        if isinstance(parent, LinearBase):
            yield parent, parent.prefix
        for name, child in parent.named_children():
            if isinstance(child, NORMS) and (prefix := _prefix_of_children(parent)) is not None:
                yield child, prefix + name


def _prefix_of_children(parent: nn.Module) -> str | None:
    """A norm does not know its name in the checkpoint, but a linear layer beside it does."""
    for path, layer in parent.named_modules():
        if isinstance(layer, LinearBase) and layer.prefix.endswith(path):
            return layer.prefix.removesuffix(path)
    return None


def _add_bias(norm: nn.Module, inputs: object, output: object) -> None:
    normed = output[0] if isinstance(output, tuple) else output
    if isinstance(normed, Tensor):  # Otherwise it is int8, and fusion.py has added the bias.
        normed.add_(norm.bias)
