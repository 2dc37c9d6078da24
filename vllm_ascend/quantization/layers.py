"""What a quantised model needs between being built and being loaded."""

from collections.abc import Iterator

import torch
from vllm.model_executor.layers.attention import MLAAttention
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.model_loader.reload import record_metadata_for_reloading

from vllm_ascend.errors import refuse
from vllm_ascend.quantization.biases import add_biases
from vllm_ascend.quantization.config import Int8Config
from vllm_ascend.quantization.fusion import fuse_after_first_pass
from vllm_ascend.quantization.linear import Int8LinearMethod

MAX_WIDTH = 65_535  # Of an int8 product's input or output: ops-nn's aclnn_quant_matmul_v4.cpp.


def prepare(model: torch.nn.Module) -> None:
    configs = (getattr(layer, "quant_config", None) for layer in _linears(model))
    if config := next((config for config in configs if isinstance(config, Int8Config)), None):
        refuse(_causes(model, config))
        add_biases(model, config)
        record_metadata_for_reloading(model)  # Again, with the biases.
        fuse_after_first_pass(model)


def _linears(model: torch.nn.Module) -> Iterator[LinearBase]:
    return (layer for layer in model.modules() if isinstance(layer, LinearBase))


def _causes(model: torch.nn.Module, config: Int8Config) -> Iterator[str]:
    for layer in _linears(model):
        for name in config.saved_names(layer, layer.prefix) * (layer.quant_config is None):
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
    for attention in (layer for layer in model.modules() if isinstance(layer, MLAAttention)):
        method = attention.kv_b_proj.quant_method
        if isinstance(method, Int8LinearMethod) and method.scheme.static:
            yield "A static kv_b_proj is not supported on Ascend. Make it dynamic, or leave it out."
