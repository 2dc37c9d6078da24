"""The layer that a model's own attention hands its projections to. Lengths stay on the device."""

from collections.abc import Iterator
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from typing_extensions import override
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.config import CUDAGraphMode, VllmConfig, get_current_vllm_config
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.utils.math_utils import next_power_of_2
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayerConfig

from vllm_ascend.attention.backend import NO_MASK
from vllm_ascend.attention.kind import AscendLayer
from vllm_ascend.attention.latent.limits import (
    INDEX_SIZE,
    LATENT_SIZE,
    MAX_HEADS,
    ROPE_SIZE,
    WORKSPACE_BYTES,
)
from vllm_ascend.attention.latent.sparse import Batch, attend_to, best_keys
from vllm_ascend.attention.pooled.backend import PooledBackend, PooledStep
from vllm_ascend.attention.pooled.indexer import indexer_of
from vllm_ascend.attention.pooled.kernels.lists import Layout, lay_out, list_groups, list_width
from vllm_ascend.attention.pooled.kernels.pooling import MeanPooling, SoftmaxPooling, pool_groups
from vllm_ascend.attention.pooled.kernels.rows import store_rows
from vllm_ascend.attention.pooled.pages import GROUP_SIZE, GROUPS, STATE_SIZE, page_rows

Pooling = MeanPooling | SoftmaxPooling

# By shape and dtype. Each is freed with the last layer that uses it.
_zero_keys: WeakValueDictionary[tuple[int, int, torch.dtype], Tensor] = WeakValueDictionary()


def zero_keys_for(cache: Tensor, num_kv_heads: int) -> Tensor:
    """The operator's `key_rope`, which it finds by the latents' block table.

    The query's rotary part is zero too, but the cache's own memory would not do for this: a state
    may read as NaN.
    """
    num_pages, num_rows = len(cache), page_rows(num_kv_heads)
    zero_keys = _zero_keys.get((num_pages, num_rows, cache.dtype))
    if zero_keys is None:
        zero_keys = cache.new_zeros(num_pages, num_rows, 1, ROPE_SIZE)
        _zero_keys[num_pages, num_rows, cache.dtype] = zero_keys
    return zero_keys


def select_groups(
    query: Tensor, weights: Tensor, cache: Tensor, layout: Layout, top_k: int
) -> Tensor:
    """The model's scales are left out: they are positive, and only the order counts."""
    keys = cache.view(-1, GROUPS, INDEX_SIZE)
    phases = Batch(layout.phase_query_ends, layout.phase_kv_lens, layout.phase_block_table)
    return list_groups(layout, best_keys(query, weights, keys, phases, top_k))


def attend_to_groups(
    query: Tensor,
    zero_query: Tensor,
    cache: Tensor,
    zero_keys: Tensor,
    layout: Layout,
    sparse_indices: Tensor,
    scale: float,
) -> Tensor:
    """The lists are causal already, so no mask is needed.

    The operator divides an index by the rows of a page, of which it takes any multiple of 16
    (GetKeyGmOffset in sparse_flash_attention_service_vector_mla.h).
    """
    latents = cache.view(len(cache), -1, 1, LATENT_SIZE)
    query_rows = query.view(len(sparse_indices), -1, LATENT_SIZE)
    batch = Batch(layout.query_ends, layout.kv_lens, layout.block_table)
    attn_output = attend_to(
        sparse_indices, (query_rows, zero_query), (latents, zero_keys), batch, scale, NO_MASK
    )
    return attn_output.view_as(query)


class PooledAttention(AscendLayer, nn.Module, AttentionLayerBase):
    query_size = LATENT_SIZE  # Anything beyond a latent's size must be zeros.
    shares_pages = True  # Whether the pooled keys lie behind the latents.

    def __init__(
        self,
        name: str,
        num_heads: int,
        scale: float,
        num_kv_heads: int = 1,
        total_kv_heads: int = 1,
    ) -> None:
        """`num_heads` and `num_kv_heads` are those of this rank."""
        super().__init__()
        config = get_current_vllm_config()
        indexer = indexer_of(config.model_config)
        assert indexer is not None
        self.layer_name = name
        self.scale = scale
        self.num_kv_heads = num_kv_heads
        self.total_kv_heads = total_kv_heads
        self.padded_heads = next_power_of_2(num_heads // num_kv_heads)  # For each KV head.
        self.index_heads = indexer.num_heads
        self.top_k = indexer.budget // GROUP_SIZE
        self.dtype = torch.get_default_dtype()
        self.kv_cache = torch.tensor([])
        # Given a buffer, it leaves its lists there. With `skip_topk` it repeats them.
        self.topk_indices_buffer: Tensor | None = None
        self.skip_topk = False
        config.compilation_config.static_forward_context[name] = self

    @override
    def get_attn_backend(self) -> type[PooledBackend]:
        return PooledBackend

    @override
    def get_kv_cache_config(self, vllm_config: VllmConfig) -> KVCacheLayerConfig:
        spec = AttentionSpec(
            block_size=vllm_config.cache_config.block_size,
            num_kv_heads=self.num_kv_heads,
            max_tp_shards=self.total_kv_heads,
            head_size=LATENT_SIZE,
            head_size_v=0,
            dtype=self.dtype,
        )
        return FullAttentionManager.layer_config(PooledBackend.customize_spec(spec))

    @override
    def bind_kv_cache(self, kv_cache: Tensor) -> None:
        self.kv_cache = kv_cache
        self.zero_keys = zero_keys_for(kv_cache, self.num_kv_heads)

    @property
    def index_cache(self) -> Tensor:
        return self.kv_cache

    def features(self) -> Iterator[str]:
        yield "an indexer of pooled keys"
        if self.padded_heads > MAX_HEADS:
            yield f"over {MAX_HEADS} heads that share their keys on one rank"

    def workspace_bytes(self) -> int:
        return WORKSPACE_BYTES

    def row_width(self) -> int:
        query = self.num_kv_heads * self.padded_heads * LATENT_SIZE
        index_inputs = STATE_SIZE + self.index_heads * INDEX_SIZE
        return query + self.num_kv_heads * LATENT_SIZE + index_inputs + self._scratch_width

    @property
    def _scratch_width(self) -> int:
        """The result, the zero query, the indexer's query by phase, and the lists."""
        num_heads = self.num_kv_heads * self.padded_heads
        num_indices = self.top_k + self.num_kv_heads * list_width(self.top_k)
        width = num_heads * (LATENT_SIZE + ROPE_SIZE) + self.index_heads * INDEX_SIZE
        return width + num_indices * 4 // self.dtype.itemsize

    def forward(
        self,
        query: Tensor,
        latents: Tensor,
        index_states: Tensor,
        index_query: Tensor | None,
        index_weights: Tensor | None,
        pooling: Pooling,
    ) -> Tensor:
        """The query is (tokens, KV heads * `padded_heads`, `query_size`). The result is 512 wide.

        A latent is both key and value. Without `index_weights`, the index heads count alike.
        """
        inputs = query, latents, index_states, index_query, index_weights, pooling
        if get_forward_context().cudagraph_runtime_mode != CUDAGraphMode.PIECEWISE:
            return self._attend(*inputs)
        attn_output = query.new_empty(*query.shape[:2], LATENT_SIZE)
        self._attend_between_graphs(attn_output, *inputs)
        return attn_output

    def _attend(
        self,
        query: Tensor,
        latents: Tensor,
        index_states: Tensor,
        index_query: Tensor | None,
        index_weights: Tensor | None,
        pooling: Pooling,
    ) -> Tensor:
        steps: Any = get_forward_context().attn_metadata
        step: PooledStep | None = steps.get(self.layer_name) if steps else None
        num_tokens = len(query)
        if step is None:  # For a profile, take what attention would.
            query.new_empty(num_tokens * self._scratch_width + WORKSPACE_BYTES // query.itemsize)
            return query.new_zeros(*query.shape[:2], LATENT_SIZE)
        layout = step.once(("layout", num_tokens), lambda: self._lay_out(step, num_tokens))
        cache, slot_mapping = self.index_cache, step.common.slot_mapping
        if self.skip_topk:
            index_query = index_weights = None
        pool_groups(layout, slot_mapping, index_states, cache, pooling)
        index_query, index_weights = store_rows(
            layout, slot_mapping, latents, index_states, cache, index_query, index_weights
        )
        sparse_indices = self._lists(step, layout, index_query, index_weights)
        attn_output = self.attend_to_lists(step, layout, query, latents, sparse_indices)
        return attn_output.masked_fill_(step.padding(num_tokens), 0)

    def attend_to_lists(
        self, step: PooledStep, layout: Layout, query: Tensor, latents: Tensor, lists: Tensor
    ) -> Tensor:
        """`latents` are the step's own, for a layer whose cache does not have them yet."""
        shape = len(lists), self.padded_heads, ROPE_SIZE
        zero_query = step.once(("zero query", shape), lambda: query.new_zeros(shape))
        return attend_to_groups(
            query, zero_query, self.kv_cache, self.zero_keys, layout, lists, self.scale
        )

    def _lay_out(self, step: PooledStep, num_tokens: int) -> Layout:
        common = step.common
        return lay_out(
            common.query_start_loc,
            common.seq_lens,
            common.block_table_tensor,
            step.phase_block_table,
            num_tokens,
            self.num_kv_heads,
            self.shares_pages,
        )

    def _lists(
        self, step: PooledStep, layout: Layout, query: Tensor | None, weights: Tensor | None
    ) -> Tensor:
        num_tokens, width = len(layout.token_to_req), list_width(self.top_k)
        shared = self.topk_indices_buffer
        if shared is not None:
            shared = shared[:num_tokens, : self.num_kv_heads * width]
        if query is None:
            assert shared is not None
            return shared.contiguous().view(-1, 1, width)
        if weights is None:
            weights = step.once(("ones", num_tokens), lambda: query.new_ones(query.shape[:2]))
        sparse_indices = select_groups(query, weights, self.index_cache, layout, self.top_k)
        if shared is not None:
            shared.copy_(sparse_indices.view(num_tokens, -1))
        return sparse_indices

    @eager_break_during_capture
    def _attend_between_graphs(self, output: Tensor, *inputs: Any) -> None:
        output.copy_(self._attend(*inputs))
