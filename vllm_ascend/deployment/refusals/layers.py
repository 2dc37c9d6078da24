"""What only a model's layers show to be unsupported. They need no weights for that."""

from collections.abc import Iterator

import torch
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from vllm_ascend.attention.kinds import our_part_of
from vllm_ascend.deployment import support
from vllm_ascend.deployment.refusals import routing

ALLOWED = {*support.ATTENTION_FEATURES, *support.ROUTING_FEATURES}


def causes(model: torch.nn.Module) -> Iterator[str]:
    found = dict.fromkeys(feature for layer in model.modules() for feature in _features(layer))
    if missing := [feature for feature in found if feature not in ALLOWED]:
        yield f"The model's layers use what is not supported on Ascend: {', '.join(missing)}."


def _features(layer: torch.nn.Module) -> Iterator[str]:
    if (ours := our_part_of(layer)) is not None:
        yield from ours.features()
    elif isinstance(layer, AttentionLayerBase):
        yield type(layer).__name__
    elif isinstance(layer, MoERunner):
        yield from (feature for feature, used in routing.features(layer).items() if used)
