"""Quantises inside the norm or SwiGLU that feeds int8 layers, and only once for all of them.

On CUDA a torch.compile pass finds these places. Here the model's first pass does: it is vLLM's
profile run, and shows who reads each result. So no model needs to be known by name.
"""

import functools
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.layernorm import GemmaRMSNorm

from vllm_ascend.quantization.biases import NORMS, check_biases_were_added
from vllm_ascend.quantization.linear import Int8LinearMethod
from vllm_ascend.quantization.operators import Quantizer


@dataclass
class _Uses:
    has_operator: bool = True
    readers: list[Quantizer] = field(default_factory=list)
    others: set[str] = field(default_factory=set)  # Whatever else touched it, by name.


class _Watched(Tensor):
    uses: _Uses

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for value in torch.utils._pytree.tree_leaves((args, kwargs)):
            if isinstance(value, cls):
                value.uses.others.add(getattr(func, "__name__", ""))
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})


def fuse_after_first_pass(model: torch.nn.Module) -> None:
    seen: dict[torch.nn.Module, _Uses] = {}

    def produced(layer: Any, inputs: Any, output: Any) -> Any:
        result, *residual = output if isinstance(output, tuple) else (output,)
        uses = seen.setdefault(layer, _Uses())
        uses.has_operator &= result.ndim == 2 and _has_operator(layer, result, bool(residual))
        watched = result.as_subclass(_Watched)
        watched.uses = uses
        return (watched, *residual) if residual else watched

    def read(layer: Any, inputs: Any) -> Any:
        if inputs and isinstance(x := inputs[0], _Watched):
            x.uses.readers.append(layer.quant_method.quantizer)
            with torch._C.DisableTorchFunctionSubclass():
                return (x.as_subclass(Tensor), *inputs[1:])

    def finished(*_: Any) -> None:
        for hook in hooks:
            hook.remove()
        for layer, uses in seen.items():
            _fuse(layer, uses)
        check_biases_were_added(model, seen)

    hooks = [model.register_forward_hook(finished)]
    for layer in model.modules():
        if isinstance(layer, (*NORMS, SiluAndMul)):
            hooks.append(layer.register_forward_hook(produced))
        elif isinstance(getattr(layer, "quant_method", None), Int8LinearMethod):
            hooks.append(layer.register_forward_pre_hook(read))


def _has_operator(layer: Any, result: Tensor, adds_residual: bool) -> bool:
    if isinstance(layer, SiluAndMul):
        return True
    whole = getattr(layer, "variance_size_override", None) is None
    gamma = _gamma(layer)
    return adds_residual and whole and gamma is not None and gamma.dtype == result.dtype


def _gamma(norm: Any) -> Tensor | None:
    """What a norm multiplies by. Gemma's is not its weight."""
    return getattr(norm, "gamma", None) if isinstance(norm, GemmaRMSNorm) else norm.weight


def _fuse(layer: Any, uses: _Uses) -> None:
    keys = {quantizer.key for quantizer in uses.readers}
    is_changed = any(name[-1:] == "_" != name[0] or name[:3] == "__i" for name in uses.others)
    if len(keys) == 1 and uses.has_operator and not uses.others:
        quantizer = uses.readers[0]
        norm = functools.partial(_add_norm, layer, quantizer)
        layer.forward = quantizer.swiglu if isinstance(layer, SiluAndMul) else norm
    elif len(keys) < len(uses.readers) and not is_changed:
        layer.register_forward_hook(_share)


def _add_norm(norm: Any, quantizer: Quantizer, x: Tensor, residual: Tensor) -> Any:
    bias = getattr(norm, "bias", None)
    return quantizer.add_norm(x, residual, _gamma(norm), bias, norm.variance_epsilon)


def _share(layer: Any, inputs: Any, output: Any) -> None:
    """The first int8 layer to read this new tensor leaves its int8 form here for the others."""
    (output[0] if isinstance(output, tuple) else output).int8_forms = {}
