"""Connects HCCL's communicators at a moment when no rank can be late.

HCCL connects at a group's first collective, and gives a late peer only HCCL_CONNECT_TIMEOUT, 120 s.
Ranks load weights and compile kernels further apart than that. Only the groups that a model uses
are connected, since each takes 400 MB of buffers and dozens of streams.
"""

import torch
import torch.distributed as dist
from vllm.distributed import GroupCoordinator, get_dp_group, get_ep_group
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner


def connect(group: GroupCoordinator) -> None:
    """All of the group's ranks must call it."""
    if group.world_size > 1:
        group.barrier()  # This runs on the hosts, which wait far longer than HCCL does.
        dist.all_reduce(torch.zeros(1, device=group.device), group=group.device_group)


def dispatch_group(moe: FusedMoEConfig) -> GroupCoordinator:
    """The ranks whose rows a layer of experts gathers."""
    return get_ep_group() if moe.sp_size > 1 else get_dp_group()


def connect_experts(model: torch.nn.Module) -> None:
    """Only the built layers show which group they use, and loading uses neither."""
    layers = (layer for layer in model.modules() if isinstance(layer, MoERunner))
    for group in dict.fromkeys(dispatch_group(layer.moe_config) for layer in layers):
        connect(group)
