"""The latent attention layer. Importing this registers it in place of vLLM's."""

from collections.abc import Iterator
from typing import Any, cast

import torch
from torch import Tensor
from typing_extensions import override
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.config import CUDAGraphMode, VllmConfig, get_current_vllm_config
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention.attention import get_attention_context
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.mla import MultiHeadLatentAttentionWrapper
from vllm.model_executor.layers.sparse_attn_indexer import SparseAttnIndexer
from vllm.v1.attention.backend import AttentionBackend
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import KVCacheLayerConfig, MLAAttentionSpec

from vllm_ascend.attention.backend import Step
from vllm_ascend.attention.cache_dtype import INT8
from vllm_ascend.attention.kind import AscendLayer
from vllm_ascend.attention.latent import limits, packed_rows
from vllm_ascend.attention.latent.base import LatentAttention, PlaneBackend
from vllm_ascend.attention.latent.fused import FusedLatentAttention
from vllm_ascend.attention.latent.inputs_kernel import store_and_rotate
from vllm_ascend.attention.latent.sparse import Batch, best_keys
from vllm_ascend.kernels.layers.rotary import rotate


class Plane(AscendLayer, torch.nn.Module, AttentionLayerBase):
    """The operators want each part of a token's entry contiguous, so each is a cache to vLLM.

    Their pages differ, so `AttentionKind.group_layers` gives them all one block table.
    """

    def __init__(self, name: str, width: int) -> None:
        super().__init__()
        self.width = width
        self.dtype = torch.get_default_dtype()
        self.kv_cache = torch.tensor([])
        get_current_vllm_config().compilation_config.static_forward_context[name] = self

    @override
    def bind_kv_cache(self, kv_cache: Tensor) -> None:
        self.kv_cache = kv_cache.squeeze(1)

    @override
    def get_attn_backend(self) -> type[AttentionBackend]:
        return PlaneBackend

    @override
    def get_kv_cache_config(self, vllm_config: VllmConfig) -> KVCacheLayerConfig:
        spec = MLAAttentionSpec(
            block_size=vllm_config.cache_config.block_size,
            num_kv_heads=1,
            max_tp_shards=1,
            head_size=self.width,
            dtype=self.dtype,
        )
        return FullAttentionManager.layer_config(spec)


@SparseAttnIndexer.register_oot
class NoFp8Indexer(SparseAttnIndexer):
    """vLLM's would have its CUDA kernels compiled at warm-up."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        torch.nn.Module.__init__(self)


def _indexer_features(indexer: torch.nn.Module) -> Iterator[str]:
    if type(indexer).__name__ != "Indexer":
        yield "an indexer of the model's own"
        return
    if indexer.head_dim != limits.INDEX_SIZE:
        yield f"an indexer head of {indexer.head_dim}"
    if indexer.n_head > limits.MAX_INDEX_HEADS:
        yield f"{indexer.n_head} indexer heads"
    if indexer.topk_tokens > limits.MAX_SELECTED:
        yield f"an index_topk of {indexer.topk_tokens}"


@MultiHeadLatentAttentionWrapper.register_oot
class AscendLatentLayer(AscendLayer, MultiHeadLatentAttentionWrapper):
    """vLLM's inner layer remains for its cache, its backend and the halves of `kv_b_proj`."""

    # vLLM leaves None in those that a model lacks. Each is used only where the model has it.
    q_proj: torch.nn.Module
    kv_a_proj_with_mqa: torch.nn.Module
    fused_qkv_a_proj: torch.nn.Module
    q_a_layernorm: torch.nn.Module
    q_b_proj: torch.nn.Module
    rotary_emb: torch.nn.Module | None
    indexer: torch.nn.Module
    indexer_rope_emb: torch.nn.Module
    topk_indices_buffer: Tensor

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._impl = cast(LatentAttention, self.mla_attn.impl)
        self._impl.is_in_our_layer = True
        self._caches: list[torch.nn.Module] = [self.mla_attn]
        if self.mla_attn.kv_cache_dtype == INT8:
            self.mla_attn.head_size = packed_rows.row_bytes(torch.get_default_dtype())
        else:
            self.mla_attn.head_size = self.kv_lora_rank
            self.rope_cache = Plane(f"{self.prefix}.rope_cache", self.qk_rope_head_dim)
            self._caches.append(self.rope_cache)
        indexer = self.indexer
        if indexer is not None:  # It takes the name of vLLM's, which holds FP8.
            indexer.k_cache = Plane(indexer.k_cache.prefix, indexer.head_dim)
            self._caches.append(indexer.k_cache)
        self.topk_indices_buffer = self._impl.topk_indices_buffer  # vLLM's needs an indexer.
        # Whether a later layer or pass may repeat its choice. A model that knows better clears it.
        self.shares_topk_indices = True

    @property
    def planes(self) -> list[Tensor]:
        return [cache.kv_cache for cache in self._caches]

    def process_weights_after_loading(self) -> None:
        """vLLM's halves are strided, and the operator would copy them at every call."""
        key_up = self._impl.key_up_of(self.mla_attn.W_UK_T.detach())
        for name, weight in (("key_up", key_up), ("value_up", self.mla_attn.W_UV)):
            if not hasattr(self, name):
                setattr(self, name, weight.new_empty(weight.shape))
            getattr(self, name).copy_(weight.detach())  # A graph outlives a reload.

    def features(self) -> Iterator[str]:
        """What it needs beyond the operators and our kernel."""
        sizes = self.kv_lora_rank, self.qk_rope_head_dim
        if sizes != (limits.LATENT_SIZE, limits.ROPE_SIZE):
            yield f"a latent of {self.kv_lora_rank} + {self.qk_rope_head_dim} values"
        if self.num_heads > limits.MAX_HEADS:
            yield f"{self.num_heads} latent heads on one rank"
        if self.qk_nope_head_dim % 16 or self.v_head_dim % 16:
            yield "latent heads that 16 does not divide"
        if self.rotary_emb is not None and self.rotary_emb.is_neox_style:
            yield "latent attention without interleaved rotary pairs"
        if self.indexer is not None:
            yield from _indexer_features(self.indexer)

    def workspace_bytes(self) -> int:
        return limits.WORKSPACE_BYTES

    def row_width(self) -> int:
        width = self._impl.row_width()
        if self.indexer is not None:
            width += 2 * (self.indexer.n_head * self.indexer.head_dim + self.topk_tokens)
        return width

    def piece_row_width(self) -> int:
        width = self._impl.piece_row_width()
        if self.indexer is not None:
            width += 2 * self.indexer.n_head * self.indexer.head_dim
        return width

    @override
    def forward(
        self,
        positions: Tensor,
        hidden_states: Tensor,
        llama_4_scaling: Tensor | None = None,
        skip_o_proj: bool = False,
    ) -> Tensor:
        query, kv, q_c = self._project(hidden_states)
        if llama_4_scaling is not None:
            query *= llama_4_scaling
        index_key = None
        scoring: list[Tensor] = []  # The indexer's query and weights, if this layer scores keys.
        if self.indexer is not None and not self.skip_topk:
            index_key, *scoring = self._index(positions, hidden_states, q_c)
        num_tokens = len(query)
        output_shape = num_tokens, self.num_heads * self.v_head_dim
        _, _, _, slot_mapping = get_attention_context(self.mla_attn.layer_name)
        if slot_mapping is None:
            # Memory is being profiled and there is no cache yet, so take what attention would.
            held = query.numel() + sum(tensor.numel() for tensor in scoring)
            workspace = self.workspace_bytes() // query.itemsize
            query.new_empty(num_tokens * self.row_width() - held + workspace)
            output = query.new_zeros(output_shape)
        else:
            norm, rope = self.kv_a_layernorm, self.rotary_emb
            q_nope, q_pe = store_and_rotate(
                positions,
                None if rope is None else rope._match_cos_sin_cache_dtype(query),
                query,
                kv,
                norm.weight,
                norm.variance_epsilon,
                slot_mapping,
                self.planes,
                index_key,
            )
            if get_forward_context().cudagraph_runtime_mode != CUDAGraphMode.PIECEWISE:
                output = self._attend(q_nope, q_pe, *scoring)
            elif isinstance(self._impl, FusedLatentAttention):
                output = self._impl.attend_in_pieces(self, self._metadata, q_nope, q_pe).flatten(1)
            else:
                output = query.new_empty(output_shape)
                self._attend_between_graphs(output, q_nope, q_pe, *scoring)
        if self.g_proj is not None:
            output = output * self.g_proj(hidden_states)[0].sigmoid_()
        return output if skip_o_proj else self.o_proj(output)[0]

    def _project(self, hidden_states: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """Only linear layers read a norm's result here, which lets int8 ones fuse with it."""
        if self.q_lora_rank is None:
            q_c = None
            query = self.q_proj(hidden_states)[0]
            kv = self.kv_a_proj_with_mqa(hidden_states)[0]
        else:
            q_c, kv = self.fused_qkv_a_proj(hidden_states)[0].tensor_split(
                [self.q_lora_rank], dim=1
            )
            q_c = self.q_a_layernorm(q_c)
            query = self.q_b_proj(q_c)[0]
        return query.unflatten(1, (self.num_heads, -1)), kv, q_c

    def _index(
        self, positions: Tensor, hidden_states: Tensor, q_c: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The indexer's key, query and weights.

        The model's scales are left out: they are positive, and only the order counts.
        """
        indexer, rope = self.indexer, self.indexer_rope_emb
        head_dim = indexer.head_dim
        key, weights = indexer.wk_weights_proj(hidden_states)[0].tensor_split([head_dim], dim=1)
        query = indexer.wq_b(q_c)[0]
        key = indexer.k_norm(key)
        cos_sin_cache = rope._match_cos_sin_cache_dtype(query)
        query, key = rotate(positions, query, key, cos_sin_cache, head_dim, rope.is_neox_style)
        return key, query.unflatten(1, (-1, head_dim)), weights.contiguous()

    def _metadata(self) -> Any:
        return get_attention_context(self.mla_attn.layer_name)[0]

    def _attend(self, q_nope: Tensor, q_pe: Tensor, *scoring: Tensor) -> Tensor:
        metadata = self._metadata()
        if metadata is None:  # vLLM captures the pieces around attention without any.
            return q_nope.new_zeros(len(q_nope), self.num_heads * self.v_head_dim)
        if self.is_sparse:
            topk_indices = self._topk_indices(metadata, len(q_nope), *scoring)
            return self._impl.attend(self, q_nope, q_pe, metadata, topk_indices).flatten(1)
        return self._impl.attend(self, q_nope, q_pe, metadata).flatten(1)

    def _topk_indices(self, step: Step, num_tokens: int, *scoring: Tensor) -> Tensor:
        """A layer that scores nothing repeats the last choice, from the model's buffer."""
        if not scoring:
            return self.topk_indices_buffer[:num_tokens, None]
        query, weights = scoring
        topk_indices = best_keys(query, weights, self.planes[-1], Batch.of(step), self.topk_tokens)
        if self.shares_topk_indices:
            self.topk_indices_buffer[:num_tokens, None] = topk_indices
        return topk_indices

    @eager_break_during_capture
    def _attend_between_graphs(self, output: Tensor, *inputs: Tensor) -> None:
        output.copy_(self._attend(*inputs))
