"""Starts the KV cache at an address that Mooncake can register, if there is a connector.

Cause: vLLM allocates it with torch.zeros, and lets a platform choose only the memory pool.
Remove when the platform may allocate it, or state an alignment.
"""

import torch
from vllm.distributed.kv_transfer import has_kv_transfer_group
from vllm.v1.worker import utils

from vllm_ascend.transfer.blocks import aligned_zeros

upstream = utils._allocate_kv_cache_buffer


def _allocate_kv_cache_buffer(raw_size: int, device: torch.device) -> torch.Tensor:
    if has_kv_transfer_group():
        return aligned_zeros(raw_size, device)
    return upstream(raw_size, device)


def apply() -> None:
    utils._allocate_kv_cache_buffer = _allocate_kv_cache_buffer
