"""Connects HCCL's communicators at a moment when no rank can be late.

HCCL connects at a group's first collective, and gives a late peer only HCCL_CONNECT_TIMEOUT, 120 s.
Ranks load weights and compile kernels further apart than that. Only the groups that a model uses
are connected, since each takes 400 MB of buffers and dozens of streams.
"""

import os
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from vllm.config import VllmConfig
from vllm.distributed import GroupCoordinator, get_dp_group, get_ep_group

from vllm_ascend.device import runtime

if TYPE_CHECKING:  # The plan imports this module before vLLM's layers can be.
    from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig


def connect(group: GroupCoordinator) -> None:
    """All of the group's ranks must call it."""
    if group.world_size > 1:
        group.barrier()  # This runs on the hosts, which wait far longer than HCCL does.
        dist.all_reduce(torch.zeros(1, device=group.device), group=group.device_group)


def may_use_mc2(config: VllmConfig) -> bool:
    """Within one replica every rank already has every row, and MC2 would only add traffic."""
    parallel = config.parallel_config
    is_spread = parallel.enable_expert_parallel and parallel.data_parallel_size > 1
    return config.model_config.is_moe and is_spread


def dispatch_group(moe: "FusedMoEConfig") -> GroupCoordinator:
    """The ranks whose rows a layer of experts gathers."""
    return get_ep_group() if moe.sp_size > 1 else get_dp_group()


def limit_buffers() -> None:
    """Call it before any communicator exists. os.environ keeps what the user gave, for MC2.

    vLLM passes its groups no options, so they take the size that torch_npu reads once from the C
    library's environment (GetHcclBufferSize in OptionsManager.cpp).
    """
    os.putenv("HCCL_BUFFSIZE", str(runtime.hccl_buffer_mib()))
