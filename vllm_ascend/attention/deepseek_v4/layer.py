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
from vllm.model_executor.layers import linear
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.model_loader.weight_utils import make_attention_sink
from vllm.model_executor.models.utils import extract_layer_index
from vllm.models.deepseek_v4.common.rope import build_deepseek_v4_rope

from vllm_ascend.attention.backend import NO_MASK, Step
from vllm_ascend.attention.deepseek_v4.cache import Pages, Window
from vllm_ascend.attention.deepseek_v4.kernels.keys import Layout, lay_out, list_keys
from vllm_ascend.attention.deepseek_v4.kernels.pooling import pool
from vllm_ascend.attention.deepseek_v4.kernels.rows import Keys, prepare_rows, store_keys, turn_back
from vllm_ascend.attention.kind import AscendLayer
from vllm_ascend.attention.latent.base import per_head
from vllm_ascend.attention.latent.limits import INDEX_SIZE, LATENT_SIZE, ROPE_SIZE, WORKSPACE_BYTES
from vllm_ascend.attention.latent.sparse import Batch, attend_to, best_keys
from vllm_ascend.graph.acl_graph import AclGraph


def select_entries(
    query: Tensor, weights: Tensor, keys: Tensor, layout: Layout, count: int
) -> Tensor:
    """The model's scales are left out: they are positive, and only the order counts."""
    phases = Batch(layout.phase_ends, layout.phase_lens, layout.phase_table)
    return best_keys(query, weights, keys, phases, count)


def mix_listed(
    query: Tensor, sinks: Tensor, keys: Tensor, sink_keys: Tensor, layout: Layout, listed: Tensor
) -> Tensor:
    """The lists are causal already, so no mask is needed."""
    batch = Batch(layout.starts[1:], layout.kv_lens, layout.table)
    parts = keys[:, :, None], sink_keys
    return attend_to(listed, (query, sinks), parts, batch, LATENT_SIZE**-0.5, NO_MASK)


class _ByGroups(linear.UnquantizedLinearMethod):
    """Each group of heads meets only its own rows of the weight."""

    def __init__(self, groups: int) -> None:
        super().__init__()
        self.groups = groups

    @override
    def process_weights_after_loading(self, layer: Any) -> None:
        saved = layer.weight.data.unflatten(0, (self.groups, -1))
        layer.weight.data = saved.view(saved.mT.shape).copy_(saved.mT.clone())  # Graphs keep it.

    @override
    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        result = per_head(x.view(len(x), self.groups, -1), layer.weight).flatten(1)
        return result if bias is None else result + bias


class Compressor(nn.Module):
    def __init__(self, name: str, size: int, ratio: int, overlaps: bool, eps: float) -> None:
        super().__init__()
        self.width = size * (1 + overlaps)
        self.ape = nn.Parameter(torch.empty(ratio, self.width, dtype=torch.float32), False)
        self.norm = RMSNorm(size, eps)
        self.entries = Pages(f"{name}_entries", size, ratio)
        self.states = Pages(f"{name}_states", 2 * self.width, window=ratio * (1 + overlaps))

    @override
    def forward(self, positions: Tensor, table: Tensor, layout: Layout) -> None:
        weights = self.ape, self.norm.weight, self.norm.variance_epsilon
        pool(positions, table, layout, *weights, self.states.paged(), self.entries.paged())


class CompressedAttention(AscendLayer, nn.Module):
    def __init__(self, vllm_config: VllmConfig, prefix: str, **_: Any) -> None:
        super().__init__()
        self.config = config = vllm_config.model_config.hf_config
        number, ranks = extract_layer_index(prefix), get_tensor_model_parallel_world_size()
        kind = dict(enumerate(config.layer_types)).get(number, "sliding_attention")  # Or a draft's.
        self.ratio, self.dtype = config.compress_rates.get(kind, 1), torch.get_default_dtype()
        self.heads = config.num_attention_heads // ranks
        self.max_model_len = vllm_config.model_config.max_model_len
        self.block = 0  # DSpark's rows, which see each other.
        hidden, narrow, eps = config.hidden_size, config.q_lora_rank, config.rms_norm_eps
        width = config.num_attention_heads * LATENT_SIZE
        grouped = config.o_groups * config.o_lora_rank

        def project(layer: type, name: str, *sizes: Any, int8: bool = True, **options: Any) -> Any:
            options.update(quant_config=vllm_config.quant_config if int8 else None)
            return layer(
                *sizes, bias=False, return_bias=False, prefix=f"{prefix}.{name}", **options
            )

        def merge(name: str, sizes: list[int], int8: bool) -> Any:
            layer = linear.MergedColumnParallelLinear
            return project(layer, name, hidden, sizes, int8=int8, disable_tp=True)

        self.attn_sink = make_attention_sink(self.heads, torch.float32)
        self.fused_wqa_wkv = merge("fused_wqa_wkv", [narrow, LATENT_SIZE], int8=True)
        self.q_norm, self.kv_norm = RMSNorm(narrow, eps), RMSNorm(LATENT_SIZE, eps)
        self.wq_b = project(linear.ColumnParallelLinear, "wq_b", narrow, width)
        group = width // config.o_groups
        self.wo_a = project(linear.ColumnParallelLinear, "wo_a", group, grouped, int8=False)
        self.wo_a.quant_method = _ByGroups(config.o_groups // ranks)
        self.wo_b = project(linear.RowParallelLinear, "wo_b", grouped, hidden)
        self.rotary_emb = build_deepseek_v4_rope(
            config,
            head_dim=LATENT_SIZE,
            rope_head_dim=ROPE_SIZE,
            max_position_embeddings=config.max_position_embeddings,
            compress_ratio=self.ratio,
        )
        # DSpark's first row sees a whole window besides itself.
        name, window = f"{prefix}.{kind}", config.sliding_window + 1
        self.swa_cache_layer = Window(f"{name}_window", LATENT_SIZE, window=window)
        self.indexer: Any = None
        self._compressors: list[Compressor] = []
        if self.ratio == 1:
            return
        is_sparse = kind == "compressed_sparse_attention"
        self.compressor = Compressor(name, LATENT_SIZE, self.ratio, is_sparse, eps)
        self._compressors.append(self.compressor)
        sizes = [self.compressor.width] * 2
        if is_sparse:
            self.indexer, heads = nn.Module(), config.index_n_heads
            self.indexer.compressor = Compressor(f"{name}_index", INDEX_SIZE, self.ratio, True, eps)
            self.indexer.wq_b = project(
                linear.ReplicatedLinear, "indexer.wq_b", narrow, heads * INDEX_SIZE
            )
            self._compressors.append(self.indexer.compressor)
            sizes += [2 * INDEX_SIZE, 2 * INDEX_SIZE, heads]  # models/deepseek_v4.py loads these.
        self.compressor.fused_wkv_wgate = merge("compressor.fused_wkv_wgate", sizes, int8=False)

    def features(self) -> Iterator[str]:
        yield "compressed attention"

    def workspace_bytes(self) -> int:
        return WORKSPACE_BYTES

    def row_width(self) -> int:
        """The most values that the layer holds for each row, with the streams that pass it."""
        config, given = self.config, self.config.q_lora_rank + self.heads * LATENT_SIZE
        if self._compressors:
            given += self.compressor.fused_wkv_wgate.output_size
        given += (self.indexer is not None) * config.index_n_heads * INDEX_SIZE
        streams = config.hc_mult * config.hidden_size
        return max(
            streams + given + self._scratch_width, 2 * streams + streams * 4 // self.dtype.itemsize
        )

    @property
    def _scratch_width(self) -> int:
        config, listed = self.config, self.max_model_len // self.ratio * (self.ratio > 1)
        width = self.heads * (LATENT_SIZE + ROPE_SIZE)
        if self.indexer is not None:
            width, listed = width + config.index_n_heads * INDEX_SIZE, 2 * config.index_topk
        return width + (listed + 2 * config.sliding_window) * 4 // self.dtype.itemsize

    @override
    def forward(self, positions: Tensor, hidden_states: Tensor, _: None = None) -> Tensor:
        narrow, kv = self.fused_wqa_wkv(hidden_states).tensor_split([-LATENT_SIZE], dim=1)
        narrow = self.q_norm(narrow)
        inputs = [positions, self.wq_b(narrow).unflatten(1, (self.heads, -1)), kv]
        if self._compressors:
            inputs.append(self.compressor.fused_wkv_wgate(hidden_states))
        if self.indexer is not None:
            inputs.append(self.indexer.wq_b(narrow).unflatten(1, (-1, INDEX_SIZE)))
        if get_forward_context().cudagraph_runtime_mode == CUDAGraphMode.PIECEWISE:
            self._attend_between_graphs(mixed := torch.empty_like(inputs[1]), *inputs)
        else:
            mixed = self._attend(*inputs)
        return self.wo_b(self.wo_a(mixed.flatten(1)))

    def store_context(self, positions: Tensor, hidden_states: Tensor, slots: Tensor | None) -> None:
        kv = self.fused_wqa_wkv(hidden_states)[:, -LATENT_SIZE:]
        if slots is not None:
            store_keys(self._keys(positions, kv, slots))

    def _keys(self, positions: Tensor, kv: Tensor, slots: Tensor) -> Keys:
        norm, table = self.kv_norm, self.rotary_emb.cos_sin_cache
        window = self.swa_cache_layer.kv_cache
        return Keys(positions, table, kv, norm.weight, norm.variance_epsilon, window, slots)

    def _lay_out(self, step: Step, rows: int) -> Layout:
        common, window = step.common, self.config.sliding_window
        caches = [self.swa_cache_layer, *(each.entries for each in self._compressors)]
        longest = self.max_model_len if AclGraph.capturing else common.max_seq_len
        given = common.query_start_loc, common.seq_lens, [cache.paged().table for cache in caches]
        return lay_out(*given, rows, longest, window, self.ratio)

    def _attend(self, positions: Tensor, query: Tensor, kv: Tensor, *scoring: Tensor) -> Tensor:
        window, table = self.swa_cache_layer, self.rotary_emb.cos_sin_cache
        if (step := window.step) is None:  # For a profile, take what attention would.
            query.new_empty(len(query) * self._scratch_width + WORKSPACE_BYTES // query.itemsize)
            return torch.zeros_like(query)
        layout = step.once("layout", lambda: self._lay_out(step, len(query)))
        keys = self._keys(positions, kv, step.common.slot_mapping)
        states = [each.states.paged() for each in self._compressors]
        sinks, *index = prepare_rows(keys, layout, query, self.attn_sink, states, *scoring)
        for compress in self._compressors:
            compress(positions, table, layout)
        if index:
            scored, count = self.indexer.compressor.entries.kv_cache, self.config.index_topk
            listed = list_keys(layout, select_entries(index[0], index[1], scored, layout, count))
        else:
            listed = step.once("listed", lambda: list_keys(layout, block=self.block))
        mixed = mix_listed(query, sinks, window.kv_cache, window.sink_keys, layout, listed)
        turn_back(positions, table, layout, mixed)
        return mixed

    @eager_break_during_capture
    def _attend_between_graphs(self, output: Tensor, *inputs: Tensor) -> None:
        output.copy_(self._attend(*inputs))
