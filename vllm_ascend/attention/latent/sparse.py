"""Latent attention over the keys that an indexer picks. Its lengths stay on the device."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch_npu
from typing_extensions import override
from vllm.v1.attention.backend import CommonAttentionMetadata

from vllm_ascend.attention.dense.fused import CAUSAL
from vllm_ascend.attention.latent.base import LatentAttention, NoMetadata, PlaneBackend, per_head
from vllm_ascend.device.chips import BLOCK_SIZE
from vllm_ascend.graph.acl_graph import AclGraph

ABSORBED = 2  # The operator's attention_mode.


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
    def kv_lens(self) -> torch.Tensor:
        capacity = self.block_table.shape[1] * BLOCK_SIZE  # A dummy request may be longer.
        return self._once("kv_lens", lambda: self.lengths.clamp(max=capacity))

    def padding(self, rows: int) -> torch.Tensor:
        """The rows of no request, which the operators leave unwritten."""
        like = {"dtype": self.starts.dtype, "device": self.starts.device}
        return self._once("padding", lambda: torch.arange(rows, **like) >= self.starts[-1])


def select_keys(
    query: torch.Tensor,
    weights: torch.Tensor,
    keys: torch.Tensor,
    metadata: SparseMetadata,
    count: int,
) -> torch.Tensor:
    """For each row, the positions of the `count` best keys that it may see, and then -1."""
    return torch_npu.npu_lightning_indexer(
        query,
        keys[:, :, None],
        weights,
        actual_seq_lengths_query=metadata.starts[1:],
        actual_seq_lengths_key=metadata.kv_lens,
        block_table=metadata.block_table,
        layout_query="TND",
        layout_key="PA_BSND",
        sparse_count=count,
        sparse_mode=CAUSAL,
    )[0]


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
        mixed = torch_npu.npu_sparse_flash_attention(
            *(per_head(plain, layer.key_up), latents, latents, selected, self.scale),
            block_table=metadata.block_table,
            actual_seq_lengths_query=metadata.starts[1:],
            actual_seq_lengths_kv=metadata.kv_lens,
            query_rope=rope,
            key_rope=ropes,
            layout_query="TND",
            layout_kv="PA_BSND",
            sparse_mode=CAUSAL,
            attention_mode=ABSORBED,
        )[0]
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
