"""The host memory that connectors hold KV cache in."""

from dataclasses import dataclass

import psutil
from vllm.config import VllmConfig
from vllm.distributed.mooncake_store import MooncakeStoreConfig
from vllm.utils.cpu_resource_utils import get_cgroup_memory_limit
from vllm.utils.mem_utils import format_gib

from vllm_ascend.attention.cache import place_layers
from vllm_ascend.deployment.memory.account import Account
from vllm_ascend.transfer import offload_settings, store_settings
from vllm_ascend.transfer.connectors import settings_of


@dataclass(frozen=True)
class HostMemory:
    """In bytes, for all of a server's ranks on one host."""

    offloading: int
    store: int

    @property
    def total(self) -> int:
        return self.offloading + self.store


def _offloading_bytes_of_rank(config: VllmConfig) -> int:
    """Each data-parallel replica takes the whole size, and its ranks split it."""
    for settings in settings_of(config):
        if settings["kv_connector"] == offload_settings.NAME:
            size = settings["kv_connector_extra_config"][offload_settings.SIZE]
            return int(size) // config.parallel_config.world_size
    return 0


def _store_bytes_of_rank(config: VllmConfig) -> int:
    if all(settings["kv_connector"] != store_settings.NAME for settings in settings_of(config)):
        return 0
    store = MooncakeStoreConfig.load_from_config()
    return store.global_segment_size + store.local_buffer_size


def host_memory(config: VllmConfig) -> HostMemory:
    parallel = config.parallel_config
    num_ranks = parallel.local_world_size * max(parallel.data_parallel_size_local, 1)
    return HostMemory(
        offloading=num_ranks * _offloading_bytes_of_rank(config),
        store=num_ranks * _store_bytes_of_rank(config),
    )


def offloaded_tokens(stages: list[Account]) -> int:
    """The fewest that a replica's share holds. vLLM may skip blocks of windows and states."""
    config = stages[0].config
    num_blocks = _offloading_bytes_of_rank(config) // max(map(_block_bytes, stages))
    blocks_per_token = sum(
        1 / group.block_size for group in stages[0].groups if group.prefix_cacheable
    )
    return int(num_blocks / blocks_per_token)


def _block_bytes(stage: Account) -> int:
    """Without what a kind of attention keeps beside the cache, which stays on the card."""
    groups = [group.for_layers(stage.skeleton.cache_layers) for group in stage.groups]
    return place_layers(stage.skeleton.config, groups, num_blocks=1).kv_cache_tensors[0].size


def check_host_fit(config: VllmConfig) -> None:
    """Pinned memory cannot be swapped, so the kernel would kill a worker without a word."""
    needed = host_memory(config).total
    if not needed:
        return
    limit = min(filter(None, (psutil.virtual_memory().total, get_cgroup_memory_limit())))
    if needed >= limit:
        raise ValueError(
            f"The KV cache would take {format_gib(needed)} GiB of host memory, and this host or "
            f"container has {format_gib(limit)}. Lower --kv-offloading-size, which each replica "
            "takes, or the store's global_segment_size and local_buffer_size, which each card does."
        )
