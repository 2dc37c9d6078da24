"""Latent attention over the keys that an indexer picks. Its lengths stay on the device."""

from typing import NamedTuple

import torch_npu
from torch import Tensor
from typing_extensions import override

from vllm_ascend.attention.backend import CAUSAL, Step
from vllm_ascend.attention.latent.base import LatentAttention, LatentWeights, PlaneBackend, per_head
from vllm_ascend.device.chips import BLOCK_SIZE

ABSORBED = 2  # The operator's attention_mode.


class Batch(NamedTuple):
    """The requests as both operators take them, on the device. They pass over the empty ones."""

    query_ends: Tensor
    kv_lens: Tensor
    block_table: Tensor

    @classmethod
    def of(cls, step: Step) -> "Batch":
        common = step.common
        block_table = common.block_table_tensor
        capacity = block_table.shape[1] * BLOCK_SIZE  # A dummy request may be longer.
        kv_lens = step.once("kv_lens", lambda: common.seq_lens.clamp(max=capacity))
        return cls(common.query_start_loc[1:], kv_lens, block_table)


def best_keys(query: Tensor, weights: Tensor, keys: Tensor, batch: Batch, topk: int) -> Tensor:
    """For each row, the positions of the `topk` best keys that it may see, and then -1."""
    return torch_npu.npu_lightning_indexer(
        query,
        keys[:, :, None],
        weights,
        actual_seq_lengths_query=batch.query_ends,
        actual_seq_lengths_key=batch.kv_lens,
        block_table=batch.block_table,
        layout_query="TND",
        layout_key="PA_BSND",
        sparse_count=topk,
        sparse_mode=CAUSAL,
    )[0]


def attend_to(
    indices: Tensor,
    queries: tuple[Tensor, Tensor],
    keys: tuple[Tensor, Tensor],
    batch: Batch,
    scale: float,
    sparse_mode: int,
) -> Tensor:
    """Queries and keys are each a latent and a rotary part. A key's latent is its value too."""
    ql_nope, q_pe = queries
    kv_c_cache, k_pe_cache = keys
    return torch_npu.npu_sparse_flash_attention(
        ql_nope,
        kv_c_cache,
        kv_c_cache,
        indices,
        scale,
        block_table=batch.block_table,
        actual_seq_lengths_query=batch.query_ends,
        actual_seq_lengths_kv=batch.kv_lens,
        query_rope=q_pe,
        key_rope=k_pe_cache,
        layout_query="TND",
        layout_kv="PA_BSND",
        sparse_mode=sparse_mode,
        attention_mode=ABSORBED,
    )[0]


class SparseLatentAttention(LatentAttention):
    is_sparse = True

    def attend(
        self,
        layer: LatentWeights,
        q_nope: Tensor,
        q_pe: Tensor,
        step: Step,
        topk_indices: Tensor,
    ) -> Tensor:
        attn_output = self.attend_in_latent_space(layer, q_nope, q_pe, Batch.of(step), topk_indices)
        return per_head(attn_output, layer.value_up).masked_fill_(step.padding(len(q_nope)), 0)

    def attend_in_latent_space(
        self, layer: LatentWeights, q_nope: Tensor, q_pe: Tensor, batch: Batch, topk_indices: Tensor
    ) -> Tensor:
        kv_c_cache, k_pe_cache = (plane[:, :, None] for plane in layer.planes[:2])
        queries = per_head(q_nope, layer.key_up), q_pe
        return attend_to(topk_indices, queries, (kv_c_cache, k_pe_cache), batch, self.scale, CAUSAL)


class SparseLatentBackend(PlaneBackend):
    IMPL = SparseLatentAttention

    @classmethod
    @override
    def is_sparse(cls) -> bool:
        return True
