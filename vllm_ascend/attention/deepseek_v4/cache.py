"""The caches of compressed attention, and what they know of a step. See groups.py too."""

from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from typing_extensions import override
from vllm.config import VllmConfig
from vllm.forward_context import get_forward_context
from vllm.v1.attention.backend import MultipleOf
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, SlidingWindowManager
from vllm.v1.kv_cache_interface import KVCacheLayerConfig, KVCacheSpec, MLAAttentionSpec

from vllm_ascend.attention.backend import Step
from vllm_ascend.attention.deepseek_v4.kernels.rows import PAGE_VALUES, Paged
from vllm_ascend.attention.latent.base import PlaneBackend
from vllm_ascend.attention.latent.layer import Plane
from vllm_ascend.attention.latent.limits import ROPE_SIZE


class CompressedBackend(PlaneBackend):
    @staticmethod
    @override
    def get_supported_kernel_block_sizes(
        kv_cache_spec: KVCacheSpec | None = None,
    ) -> list[int | MultipleOf]:
        return [MultipleOf(1)]


class Pages(Plane):
    """A row of `width` values for each `ratio` tokens. With a `window`, older ones are freed."""

    def __init__(self, name: str, width: int, ratio: int = 1, window: int | None = None) -> None:
        super().__init__(name, width)
        self.prefix = name
        self.ratio = ratio
        self.window = window

    @override
    def get_attn_backend(self) -> type[CompressedBackend]:
        return CompressedBackend

    @override
    def get_kv_cache_config(self, vllm_config: VllmConfig) -> KVCacheLayerConfig:
        spec = MLAAttentionSpec(
            block_size=PAGE_VALUES.value // self.width * self.ratio,
            num_kv_heads=1,
            max_tp_shards=1,
            head_size=self.width,
            dtype=self.dtype,
            tokens_per_state=self.ratio,
        )
        if self.window is None:
            return FullAttentionManager.layer_config(spec)
        return SlidingWindowManager.layer_config(spec, sliding_window=self.window)

    @property
    def step(self) -> Step | None:
        """There is none while vLLM profiles memory, or captures the pieces around attention."""
        steps: Any = get_forward_context().attn_metadata
        return steps.get(self.prefix) if steps else None

    def paged(self) -> Paged:
        steps: Any = get_forward_context().attn_metadata
        common = steps[self.prefix].common
        return Paged(self.kv_cache, common.slot_mapping, common.block_table_tensor)


class Window(Pages):
    @override
    def bind_kv_cache(self, kv_cache: Tensor) -> None:
        super().bind_kv_cache(kv_cache)
        self.sink_keys = sink_keys_for(self.kv_cache)


# By shape and dtype. Each is freed with the last window that uses it.
_sink_keys: WeakValueDictionary[tuple[torch.Size, torch.dtype], Tensor] = WeakValueDictionary()


def sink_keys_for(cache: Tensor) -> Tensor:
    """The operator's `key_rope`: ones for the sink, and zeros for every other key.

    The operator finds it by the keys' block table, so it needs as many blocks as they have
    (sparse_flash_attention_tiling.cpp). It never changes, so all layers share one, and it has an
    allocation of its own, which nothing that moves or clears the cache need know of.
    """
    sink_keys = _sink_keys.get((cache.shape, cache.dtype))
    if sink_keys is None:
        num_blocks, block_size, _ = cache.shape
        sink_keys = cache.new_zeros(num_blocks, block_size, 1, ROPE_SIZE)
        sink_keys[0, 0].fill_(1)
        _sink_keys[cache.shape, cache.dtype] = sink_keys
    return sink_keys
