"""What a quantised model needs between being built and serving."""

import functools
from collections.abc import Iterator
from typing import Any

from torch import nn
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.model_loader.reload import record_metadata_for_reloading

from vllm_ascend.errors import refuse
from vllm_ascend.quantization.biases import BiasCheck, add_biases
from vllm_ascend.quantization.config import AscendQuantConfig
from vllm_ascend.quantization.fusion import fuse
from vllm_ascend.quantization.w8a8 import Int8LinearMethod

# Of an int8 product's input or output, according to ops-nn's aclnn_quant_matmul_v4.cpp.
MAX_WIDTH = 65_535


def prepare(model: nn.Module) -> None:
    """Call it before the weights are loaded."""
    configs = (getattr(layer, "quant_config", None) for layer in _linears(model))
    config = next((config for config in configs if isinstance(config, AscendQuantConfig)), None)
    if config is None:
        return
    refuse(_causes(model, config))
    add_biases(model, config)
    record_metadata_for_reloading(model)  # vLLM's own record lacks the biases.
    finish_at_first_call(model)


def finish_at_first_call(model: nn.Module) -> None:
    """Fuses the model when it is first called, and then checks that no bias was left out.

    A hook would not do: the models that vLLM can compile have a `__call__` that runs none.
    """
    forward = model.forward
    bias_check = BiasCheck(model)
    is_finished = False

    @functools.wraps(forward)
    def first_call(*args: Any, **kwargs: Any) -> Any:
        nonlocal is_finished
        if is_finished:  # spec_decode/mrope.py wraps this function in turn, and so keeps it.
            return forward(*args, **kwargs)
        is_finished = True
        if model.forward is first_call:
            model.forward = forward
        fuse(model)
        output = forward(*args, **kwargs)
        bias_check.finish()
        return output

    model.forward = first_call


def _linears(model: nn.Module) -> Iterator[LinearBase]:
    return (layer for layer in model.modules() if isinstance(layer, LinearBase))


def _causes(model: nn.Module, config: AscendQuantConfig) -> Iterator[str]:
    for layer in _linears(model):
        if layer.quant_config is not None:
            continue
        for name in config.saved_names(layer, layer.prefix):
            if config.has_tensor(f"{name}.weight") and config.scheme_of(layer, name):
                yield f"vLLM's model cannot take a quantised {name}. Leave it out."
                return
    for layer in _linears(model):
        if isinstance(layer.quant_method, Int8LinearMethod) and max(layer.weight.shape) > MAX_WIDTH:
            yield (
                f"{layer.prefix} is {max(layer.weight.shape):,} wide on a rank, and Ascend's int8 "
                f"product takes {MAX_WIDTH:,}. Raise --tensor-parallel-size, or leave it out."
            )
            break
    # vLLM recovers this weight from its product with the identity, which a fixed range would clip.
    for layer in _linears(model):
        method = layer.quant_method if getattr(layer, "is_mla_kv_b_proj", False) else None
        if isinstance(method, Int8LinearMethod) and method.is_static:
            yield "A static kv_b_proj is not supported on Ascend. Make it dynamic, or leave it out."
