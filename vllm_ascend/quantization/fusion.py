"""Quantises inside the norm or SwiGLU that feeds int8 layers, and only once for all of them.

On CUDA a torch.compile pass finds these places. Here readers.py states them. The linear layers then
get vLLM's `QuantizedActivation` in place of a tensor.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.fusion.quant_activation import QuantizedActivation
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm
from vllm.model_executor.layers.linear import LinearBase

from vllm_ascend.quantization.operators import Quantizer
from vllm_ascend.quantization.readers import linear_readers
from vllm_ascend.quantization.w8a8 import Int8LinearMethod

# A subclass with a formula of its own is left alone.
FORMULAS = (RMSNorm.forward_native, GemmaRMSNorm.forward_native, SiluAndMul.forward_native)


def fuse(model: nn.Module) -> None:
    """Call it once the weights are loaded, since only they tell whether static layers agree."""
    readers_of = dict(linear_readers(model))
    for producer, quantizer in fusions(model):
        if isinstance(producer, SiluAndMul):
            forward: Callable[..., object] = functools.partial(_swiglu_quant, producer, quantizer)
        else:
            has_bias = getattr(producer, "bias", None) is not None
            forward = functools.partial(_norm_quant, producer, quantizer, has_bias)
        adapted = [it for it in readers_of[producer] if hasattr(it, "requires_unquantized_input")]
        if adapted:
            forward = functools.partial(_unless_adapted, adapted, producer.forward, forward)
        producer.forward = forward


def fusions(model: nn.Module) -> Iterator[tuple[nn.Module, Quantizer]]:
    """Each norm or SwiGLU that may return int8, with the quantizer that all its readers want."""
    for producer, readers in linear_readers(model):
        quantizer = _common_quantizer(readers)
        if quantizer is not None and _has_operator(producer):
            yield producer, quantizer


def _has_operator(producer: nn.Module) -> bool:
    formula = getattr(type(producer), "forward_native", None)
    return formula in FORMULAS and getattr(producer, "variance_size_override", None) is None


def _common_quantizer(readers: list[LinearBase]) -> Quantizer | None:
    methods = [reader.quant_method for reader in readers]
    quantizers = [method.quantizer for method in methods if isinstance(method, Int8LinearMethod)]
    if len(quantizers) == len(readers) and len({quantizer.key for quantizer in quantizers}) == 1:
        return quantizers[0]
    return None


def _unless_adapted(
    readers: list[LinearBase],
    plain: Callable[..., object],
    fused: Callable[..., object],
    *args: Any,
    **kwargs: Any,
) -> object:
    """An adapter reads floats. Steps without one have their own graphs, and keep the fusion."""
    needs_floats = any(reader.requires_unquantized_input for reader in readers)
    return (plain if needs_floats else fused)(*args, **kwargs)


def _swiglu_quant(
    act_fn: SiluAndMul, quantizer: Quantizer, x: Tensor
) -> QuantizedActivation | Tensor:
    if x.ndim != 2:  # An int8 product takes rows, so the linear layer must flatten these itself.
        return act_fn.forward_oot(x)
    return quantizer.swiglu(x)


def _norm_quant(
    norm: RMSNorm | GemmaRMSNorm,
    quantizer: Quantizer,
    has_bias: bool,
    x: Tensor,
    residual: Tensor | None = None,
) -> QuantizedActivation | Tensor | tuple[QuantizedActivation | Tensor, Tensor]:
    """Where this returns floats, the hook of biases.py adds the bias."""
    if x.ndim != 2:
        return norm._forward_method(x, residual)
    bias = norm.bias if has_bias else None
    if residual is None:
        # The vendor's quantising norms all add a residual. The readers still share one result.
        normed = norm._forward_method(x)
        return quantizer(normed if bias is None else normed.add_(bias))
    # Gemma's norm multiplies by one more than its weight: see ops/gemma_norm.py.
    gamma = norm.gamma if isinstance(norm, GemmaRMSNorm) else norm.weight
    if gamma.dtype != x.dtype:
        return norm._forward_method(x, residual)
    return quantizer.add_norm(x, residual, gamma, bias, norm.variance_epsilon)
