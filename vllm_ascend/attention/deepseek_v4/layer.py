"""The attention layer, under the names that vLLM's loaders expect."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import override
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.distributed import get_tensor_model_parallel_world_size
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import (
    ColumnParallelLinear,
    MergedColumnParallelLinear,
    ReplicatedLinear,
    RowParallelLinear,
    UnquantizedLinearMethod,
)
from vllm.model_executor.model_loader.weight_utils import make_attention_sink
from vllm.model_executor.models.utils import extract_layer_index
from vllm.models.deepseek_v4.common.rope import build_deepseek_v4_rope

from vllm_ascend.attention.backend import NO_MASK, Step
from vllm_ascend.attention.deepseek_v4.cache import Pages, Window
from vllm_ascend.attention.deepseek_v4.kernels.keys import Layout, lay_out, list_keys
from vllm_ascend.attention.deepseek_v4.kernels.pooling import pool
from vllm_ascend.attention.deepseek_v4.kernels.rows import (
    Keys,
    inverse_rotate,
    prepare_rows,
    store_keys,
)
from vllm_ascend.attention.kind import AscendLayer
from vllm_ascend.attention.latent.base import per_head
from vllm_ascend.attention.latent.limits import INDEX_SIZE, LATENT_SIZE, ROPE_SIZE, WORKSPACE_BYTES
from vllm_ascend.attention.latent.sparse import Batch, attend_to, best_keys
from vllm_ascend.graph.acl_graph import AclGraph


def select_entries(
    query: Tensor, weights: Tensor, keys: Tensor, layout: Layout, count: int
) -> Tensor:
    """The model's scales are left out: they are positive, and only the order counts."""
    phases = Batch(layout.phase_query_ends, layout.phase_kv_lens, layout.phase_block_table)
    return best_keys(query, weights, keys, phases, count)


def attend_to_listed(
    query: Tensor,
    sink_query: Tensor,
    keys: Tensor,
    sink_keys: Tensor,
    layout: Layout,
    sparse_indices: Tensor,
) -> Tensor:
    """The lists are causal already, so no mask is needed."""
    return attend_to(
        sparse_indices,
        queries=(query, sink_query),
        keys=(keys[:, :, None], sink_keys),
        batch=Batch(layout.query_start_loc[1:], layout.kv_lens, layout.block_table),
        scale=LATENT_SIZE**-0.5,
        sparse_mode=NO_MASK,
    )


class _GroupedLinearMethod(UnquantizedLinearMethod):
    """Each group of heads meets only its own rows of the weight."""

    def __init__(self, num_groups: int) -> None:
        super().__init__()
        self.num_groups = num_groups

    @override
    def process_weights_after_loading(self, layer: nn.Module) -> None:
        saved = layer.weight.data.unflatten(0, (self.num_groups, -1))
        # Transposed within its own memory, since graphs keep the address.
        layer.weight.data = saved.view(saved.mT.shape).copy_(saved.mT.clone())

    @override
    def apply(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        output = per_head(x.view(len(x), self.num_groups, -1), layer.weight).flatten(1)
        return output if bias is None else output + bias


class Compressor(nn.Module):
    """Pools each `ratio` tokens into one entry. If it `overlaps`, the group before counts too."""

    def __init__(self, name: str, head_dim: int, ratio: int, overlaps: bool, eps: float) -> None:
        super().__init__()
        groups_per_entry = 2 if overlaps else 1
        self.width = head_dim * groups_per_entry
        self.ape = nn.Parameter(
            torch.empty(ratio, self.width, dtype=torch.float32), requires_grad=False
        )
        self.norm = RMSNorm(head_dim, eps)
        self.entries = Pages(f"{name}_entries", head_dim, ratio)
        self.states = Pages(f"{name}_states", 2 * self.width, window=ratio * groups_per_entry)

    @override
    def forward(self, positions: Tensor, cos_sin_cache: Tensor, layout: Layout) -> None:
        pool(
            positions,
            cos_sin_cache,
            layout,
            ape=self.ape,
            norm_weight=self.norm.weight,
            eps=self.norm.variance_epsilon,
            states=self.states.paged(),
            entries=self.entries.paged(),
        )


class CompressedAttention(AscendLayer, nn.Module):
    def __init__(self, vllm_config: VllmConfig, prefix: str, **_: Any) -> None:
        super().__init__()
        config = vllm_config.model_config.hf_config
        quant_config = vllm_config.quant_config
        tp_size = get_tensor_model_parallel_world_size()
        layer_index = extract_layer_index(prefix)
        if layer_index < len(config.layer_types):
            layer_type = config.layer_types[layer_index]
        else:  # A draft's layers follow the target's.
            layer_type = "sliding_attention"
        self.config = config
        self.compress_ratio = config.compress_rates.get(layer_type, 1)
        self.dtype = torch.get_default_dtype()
        self.num_heads = config.num_attention_heads // tp_size
        self.max_model_len = vllm_config.model_config.max_model_len
        self.draft_block_size = 0  # DSpark's tokens, which see each other.
        eps = config.rms_norm_eps
        q_size = config.num_attention_heads * LATENT_SIZE
        o_lora_size = config.o_groups * config.o_lora_rank

        self.attn_sink = make_attention_sink(self.num_heads, torch.float32)
        self.fused_wqa_wkv = MergedColumnParallelLinear(
            config.hidden_size,
            [config.q_lora_rank, LATENT_SIZE],
            bias=False,
            return_bias=False,
            quant_config=quant_config,
            prefix=f"{prefix}.fused_wqa_wkv",
            disable_tp=True,
        )
        self.q_norm = RMSNorm(config.q_lora_rank, eps)
        self.kv_norm = RMSNorm(LATENT_SIZE, eps)
        self.wq_b = ColumnParallelLinear(
            config.q_lora_rank,
            q_size,
            bias=False,
            return_bias=False,
            quant_config=quant_config,
            prefix=f"{prefix}.wq_b",
        )
        self.wo_a = ColumnParallelLinear(
            q_size // config.o_groups,
            o_lora_size,
            bias=False,
            return_bias=False,
            quant_config=None,
            prefix=f"{prefix}.wo_a",
        )
        self.wo_a.quant_method = _GroupedLinearMethod(config.o_groups // tp_size)
        self.wo_b = RowParallelLinear(
            o_lora_size,
            config.hidden_size,
            bias=False,
            return_bias=False,
            quant_config=quant_config,
            prefix=f"{prefix}.wo_b",
        )
        self.rotary_emb = build_deepseek_v4_rope(
            config,
            head_dim=LATENT_SIZE,
            rope_head_dim=ROPE_SIZE,
            max_position_embeddings=config.max_position_embeddings,
            compress_ratio=self.compress_ratio,
        )
        cache_name = f"{prefix}.{layer_type}"
        # DSpark's first row sees a whole window besides itself.
        self.swa_cache_layer = Window(
            f"{cache_name}_window", LATENT_SIZE, window=config.sliding_window + 1
        )
        self.indexer: nn.Module | None = None
        self._compressors: list[Compressor] = []
        if self.compress_ratio == 1:
            return

        is_sparse = layer_type == "compressed_sparse_attention"
        self.compressor = Compressor(
            cache_name, LATENT_SIZE, self.compress_ratio, overlaps=is_sparse, eps=eps
        )
        self._compressors.append(self.compressor)
        output_sizes = [self.compressor.width, self.compressor.width]
        if is_sparse:
            self.indexer = nn.Module()
            self.indexer.compressor = Compressor(
                f"{cache_name}_index", INDEX_SIZE, self.compress_ratio, overlaps=True, eps=eps
            )
            self.indexer.wq_b = ReplicatedLinear(
                config.q_lora_rank,
                config.index_n_heads * INDEX_SIZE,
                bias=False,
                return_bias=False,
                quant_config=quant_config,
                prefix=f"{prefix}.indexer.wq_b",
            )
            self._compressors.append(self.indexer.compressor)
            # models/deepseek_v4.py loads the indexer's projections into these.
            output_sizes += [2 * INDEX_SIZE, 2 * INDEX_SIZE, config.index_n_heads]
        self.compressor.fused_wkv_wgate = MergedColumnParallelLinear(
            config.hidden_size,
            output_sizes,
            bias=False,
            return_bias=False,
            quant_config=None,
            prefix=f"{prefix}.compressor.fused_wkv_wgate",
            disable_tp=True,
        )

    def features(self) -> Iterator[str]:
        yield "compressed attention"

    def workspace_bytes(self) -> int:
        return WORKSPACE_BYTES

    def row_width(self) -> int:
        """The most values that the layer holds for each row, with the streams that pass it."""
        config = self.config
        projections = config.q_lora_rank + self.num_heads * LATENT_SIZE
        if self._compressors:
            projections += self.compressor.fused_wkv_wgate.output_size
        if self.indexer is not None:
            projections += config.index_n_heads * INDEX_SIZE
        streams = config.hc_mult * config.hidden_size
        fp32_streams = streams * 4 // self.dtype.itemsize
        return max(streams + projections + self._scratch_width, 2 * streams + fp32_streams)

    @property
    def _scratch_width(self) -> int:
        config = self.config
        width = self.num_heads * (LATENT_SIZE + ROPE_SIZE)
        num_indices = 2 * config.sliding_window
        if self.indexer is not None:
            width += config.index_n_heads * INDEX_SIZE
            num_indices += 2 * config.index_topk
        elif self.compress_ratio > 1:
            num_indices += self.max_model_len // self.compress_ratio
        return width + num_indices * 4 // self.dtype.itemsize

    @override
    def forward(self, positions: Tensor, hidden_states: Tensor, _: None = None) -> Tensor:
        q_c, kv = self.fused_wqa_wkv(hidden_states).tensor_split([-LATENT_SIZE], dim=1)
        q_c = self.q_norm(q_c)
        query = self.wq_b(q_c).unflatten(1, (self.num_heads, -1))
        scoring = []  # The compressors' values and gates, and then the indexer's query.
        if self._compressors:
            scoring.append(self.compressor.fused_wkv_wgate(hidden_states))
        if self.indexer is not None:
            scoring.append(self.indexer.wq_b(q_c).unflatten(1, (-1, INDEX_SIZE)))
        if get_forward_context().cudagraph_runtime_mode == CUDAGraphMode.PIECEWISE:
            attn_output = torch.empty_like(query)
            self._attend_between_graphs(attn_output, positions, query, kv, *scoring)
        else:
            attn_output = self._attend(positions, query, kv, *scoring)
        return self.wo_b(self.wo_a(attn_output.flatten(1)))

    def store_context(
        self, positions: Tensor, hidden_states: Tensor, slot_mapping: Tensor | None
    ) -> None:
        kv = self.fused_wqa_wkv(hidden_states)[:, -LATENT_SIZE:]
        if slot_mapping is not None:
            store_keys(self._keys(positions, kv, slot_mapping))

    def _keys(self, positions: Tensor, kv: Tensor, slot_mapping: Tensor) -> Keys:
        norm = self.kv_norm
        return Keys(
            positions=positions,
            cos_sin_cache=self.rotary_emb.cos_sin_cache,
            kv=kv,
            norm_weight=norm.weight,
            eps=norm.variance_epsilon,
            swa_cache=self.swa_cache_layer.kv_cache,
            slot_mapping=slot_mapping,
        )

    def _lay_out(self, step: Step, num_tokens: int) -> Layout:
        common = step.common
        caches = [self.swa_cache_layer, *(compressor.entries for compressor in self._compressors)]
        return lay_out(
            common.query_start_loc,
            common.seq_lens,
            block_tables=[cache.paged().block_table for cache in caches],
            num_tokens=num_tokens,
            max_seq_len=self.max_model_len if AclGraph.capturing else common.max_seq_len,
            sliding_window=self.config.sliding_window,
            compress_ratio=self.compress_ratio,
        )

    def _attend(self, positions: Tensor, query: Tensor, kv: Tensor, *scoring: Tensor) -> Tensor:
        window = self.swa_cache_layer
        step = window.step
        if step is None:  # For a profile, take what attention would.
            query.new_empty(len(query) * self._scratch_width + WORKSPACE_BYTES // query.itemsize)
            return torch.zeros_like(query)
        cos_sin_cache = self.rotary_emb.cos_sin_cache
        layout = step.once("layout", lambda: self._lay_out(step, len(query)))
        keys = self._keys(positions, kv, step.common.slot_mapping)
        states = [compressor.states.paged() for compressor in self._compressors]
        sink_query, *index_inputs = prepare_rows(
            keys, layout, query, self.attn_sink, states, *scoring
        )
        for compressor in self._compressors:
            compressor(positions, cos_sin_cache, layout)
        indexer = self.indexer
        if indexer is not None:
            index_query, index_weights = index_inputs
            index_keys = indexer.compressor.entries.kv_cache
            # Passed on without a name, so that the choice is freed before attention runs.
            sparse_indices = list_keys(
                layout,
                select_entries(
                    index_query, index_weights, index_keys, layout, self.config.index_topk
                ),
            )
        else:
            sparse_indices = step.once(
                "sparse_indices", lambda: list_keys(layout, draft_block_size=self.draft_block_size)
            )
        attn_output = attend_to_listed(
            query, sink_query, window.kv_cache, window.sink_keys, layout, sparse_indices
        )
        inverse_rotate(positions, cos_sin_cache, layout, attn_output)
        return attn_output

    @eager_break_during_capture
    def _attend_between_graphs(self, output: Tensor, *inputs: Tensor) -> None:
        output.copy_(self._attend(*inputs))
