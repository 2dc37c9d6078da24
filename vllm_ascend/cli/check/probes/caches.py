"""Caches as an engine has them: views of one allocation, most of them far into it."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import (
    KVCacheGroup,
    KVCacheLayerConfig,
    KVCacheLayout,
    KVCacheSpec,
)
from vllm.v1.worker.utils import allocate_kv_cache

from vllm_ascend.attention.cache import place_layers
from vllm_ascend.attention.latent.layer import Plane
from vllm_ascend.device.chips import BLOCK_SIZE

NUM_LAYERS = 3  # A probe gets the last one's caches.


@functools.cache
def _config(layout: KVCacheLayout) -> VllmConfig:
    config = VllmConfig()
    config.cache_config.kv_cache_layout = layout.name
    config.cache_config.block_size = BLOCK_SIZE
    return config


def _allocate(
    caches: list[KVCacheLayerConfig],
    num_blocks: int,
    layout: KVCacheLayout,
) -> list[Tensor]:
    layers = {f"cache.{index}": cache for index, cache in enumerate(caches * NUM_LAYERS)}
    placed = place_layers(_config(layout), [KVCacheGroup.from_layers(layers)], num_blocks)
    views = allocate_kv_cache(placed, torch.device("npu"), layout)
    return [views[name] for name in layers][-len(caches) :]


def allocate_pages(spec: KVCacheSpec, num_blocks: int, layout: KVCacheLayout) -> Tensor:
    """What vLLM would bind to a layer with this spec."""
    return _allocate([FullAttentionManager.layer_config(spec)], num_blocks, layout)[0]


def allocate_planes(
    make_planes: Callable[[], list[Plane]],
    num_blocks: int,
    dtype: torch.dtype,
) -> list[Plane]:
    """Builds one layer's planes, and binds their caches."""
    config = _config(KVCacheLayout.LHBNC)
    with set_current_vllm_config(config), set_default_torch_dtype(dtype):
        planes = make_planes()
    config.compilation_config.static_forward_context.clear()  # It would keep them for good.
    caches = [plane.get_kv_cache_config(config) for plane in planes]
    views = _allocate(caches, num_blocks, KVCacheLayout.LHBNC)
    for plane, view in zip(planes, views, strict=True):
        plane.bind_kv_cache(view)
    return planes
