"""The experts' weights under --enable-eplb: building and loading replicas, and moving them."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import FusedMoEFactory, RoutedExperts
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from vllm_ascend.device.addresses import bytes_at


def balanced_moe(**options: Any) -> MoERunner:
    """vLLM's `FusedMoEFactory`, for a model that does not pass it the balancer's settings."""
    parallel = get_current_vllm_config().parallel_config
    options["enable_eplb"] = parallel.enable_eplb
    options["num_redundant_experts"] = parallel.eplb_config.num_redundant_experts
    return FusedMoEFactory(**options)


def balanced_layers(model: torch.nn.Module) -> list[MoERunner]:
    return [
        layer
        for layer in model.modules()
        if isinstance(layer, MoERunner) and layer.eplb_state is not None
    ]


def like_layers(model: torch.nn.Module) -> list[list[MoERunner]]:
    """Layers that can share one buffer for arriving experts. A checkpoint may mix formats."""
    groups: dict[tuple[object, ...], list[MoERunner]] = {}
    for layer in balanced_layers(model):
        sizes = [(tensor.shape, tensor.dtype) for tensor in expert_tensors(layer.routed_experts)]
        groups.setdefault((layer.moe_config.num_logical_experts, *sizes), []).append(layer)
    return list(groups.values())


def expert_tensors(experts: RoutedExperts) -> list[Tensor]:
    """The parameters, and what a format derives from them, which vLLM would leave behind."""
    held = dict(experts.named_parameters(recurse=False)) | vars(experts)
    return [
        tensor
        for name, tensor in held.items()
        if name.startswith(("w13_", "w2_")) and isinstance(tensor, Tensor)
    ]


def movable(tensor: Tensor) -> Tensor:
    """The same memory, as a row of plain bytes for each expert.

    NZ tiles only the last two axes, so an expert's tiles lie together (torch_npu's
    FormatHelper.cpp). A view would still be NZ, and torch_npu would convert it at each copy.
    """
    assert tensor.is_contiguous()
    return bytes_at(tensor.data_ptr(), tensor.nbytes, tensor.device).view(len(tensor), -1)


def load_replicas_too(model: torch.nn.Module) -> None:
    """vLLM's MTP layers, and some of its targets, would leave their redundant experts empty."""
    for layer in balanced_layers(model):
        experts = layer.routed_experts
        for parameter in expert_tensors(experts):
            parameter.weight_loader = _into_every_replica(experts, parameter.weight_loader)


def _into_every_replica(
    experts: RoutedExperts, weight_loader: Callable[..., bool | None]
) -> Callable[..., bool | None]:
    num_logical_experts = experts.moe_config.num_logical_experts

    @functools.wraps(weight_loader)
    def load(
        param: torch.nn.Parameter,
        loaded_weight: Tensor,
        weight_name: str,
        shard_id: str,
        expert_id: int,
        return_success: bool = False,
    ) -> bool | None:
        is_loaded = False
        if expert_id < num_logical_experts:  # A loader that names a replica has named this too.
            for replica in range(expert_id, experts.global_num_experts, num_logical_experts):
                if weight_loader(param, loaded_weight, weight_name, shard_id, replica, True):
                    is_loaded = True
        return is_loaded if return_success else None

    return load
