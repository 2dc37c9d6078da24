"""Lets quantization/layers.py see a model between building it and loading its weights.

Cause: a quantization config is asked about linear layers, but not about norms, and never sees the
whole model. Remove when vLLM shows it the built model.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from vllm.model_executor.model_loader.base_loader import BaseModelLoader

from vllm_ascend.quantization import layers


def _preparing(create_model: Callable[..., torch.nn.Module]) -> Callable[..., torch.nn.Module]:
    @functools.wraps(create_model)
    def create(*args: Any, **kwargs: Any) -> torch.nn.Module:
        model = create_model(*args, **kwargs)
        layers.prepare(model)
        return model

    return create


def apply() -> None:
    BaseModelLoader.create_model = _preparing(BaseModelLoader.create_model)
