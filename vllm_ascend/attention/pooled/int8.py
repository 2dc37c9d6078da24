"""Attention by pooled keys on an int8 cache, for latents that have one head.

No page of 656-byte rows that is worth having is also whole pages of the indexer's. So the pooled
keys and the ring get a plane of their own, whose pages are as in pages.py without the latents.
"""

import torch
from torch import Tensor
from typing_extensions import override
from vllm.config import VllmConfig
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import KVCacheLayerConfig, MLAAttentionSpec

from vllm_ascend.attention.backend import NO_MASK
from vllm_ascend.attention.latent import packed_rows
from vllm_ascend.attention.latent.int8 import attend_to_int8
from vllm_ascend.attention.latent.layer import Plane
from vllm_ascend.attention.latent.limits import LATENT_SIZE, ROPE_SIZE
from vllm_ascend.attention.latent.sparse import Batch
from vllm_ascend.attention.pooled.backend import PooledStep
from vllm_ascend.attention.pooled.kernels.int8_rows import store_int8_rows
from vllm_ascend.attention.pooled.kernels.lists import Layout
from vllm_ascend.attention.pooled.layer import PooledAttention
from vllm_ascend.attention.pooled.pages import INDEX_PLANE_WIDTH


def attend_to_int8_groups(
    query: Tensor, cache: Tensor, layout: Layout, sparse_indices: Tensor, scale: float
) -> Tensor:
    batch = Batch(layout.query_ends, layout.kv_lens, layout.block_table)
    return attend_to_int8(sparse_indices, query, cache, batch, scale, NO_MASK)


class Int8PooledAttention(PooledAttention):
    query_size = LATENT_SIZE + ROPE_SIZE
    shares_pages = False

    def __init__(self, name: str, num_heads: int, scale: float) -> None:
        super().__init__(name, num_heads, scale)
        self.index_plane = Plane(f"{name.rpartition('.')[0]}.index_cache", INDEX_PLANE_WIDTH)

    @override
    def get_kv_cache_config(self, vllm_config: VllmConfig) -> KVCacheLayerConfig:
        spec = MLAAttentionSpec(
            block_size=vllm_config.cache_config.block_size,
            num_kv_heads=1,
            max_tp_shards=1,
            head_size=LATENT_SIZE,
            dtype=torch.int8,
            state_content_bytes=packed_rows.row_bytes(self.dtype),
        )
        return FullAttentionManager.layer_config(spec)

    @override
    def bind_kv_cache(self, kv_cache: Tensor) -> None:
        self.kv_cache = kv_cache.squeeze(1)

    @property
    @override
    def index_cache(self) -> Tensor:
        return self.index_plane.kv_cache

    @override
    def attend_to_lists(
        self, step: PooledStep, layout: Layout, query: Tensor, latents: Tensor, lists: Tensor
    ) -> Tensor:
        store_int8_rows(layout, step.common.slot_mapping, latents, self.kv_cache)
        return attend_to_int8_groups(query, self.kv_cache, layout, lists, self.scale)
