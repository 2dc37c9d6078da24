"""vLLM's connector, with our scheduler and worker in it."""

import copy

from torch import Tensor
from typing_extensions import override
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorRole,
)
from vllm.distributed.kv_transfer.kv_connector.v1.mooncake.mooncake_connector import (
    MooncakeBaseConnector,
    should_launch_bootstrap_server,
)
from vllm.utils.network_utils import split_host_port
from vllm.v1.kv_cache_interface import KVCacheConfig

from vllm_ascend.transfer.blocks import whole_blocks
from vllm_ascend.transfer.mooncake import bootstrap, handshake
from vllm_ascend.transfer.mooncake.bootstrap import Source
from vllm_ascend.transfer.mooncake.failures import Failures
from vllm_ascend.transfer.mooncake.receiver import Receiver
from vllm_ascend.transfer.mooncake.regions import regions_of
from vllm_ascend.transfer.mooncake.scheduler import Scheduler
from vllm_ascend.transfer.mooncake.sender import Sender
from vllm_ascend.transfer.mooncake.settings import default_lease_seconds


def _with_defaults(config: VllmConfig, **defaults: object) -> VllmConfig:
    """A copy with these in its kv_connector_extra_config, where the user gave none."""
    config = copy.copy(config)
    transfer = config.kv_transfer_config = copy.copy(config.kv_transfer_config)
    assert transfer is not None
    transfer.kv_connector_extra_config = defaults | transfer.kv_connector_extra_config
    return config


class Worker(Sender, Receiver):
    """Under the role kv_both it is both. Otherwise vLLM starts only one of the two loops."""

    def __init__(self, config: VllmConfig, kv_cache_config: KVCacheConfig) -> None:
        assert config.kv_transfer_config is not None
        self.source = Source(bootstrap.full_engine_id(config), bootstrap.address_of(config))
        address = self.source.bootstrap_address
        if config.kv_transfer_config.is_kv_producer and should_launch_bootstrap_server(config):
            self.bootstrap_server = bootstrap.start_server(*split_host_port(address))
        # Given an address, vLLM registers there and starts no server of its own.
        config = _with_defaults(config, bootstrap_server_address=address)
        super().__init__(config, self.source.engine_id, kv_cache_config)
        self.description = handshake.describe(config, kv_cache_config)

    @override
    def _sync_block_size_with_kernel(self) -> None:
        """Blocks move as the scheduler has them. vLLM would split all layers' by one ratio."""

    @override
    def register_kv_caches(self, kv_caches: dict[str, Tensor]) -> None:
        blocks = whole_blocks(kv_caches, self.kv_cache_config)
        self.regions = list(regions_of(blocks, self.kv_cache_config))
        super().register_kv_caches(blocks)
        # vLLM's own regions may merge layers, for which it would refuse unequal pipelines.
        self.opaque_packed_storages.clear()
        self.region_row_offsets.clear()


class MooncakeConnector(MooncakeBaseConnector):
    connector_scheduler: Scheduler
    connector_worker: Worker

    def __init__(
        self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig
    ) -> None:
        assert vllm_config.kv_transfer_config is not None
        lease = default_lease_seconds(vllm_config.kv_transfer_config.kv_role)
        config = _with_defaults(vllm_config, kv_lease_duration=lease)
        super().__init__(config, role, kv_cache_config)
        if role == KVConnectorRole.SCHEDULER:
            self.connector_scheduler = Scheduler(config, self.engine_id, kv_cache_config)
        else:
            self.connector_worker = Worker(config, kv_cache_config)

    @classmethod
    @override
    def get_required_kvcache_layout(cls, vllm_config: VllmConfig) -> None:
        """Blocks move whole, so each kind of attention keeps its own."""

    @override
    def get_handshake_metadata(self) -> Source:
        return self.connector_worker.source

    @override
    def set_xfer_handshake_metadata_pp_aware(
        self, metadata: dict[tuple[int, int], KVConnectorHandshakeMetadata]
    ) -> None:
        source = metadata[0, 0]
        assert isinstance(source, Source)
        self.connector_scheduler.source = source

    @override
    def build_connector_worker_meta(self) -> Failures | None:
        return self.connector_worker.take_failures()
