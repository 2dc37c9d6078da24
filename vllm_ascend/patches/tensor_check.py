"""Accounts for every tensor at a load or a reload, and names a damaged file.

Cause: vLLM's check exempts every linear layer, expert and draft, nothing reports a dropped tensor,
and safetensors' errors name no file. A registered loader would miss reloads from an iterator.
Remove when vLLM accounts for both parameters and tensors.
"""

from collections.abc import Callable
from typing import Any

from vllm.model_executor.model_loader import DefaultModelLoader, RunaiModelStreamerLoader
from vllm.v1.worker.gpu import model_runner

from vllm_ascend.checkpoints import tensors

prepare_weights = DefaultModelLoader._prepare_weights
reload_weights = model_runner.reload_weights


def _prepare_sound_weights(*args: Any, **kwargs: Any) -> Any:
    prepared = prepare_weights(*args, **kwargs)
    tensors.check_files(path for path in prepared[1] if path.endswith(".safetensors"))
    return prepared


def _accounting(load_weights: Callable[..., None]) -> Callable[..., None]:
    def load(loader: Any, model: Any, model_config: Any) -> None:
        with tensors.accounted(model, model_config):
            load_weights(loader, model, model_config)

    return load


def _reload(config: Any, model: Any, weights: Any, *args: Any, **kwargs: Any) -> None:
    model_config = kwargs.get("model_config") or config.model_config
    advice = " Some weights have already changed: reload a whole checkpoint before serving."
    with tensors.accounted(model, model_config, whole=weights is None, advice=advice):
        reload_weights(config, model, weights, *args, **kwargs)


def apply() -> None:
    DefaultModelLoader._prepare_weights = _prepare_sound_weights
    for loader in (DefaultModelLoader, RunaiModelStreamerLoader):  # The others copy a state whole.
        loader.load_weights = _accounting(loader.load_weights)
    model_runner.reload_weights = _reload
