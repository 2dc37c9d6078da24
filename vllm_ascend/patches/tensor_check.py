"""Accounts for every tensor at a load or a reload, and names a damaged file.

Cause: vLLM's check exempts every linear layer, expert and draft, nothing reports a dropped tensor,
and safetensors' errors name no file. Nor is a quantization config shown the tensors as they are
read, which is when checkpoints/conversion.py joins FP8 and FP4 matrices to their scales.
A registered loader would miss reloads from an iterator.
Remove when vLLM accounts for both parameters and tensors.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from vllm.config import ModelConfig, VllmConfig
from vllm.model_executor.model_loader import DefaultModelLoader, RunaiModelStreamerLoader
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.v1.worker.gpu import model_runner

from vllm_ascend.checkpoints import tensors

prepare_weights = DefaultModelLoader._prepare_weights
reload_weights = model_runner.reload_weights


def _prepare_sound_weights(*args: Any, **kwargs: Any) -> tuple[str, list[str], bool, str]:
    prepared = prepare_weights(*args, **kwargs)
    weight_files = prepared[1]
    tensors.check_files(path for path in weight_files if path.endswith(".safetensors"))
    return prepared


def _accounting(load_weights: Callable[..., None]) -> Callable[..., None]:
    def load(loader: BaseModelLoader, model: torch.nn.Module, model_config: ModelConfig) -> None:
        with tensors.accounted(model, model_config):
            load_weights(loader, model, model_config)

    return load


def _reload(
    vllm_config: VllmConfig,
    model: torch.nn.Module,
    weights_iterator: Iterable[tuple[str, torch.Tensor]] | None,
    *args: Any,
    **kwargs: Any,
) -> None:
    model_config = kwargs.get("model_config") or vllm_config.model_config
    advice = " Some weights have already changed: reload a whole checkpoint before serving."
    with tensors.accounted(model, model_config, whole=weights_iterator is None, advice=advice):
        reload_weights(vllm_config, model, weights_iterator, *args, **kwargs)


def apply() -> None:
    DefaultModelLoader._prepare_weights = _prepare_sound_weights
    for loader in (DefaultModelLoader, RunaiModelStreamerLoader):  # The others copy a state whole.
        loader.load_weights = _accounting(loader.load_weights)
    model_runner.reload_weights = _reload
