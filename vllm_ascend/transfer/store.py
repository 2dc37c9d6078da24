"""Shares blocks of the KV cache between servers, through a Mooncake store."""

import copy
import hashlib
import json
import math
import zlib
from dataclasses import replace
from importlib.metadata import version
from typing import Any

import torch
from typing_extensions import override
from vllm.config import ModelConfig, VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.distributed.kv_transfer.kv_connector.v1.mooncake.transfer_engine_registry import (
    get_shared_transfer_engine,
)
from vllm.distributed.kv_transfer.kv_connector.v1.mooncake_store import connector
from vllm.distributed.kv_transfer.kv_connector.v1.mooncake_store.store_service import (
    MooncakeStoreService,
)
from vllm.v1.kv_cache_interface import KVCacheConfig

from vllm_ascend.transfer.blocks import check_alignment
from vllm_ascend.transfer.identity import describe


class MooncakeStoreConnector(connector.MooncakeStoreConnector):
    def __init__(
        self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig
    ) -> None:
        config = copy.copy(vllm_config)
        transfer = config.kv_transfer_config
        assert transfer is not None
        extra = dict(transfer.kv_connector_extra_config)
        extra["load_async"] = True  # vLLM asserts it, and the official plugin's default is false.
        # It names a socket's file, which two servers on one host would take from each other.
        # The whole path must fit in 107 bytes, beside a host's name of up to 63.
        extra["lookup_rpc_port"] = f"{zlib.crc32(config.instance_id.encode()) >> 8:x}"
        if role == KVConnectorRole.WORKER:
            given_prefix = extra.get("cache_prefix", "")
            extra["cache_prefix"] = f"{given_prefix}@{namespace(config, kv_cache_config)}"
            # As in the official plugin, a card has one engine, which registers the cache once.
            extra.setdefault("reuse_pd_transfer_engine", get_shared_transfer_engine() is not None)
            config.model_config = _as_the_keys_see_it(config)
        config.kv_transfer_config = replace(transfer, kv_connector_extra_config=extra)
        super().__init__(config, role, kv_cache_config)
        if worker := self.connector_worker:
            worker.store_service = OnItsCard(worker.store)

    @override
    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        check_alignment(kv_caches)
        super().register_kv_caches(kv_caches)


def namespace(config: VllmConfig, kv_cache_config: KVCacheConfig) -> str:
    """vLLM's keys hold only the name of the model's folder, and a rank without the ranks' count."""
    facts = {
        "values": describe(config),
        "pages": [repr(group.kv_cache_specs) for group in kv_cache_config.global_kv_cache_groups],
        "layout": config.cache_config.kv_cache_layout,
        "tensor_parallel_size": config.parallel_config.tensor_parallel_size,
        "versions": [version("vllm-ascend-spec"), version("vllm")],
    }
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:16]


def _as_the_keys_see_it(config: VllmConfig) -> ModelConfig:
    """A copy, from which the store's worker reads a name for its keys and a number of KV heads."""
    model = copy.copy(config.model_config)
    model.model = model.architecture  # One checkpoint may lie in folders of different names.
    # Ranks that share a KV head store only one copy. They may not share the draft's heads.
    num_kv_heads = model.get_total_num_kv_heads()
    if config.speculative_config and config.speculative_config.draft_model_config:
        draft = config.speculative_config.draft_model_config
        num_kv_heads = math.lcm(num_kv_heads, draft.get_total_num_kv_heads())
    model.model_arch_config = copy.copy(model.model_arch_config)
    model.model_arch_config.total_num_kv_heads = num_kv_heads
    return model


class OnItsCard(MooncakeStoreService):
    """vLLM's transfer threads select no device, and CANN keeps a context for each thread."""

    def __init__(self, store: Any) -> None:
        super().__init__(store)
        self._card = torch.npu.current_device()

    @override
    def check_save_exists(self, keys: list[str]) -> list[int]:
        """Every save begins with this, before it waits for its step."""
        torch.npu.set_device(self._card)
        return super().check_save_exists(keys)

    @override
    def get(self, keys: list[str], addrs: list[list[int]], sizes: list[list[int]]) -> list[int]:
        torch.npu.set_device(self._card)
        return super().get(keys, addrs, sizes)
