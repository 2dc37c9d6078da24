"""Sparse attention on an int8 cache, whose one plane holds what the 16-bit cache has in two."""

from typing import ClassVar, cast

import torch
import torch.nn.functional as F
import torch_npu
from torch import Tensor
from typing_extensions import override
from vllm.config.cache import CacheDType

from vllm_ascend.attention.backend import CAUSAL
from vllm_ascend.attention.cache_dtype import INT8
from vllm_ascend.attention.latent.base import LatentWeights, per_head
from vllm_ascend.attention.latent.limits import ROPE_SIZE
from vllm_ascend.attention.latent.sparse import (
    ABSORBED,
    Batch,
    SparseLatentAttention,
    SparseLatentBackend,
)

PER_TILE = 2  # The operator's key_quant_mode and value_quant_mode.


def attend_to_int8(
    indices: Tensor, query: Tensor, rows: Tensor, batch: Batch, scale: float, sparse_mode: int
) -> Tensor:
    """Each head of the query ends with its rotary part."""
    cache = rows[:, :, None]
    return torch_npu.npu_kv_quant_sparse_flash_attention(
        query,
        cache,
        cache,
        indices,
        scale,
        key_quant_mode=PER_TILE,
        value_quant_mode=PER_TILE,
        block_table=batch.block_table,
        actual_seq_lengths_query=batch.query_ends,
        actual_seq_lengths_kv=batch.kv_lens,
        layout_query="TND",
        layout_kv="PA_BSND",
        sparse_mode=sparse_mode,
        attention_mode=ABSORBED,
    )


class Int8SparseAttention(SparseLatentAttention):
    """The operator takes a head's absorbed query and its rotary part side by side.

    To join them would take one more operator in each layer. Instead the rotary part goes through
    the product that absorbs the rest, where it meets an identity.
    """

    @override
    def key_up_of(self, w_uk: Tensor) -> Tensor:
        key_up = F.pad(super().key_up_of(w_uk), (0, ROPE_SIZE, 0, ROPE_SIZE))
        key_up[:, -ROPE_SIZE:, -ROPE_SIZE:] = torch.eye(ROPE_SIZE).to(key_up)
        return key_up

    @override
    def attend_in_latent_space(
        self, layer: LatentWeights, q_nope: Tensor, q_pe: Tensor, batch: Batch, topk_indices: Tensor
    ) -> Tensor:
        """For this cache, `store_and_rotate` leaves `q_pe` at the end of each head of `q_nope`."""
        query = per_head(q_nope, layer.key_up)
        return attend_to_int8(topk_indices, query, layer.planes[0], batch, self.scale, CAUSAL)


class Int8SparseBackend(SparseLatentBackend):
    IMPL = Int8SparseAttention
    supported_kv_cache_dtypes: ClassVar[list[CacheDType]] = [cast(CacheDType, INT8)]
