"""Lays out the KV cache, as the model's kind of attention says."""

import functools
from dataclasses import replace

from typing_extensions import override
from vllm.config import VllmConfig
from vllm.v1.core.kv_cache_planning import (
    DefaultKVCacheConfigBuilder,
    get_kv_cache_config_from_groups,
)
from vllm.v1.core.single_type_kv_cache_manager import (
    DFlashSlidingWindowManager,
    SlidingWindowManager,
)
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheGroup

from vllm_ascend.attention.dense import limits
from vllm_ascend.attention.kind import LayerConfigs
from vllm_ascend.attention.kinds import cache_kind_of, kinds_of

KEEPING_CONNECTORS = ("OffloadingConnector", "MooncakeStoreConnector")


class AscendCacheBuilder(DefaultKVCacheConfigBuilder):
    @override
    def get_kv_cache_groups(
        self, vllm_config: VllmConfig, layer_configs: LayerConfigs
    ) -> list[KVCacheGroup]:
        as_vllm_does = functools.partial(super().get_kv_cache_groups, vllm_config)
        groups = cache_kind_of(vllm_config.model_config).group_layers(layer_configs, as_vllm_does)
        transfer = vllm_config.kv_transfer_config
        if transfer is not None and any(map(transfer.has_connector, KEEPING_CONNECTORS)):
            return list(map(_with_whole_window, groups))
        return groups

    @override
    def get_kv_cache_config_from_groups(
        self, vllm_config: VllmConfig, kv_cache_groups: list[KVCacheGroup], num_blocks: int
    ) -> KVCacheConfig:
        limit = max_num_blocks(vllm_config, kv_cache_groups)
        # The worker holds a profiled cache to this, and refuses a larger one by its flag.
        if limit is not None and num_blocks > limit:
            raise ValueError(
                f"Ascend's attention can address only {limit} blocks of this model's KV cache, not "
                f"{num_blocks}. Pass --num-gpu-blocks-override {limit}."
            )
        return place_layers(vllm_config, kv_cache_groups, num_blocks)

    @override
    def _get_pool_bytes_per_block(
        self, vllm_config: VllmConfig, kv_cache_groups: list[KVCacheGroup]
    ) -> int:
        return allocated_bytes(vllm_config, kv_cache_groups, num_blocks=1)


def _with_whole_window(group: KVCacheGroup) -> KVCacheGroup:
    """A block draft's window has blocks only before a prompt's end, and not before a prefix's.

    The connectors that keep blocks take it for a plain window. The store would report a hit on
    blocks that nobody has saved, and then fail the request.
    """
    params = group.manager_config.params
    if not isinstance(params, DFlashSlidingWindowManager.Params):
        return group
    plain = SlidingWindowManager.config(
        sliding_window=params.sliding_window, extra_retained_tokens=params.extra_retained_tokens
    )
    return replace(group, manager_config=plain)


def allocated_bytes(config: VllmConfig, groups: list[KVCacheGroup], num_blocks: int) -> int:
    """The cache's allocation, and what grows beside it."""
    size = place_layers(config, groups, num_blocks).kv_cache_tensors[0].size
    beside = sum(kind.bytes_beside_block(groups) for kind in kinds_of(config.model_config))
    return size + num_blocks * beside


def max_num_blocks(config: VllmConfig, groups: list[KVCacheGroup]) -> int | None:
    """The most that attention can address. Only the dense operators have a limit."""
    return limits.max_num_blocks(config.cache_config.get_resolved_kv_cache_layout(), groups)


def place_layers(config: VllmConfig, groups: list[KVCacheGroup], num_blocks: int) -> KVCacheConfig:
    """As vLLM places them, but in a lone group or a hybrid, each page size gets its own region."""
    if len(groups) != 1 and not cache_kind_of(config.model_config).holds_states:
        return get_kv_cache_config_from_groups(config, groups, num_blocks)
    layers_by_page: dict[int, list[str]] = {}
    for group in groups:
        for name, spec in group.kv_cache_specs.items():
            layers_by_page.setdefault(spec.page_size_bytes, []).append(name)
    tensors = []
    size = 0
    for layers in layers_by_page.values():
        parts = [group.for_layers(layers) for group in groups]
        region = get_kv_cache_config_from_groups(config, parts, num_blocks)
        tensors += [replace(t, offset=size + t.offset) for t in region.kv_cache_tensors]
        size += region.kv_cache_tensors[0].size
    tensors = [replace(tensor, size=size) for tensor in tensors]
    return replace(region, kv_cache_tensors=tensors, kv_cache_groups=groups)
