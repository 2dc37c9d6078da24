"""What only a model's layers show to be unsupported. They need no weights for that."""

from collections.abc import Iterator

import torch
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from vllm_ascend import support
from vllm_ascend.attention.compressed.cache import Pages
from vllm_ascend.attention.latent.layer import Plane
from vllm_ascend.attention.recurrent.layer import AscendGatedDeltaNet
from vllm_ascend.refusals import hybrid, routing

ALLOWED = {*support.ATTENTION_FEATURES, *support.ROUTING_FEATURES}
# vLLM's names for the options that it hands to a backend.
OPTIONS = {"alibi_slopes": "ALiBi", "logits_soft_cap": "a soft cap", "sinks": "attention sinks"}


def causes(model: torch.nn.Module) -> Iterator[str]:
    found = dict.fromkeys(feature for layer in model.modules() for feature in _features(layer))
    if missing := [feature for feature in found if feature not in ALLOWED]:
        yield f"The model's layers use what is not supported on Ascend: {', '.join(missing)}."


def _features(layer: torch.nn.Module) -> Iterator[str]:
    if type(layer) is Attention:
        yield f"{getattr(layer.attn_type, 'value', layer.attn_type)} attention"
        yield from ["a sliding window"] * (layer.sliding_window is not None)
        yield from (OPTIONS.get(name, name) for name in layer.impl.other_options)
    elif isinstance(layer, AscendGatedDeltaNet):
        yield from hybrid.features(layer)
    elif type(layer) is MLAAttention:
        yield from ["latent attention", *["an indexer"] * layer.use_sparse]
        yield from layer.impl.other_options
    elif isinstance(layer, Pages):
        yield "compressed attention"
    elif isinstance(layer, AttentionLayerBase) and type(layer) is not Plane:
        yield type(layer).__name__
    elif isinstance(layer, MoERunner):
        yield from (feature for feature, used in routing.features(layer).items() if used)
