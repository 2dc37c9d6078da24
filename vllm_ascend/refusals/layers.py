"""What only a model's layers show to be unsupported. They need no weights for that."""

from collections.abc import Iterator
from typing import Any

import torch
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from vllm_ascend import support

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
    elif isinstance(layer, AttentionLayerBase):
        yield type(layer).__name__
    elif isinstance(layer, MoERunner):
        yield from (feature for feature, used in _routing(layer).items() if used)


def _routing(moe: Any) -> dict[str, object]:
    experts, config = moe.routed_experts, moe.moe_config
    named = {
        "grouped routing": experts.use_grouped_topk,
        "hash routing": config.has_hash_routing,
        "a routing function of its own": experts.custom_routing_function is not None,
        "a routing bias": experts.e_score_correction_bias is not None,
    }
    is_plain = type(moe.router) is FusedTopKRouter
    return named | {
        "top-k routing": is_plain,
        # Our experts route by themselves, so they would pass over any other router.
        f"the router {type(moe.router).__name__}": not (is_plain or any(named.values())),
        "substituted experts": config.require_partial_expert_execution,
        f"{experts.scoring_func} scoring": True,
        "a routed scaling factor": experts.routed_scaling_factor != 1.0,
        "router weights on the input": experts.apply_router_weight_on_input,
        f"{experts.activation.value} experts": True,
        "a clamped SwiGLU": experts.swiglu_limit is not None,
        "expert biases": config.has_bias,
        "shared experts": moe.shared_experts is not None,
    }
