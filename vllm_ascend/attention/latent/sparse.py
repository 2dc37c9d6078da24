"""Latent attention over the keys that an indexer picks. Its lengths stay on the device."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch_npu
from typing_extensions import override
from vllm.v1.attention.backend import CommonAttentionMetadata

from vllm_ascend.attention.dense.fused import CAUSAL
from vllm_ascend.attention.latent.base import LatentAttention, NoMetadata, PlaneBackend, per_head
from vllm_ascend.device.chips import BLOCK_SIZE
from vllm_ascend.graph.acl_graph import AclGraph

ABSORBED = 2  # The operator's attention_mode.


class Batch(NamedTuple):
    """The requests as both operators take them, on the device."""

    query_ends: torch.Tensor
    kv_lens: torch.Tensor
    table: torch.Tensor


@dataclass(eq=False)
class SparseMetadata:
    """vLLM's own buffers, padded requests and all: the operators pass over those without rows."""

    starts: torch.Tensor
    lengths: torch.Tensor
    block_table: torch.Tensor
    _shared: dict[str, torch.Tensor] = field(default_factory=dict)

    def _once(self, name: str, make: Callable[[], torch.Tensor]) -> torch.Tensor:
        """For all layers. A graph must compute it again, whatever an eager run has left."""
        if graph := AclGraph.capturing:
            return graph.shared_scratch((self, name), make)
        if name not in self._shared:
            self._shared[name] = make()
        return self._shared[name]

    @property
    def batch(self) -> Batch:
        capacity = self.block_table.shape[1] * BLOCK_SIZE  # A dummy request may be longer.
        kv_lens = self._once("kv_lens", lambda: self.lengths.clamp(max=capacity))
        return Batch(self.starts[1:], kv_lens, self.block_table)

    def padding(self, rows: int) -> torch.Tensor:
        """The rows of no request, which the operators leave unwritten."""
        like = {"dtype": self.starts.dtype, "device": self.starts.device}
        return self._once("padding", lambda: torch.arange(rows, **like) >= self.starts[-1])


def best_keys(
    query: torch.Tensor, weights: torch.Tensor, keys: torch.Tensor, batch: Batch, count: int
) -> torch.Tensor:
    """For each row, the positions of the `count` best keys that it may see, and then -1."""
    return torch_npu.npu_lightning_indexer(
        *(query, keys[:, :, None], weights),
        actual_seq_lengths_query=batch.query_ends,
        actual_seq_lengths_key=batch.kv_lens,
        block_table=batch.table,
        layout_query="TND",
        layout_key="PA_BSND",
        sparse_count=count,
        sparse_mode=CAUSAL,
    )[0]


def attend_to(
    listed: torch.Tensor,
    queries: tuple[torch.Tensor, torch.Tensor],
    keys: tuple[torch.Tensor, torch.Tensor],
    batch: Batch,
    scale: float,
    mask: int,
) -> torch.Tensor:
    """Queries and keys are each a latent and a rotary part. A key's latent is its value too."""
    return torch_npu.npu_sparse_flash_attention(
        *(queries[0], keys[0], keys[0], listed, scale),
        block_table=batch.table,
        actual_seq_lengths_query=batch.query_ends,
        actual_seq_lengths_kv=batch.kv_lens,
        query_rope=queries[1],
        key_rope=keys[1],
        layout_query="TND",
        layout_kv="PA_BSND",
        sparse_mode=mask,
        attention_mode=ABSORBED,
    )[0]


def select_keys(
    query: torch.Tensor,
    weights: torch.Tensor,
    keys: torch.Tensor,
    metadata: SparseMetadata,
    count: int,
) -> torch.Tensor:
    return best_keys(query, weights, keys, metadata.batch, count)


class SparseMetadataBuilder(NoMetadata):
    @override
    def build(  # type: ignore[override]
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, **_: Any
    ) -> SparseMetadata:
        common = common_attn_metadata
        return SparseMetadata(common.query_start_loc, common.seq_lens, common.block_table_tensor)


class SparseLatentAttention(LatentAttention):
    is_sparse = True

    def attend(
        self,
        layer: Any,
        plain: torch.Tensor,
        rope: torch.Tensor,
        metadata: SparseMetadata,
        selected: torch.Tensor,
    ) -> torch.Tensor:
        latents, ropes = (plane[:, :, None] for plane in layer.planes[:2])
        queries = per_head(plain, layer.key_up), rope
        mixed = attend_to(selected, queries, (latents, ropes), metadata.batch, self.scale, CAUSAL)
        padding = metadata.padding(len(plain))[:, None, None]
        return per_head(mixed, layer.value_up).masked_fill_(padding, 0)


class SparseLatentBackend(PlaneBackend):
    @staticmethod
    @override
    def get_impl_cls() -> type[SparseLatentAttention]:
        return SparseLatentAttention

    @staticmethod
    @override
    def get_builder_cls() -> type[SparseMetadataBuilder]:
        return SparseMetadataBuilder

    @classmethod
    @override
    def is_sparse(cls) -> bool:
        return True
