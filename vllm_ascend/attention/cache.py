"""Lays out the KV cache when a draft's pages differ in size from its target's."""

from dataclasses import replace

from typing_extensions import override
from vllm.config import VllmConfig
from vllm.v1.core.kv_cache_planning import (
    DefaultKVCacheConfigBuilder,
    can_share_block_table,
    get_kv_cache_config_from_groups,
    unify_hybrid_kv_cache_specs,
)
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, SlidingWindowManager
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheGroup, KVCacheLayerConfig

from vllm_ascend.attention.compressed import groups as compressed
from vllm_ascend.attention.dense import limits
from vllm_ascend.attention.kinds import is_compressed
from vllm_ascend.attention.recurrent.groups import regroup


class AscendCacheBuilder(DefaultKVCacheConfigBuilder):
    """vLLM refuses unequal pages in separate key and value planes, since its groups share memory.

    A single group shares none, so such layers go in one, each page size in a region of its own.
    """

    @override
    def get_kv_cache_groups(
        self, vllm_config: VllmConfig, layer_configs: dict[str, KVCacheLayerConfig]
    ) -> list[KVCacheGroup]:
        if is_compressed(vllm_config.model_config):
            return compressed.groups_of(layer_configs)
        if vllm_config.model_config.is_hybrid:
            return regroup(super().get_kv_cache_groups(vllm_config, layer_configs))
        if len({layer.spec.page_size_bytes for layer in layer_configs.values()}) > 1:
            if not can_share_block_table(layer_configs):
                # vLLM lets windowed layers keep all their blocks only beside a layer that does.
                name, layer = next(iter(layer_configs.items()))
                if layer.manager_cls is SlidingWindowManager:
                    layer = replace(layer, manager_config=FullAttentionManager.config())
                    layer_configs[name] = layer
            unify_hybrid_kv_cache_specs(layer_configs)
        return super().get_kv_cache_groups(vllm_config, layer_configs)

    @override
    def get_kv_cache_config_from_groups(
        self, vllm_config: VllmConfig, kv_cache_groups: list[KVCacheGroup], num_blocks: int
    ) -> KVCacheConfig:
        most = limits.max_num_blocks(vllm_config, kv_cache_groups)
        # The worker holds a profiled cache to this, and refuses a larger one by its flag.
        if most is not None and num_blocks > most:
            raise ValueError(
                f"Ascend's attention can address only {most} blocks of this model's KV cache, not "
                f"{num_blocks}. Pass --num-gpu-blocks-override {most}."
            )
        cache = place_layers(vllm_config, kv_cache_groups, num_blocks)
        if is_compressed(vllm_config.model_config):
            return compressed.with_sink_keys(cache)
        return cache


def place_layers(config: VllmConfig, groups: list[KVCacheGroup], num_blocks: int) -> KVCacheConfig:
    """As vLLM places them, but for a lone group, where each page size gets its own region."""
    if len(groups) != 1:
        return get_kv_cache_config_from_groups(config, groups, num_blocks)
    (group,) = groups
    layers_by_page: dict[int, list[str]] = {}
    for name, spec in group.kv_cache_specs.items():
        layers_by_page.setdefault(spec.page_size_bytes, []).append(name)
    tensors, size = [], 0
    for layers in layers_by_page.values():
        region = get_kv_cache_config_from_groups(config, [group.for_layers(layers)], num_blocks)
        tensors += [replace(t, offset=size + t.offset) for t in region.kv_cache_tensors]
        size += region.kv_cache_tensors[0].size
    tensors = [replace(tensor, size=size) for tensor in tensors]
    return replace(region, kv_cache_tensors=tensors, kv_cache_groups=groups)
