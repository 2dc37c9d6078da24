"""Refuses a model by its layers, between building them and loading their weights.

Cause: the platform is asked only about a model's name, and a layer that raised by itself would
give one cause of several. Remove when vLLM shows the platform the built model.
"""

from typing import Any

import torch
from vllm.model_executor.model_loader.base_loader import BaseModelLoader

from vllm_ascend.refusals import layers, refuse

create_model = BaseModelLoader.create_model


def _create_supported_model(*args: Any, **kwargs: Any) -> torch.nn.Module:
    model = create_model(*args, **kwargs)
    refuse(layers.causes(model))
    return model


def apply() -> None:
    BaseModelLoader.create_model = _create_supported_model
