"""Where experts should go. vLLM imports this file in a helper process that has no device."""

import torch
from torch import Tensor
from typing_extensions import override
from vllm.distributed.eplb.policy import DefaultEplbPolicy, EplbStats

LEAST_GAIN = 0.05  # vLLM asks for as much on ROCm.


class SparingPolicy(DefaultEplbPolicy):
    """vLLM's placement, for the layers whose busiest rank it relieves.

    vLLM deals nearly all experts out anew each time, and every one would travel through the hosts.
    """

    @override
    def rebalance_experts(
        self, stats: EplbStats, old_global_expert_indices: Tensor | None = None
    ) -> Tensor:
        old = old_global_expert_indices
        new = super().rebalance_experts(stats, old)
        if old is None:
            return new
        gains = _busiest_load(stats, new) < (1 - LEAST_GAIN) * _busiest_load(stats, old)
        return torch.where(gains[:, None], new, old)


def _busiest_load(stats: EplbStats, physical_to_logical: Tensor) -> Tensor:
    """The rows of each layer's busiest rank."""
    loads = stats.global_expert_load_window.float()
    ones = torch.ones_like(physical_to_logical, dtype=loads.dtype)
    num_replicas = torch.zeros_like(loads).scatter_add_(1, physical_to_logical, ones)
    shares = (loads / num_replicas).gather(1, physical_to_logical)
    return shares.view(len(loads), stats.num_gpus, -1).sum(dim=2).amax(dim=1)
