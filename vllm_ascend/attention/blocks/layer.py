"""vLLM's attention layer, with a cache of index keys beside its own."""

from collections.abc import Iterator

import torch
from torch import Tensor
from typing_extensions import override
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.attention.attention import (
    get_attention_context,
    unified_kv_cache_update,
)
from vllm.model_executor.layers.attention.kv_transfer_utils import maybe_transfer_kv_layer
from vllm.model_executor.layers.layernorm import GemmaRMSNorm

from vllm_ascend.attention.blocks.backend import BlockSparseAttentionImpl, BlockSparseBackend, Index
from vllm_ascend.attention.blocks.kernels.choice import choose_blocks
from vllm_ascend.attention.blocks.kernels.index_inputs import store_index_key
from vllm_ascend.attention.kind import AscendLayer
from vllm_ascend.attention.latent.layer import Plane
from vllm_ascend.attention.latent.limits import INDEX_SIZE, INDEXER_WORKSPACE_BYTES
from vllm_ascend.device.chips import BLOCK_SIZE


class BlockSparseAttention(AscendLayer, Attention):
    impl: BlockSparseAttentionImpl

    def __init__(self, num_heads: int, head_size: int, num_kv_heads: int, prefix: str) -> None:
        config = get_current_vllm_config()
        super().__init__(
            num_heads,
            head_size,
            scale=head_size**-0.5,
            num_kv_heads=num_kv_heads,
            cache_config=config.cache_config,
            prefix=prefix,
            attn_backend=BlockSparseBackend,
        )
        self._num_ranked = config.model_config.hf_text_config.index_topk_blocks * BLOCK_SIZE
        self._index_name = f"{prefix}.index_cache"
        self.index_cache = Plane(self._index_name, INDEX_SIZE)

    def features(self) -> Iterator[str]:
        yield from self.impl.features()
        yield "an indexer of blocks"

    def row_width(self) -> int:
        """The ranking in int32, beside the projection, the query and the output."""
        return 2 * self._num_ranked + 3 * self.num_heads * self.head_size

    def workspace_bytes(self) -> int:
        return INDEXER_WORKSPACE_BYTES

    def store_index_key(
        self,
        positions: Tensor,
        cos_sin_cache: Tensor,
        query: Tensor,
        key: Tensor,
        q_norm: GemmaRMSNorm,
        k_norm: GemmaRMSNorm,
    ) -> Tensor:
        """Takes both as they are projected, and returns the `signed_query` for `forward`."""
        _, _, key_cache, slot_mapping = get_attention_context(self._index_name)
        if slot_mapping is None:  # Memory is being profiled, and there is no cache yet.
            return query.new_empty(len(query), 2, INDEX_SIZE)
        return store_index_key(
            positions,
            cos_sin_cache,
            query,
            key,
            q_weight=q_norm.weight,
            k_weight=k_norm.weight,
            eps=q_norm.variance_epsilon,
            slot_mapping=slot_mapping,
            key_cache=key_cache,
        )

    @override
    def forward(  # type: ignore[override]
        self, query: Tensor, key: Tensor, value: Tensor, signed_query: Tensor
    ) -> Tensor:
        query, key, value = (x.unflatten(1, (-1, self.head_size)) for x in (query, key, value))
        unified_kv_cache_update(key, value, self.layer_name)
        output = torch.empty_like(query)
        self._attend(query, signed_query, output, self.layer_name)
        return output.flatten(1)

    @eager_break_during_capture
    @maybe_transfer_kv_layer
    def _attend(self, query: Tensor, signed_query: Tensor, output: Tensor, layer_name: str) -> None:
        metadata, _, kv_cache, _ = get_attention_context(layer_name)
        if metadata is None:
            self._profile(query)
            output.zero_()
            return
        step, _, key_cache, _ = get_attention_context(self._index_name)
        index = Index(signed_query, key_cache, step)
        self.impl.attend_to_blocks(query, kv_cache, index, metadata, output)

    def _profile(self, query: Tensor) -> None:
        """Briefly takes what each operator would, so that profiling counts it."""
        self.impl.claim_workspace(query)
        ranking = query.new_zeros(len(query), 1, self._num_ranked, dtype=torch.int32)
        query.new_empty(self.workspace_bytes(), dtype=torch.uint8)
        # Without whole graphs, the kernel would compile when the first long request arrives.
        zeros = ranking[0, :, :1]
        choose_blocks(ranking, query_ends=zeros[0], kv_lens=zeros[0], block_table=zeros)
