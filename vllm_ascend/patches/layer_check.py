"""Shows us a model between building it and loading its weights, so that we can prepare its
quantised layers and redundant experts, and refuse it by its layers.

Cause: the platform is asked only about a model's name, and a layer that raised by itself would
give one cause of several. A quantization config is asked about linear layers, but not about norms.
Remove when vLLM shows either of them the built model.
"""

from typing import Any

import torch
from vllm.model_executor.model_loader.base_loader import BaseModelLoader

from vllm_ascend.attention.kinds import register_layers
from vllm_ascend.deployment.refusals import layers
from vllm_ascend.errors import refuse
from vllm_ascend.ops.moe.balance_weights import load_replicas_too
from vllm_ascend.quantization.layers import prepare

create_model = BaseModelLoader.create_model


def _create_supported_model(*args: Any, **kwargs: Any) -> torch.nn.Module:
    model = create_model(*args, **kwargs)
    prepare(model)
    load_replicas_too(model)
    refuse(layers.causes(model))
    return model


def apply() -> None:
    register_layers()
    BaseModelLoader.create_model = _create_supported_model
