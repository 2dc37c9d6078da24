"""Attention on torch_npu's fused operator, which takes its lengths as host lists."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
import torch_npu
from torch import Tensor
from typing_extensions import override
from vllm.utils.math_utils import cdiv
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    AttentionMetadata,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
)
from vllm.v1.kv_cache_interface import KVCacheLayout

from vllm_ascend.attention import lengths
from vllm_ascend.attention.backend import BAND, CAUSAL, NO_MASK
from vllm_ascend.attention.dense.base import AscendAttention, DenseBackend
from vllm_ascend.attention.dense.limits import MISTILED_GROUPS
from vllm_ascend.attention.lengths.padding import fit_to_rows
from vllm_ascend.device.chips import BLOCK_SIZE
from vllm_ascend.graph.acl_graph import AclGraph, weak_ref
from vllm_ascend.graph.modes import has_row_keyed_graphs


@functools.cache
def mask_template(device: int) -> Tensor:
    """The operator stretches this one mask over any length. 1 hides a key."""
    return torch.ones(2048, 2048, dtype=torch.int8, device="cpu").triu(1).to(f"npu:{device}")


@dataclass
class FusedMetadata(AttentionMetadata):
    # The operator's keywords for the query lengths, the KV lengths and the block table.
    NAMES: ClassVar = ("actual_seq_lengths", "actual_seq_lengths_kv", "block_table")

    builder: "FusedMetadataBuilder"
    block_table: Tensor
    lengths: lengths.Lengths
    causal: bool
    one_row_each: bool = False
    _arguments: dict[int | None, dict[str, Any]] = field(default_factory=dict)

    def arguments(self, num_rows: int | None) -> dict[str, Any]:
        """The operator's arguments that change from step to step, built once for all layers."""
        if num_rows not in self._arguments:
            block_table = self.block_table
            table_rows, max_blocks = block_table.shape
            query_ends, kv_lens = self.lengths()
            query_ends, kv_lens = fit_to_rows(
                query_ends, kv_lens, num_rows, table_rows, capacity=max_blocks * BLOCK_SIZE
            )
            if len(query_ends) != table_rows:
                block_table = block_table[: len(query_ends)]
            values = query_ends, kv_lens, block_table
            self._arguments[num_rows] = dict(zip(self.NAMES, values, strict=True))
        return self._arguments[num_rows]

    def capture(
        self,
        graph: AclGraph,
        operator: Callable[..., object],
        max_workspace: Callable[..., Tensor],
        inputs: tuple[Tensor, ...],
        options: dict[str, Any],
        out: list[Tensor],
    ) -> None:
        """Adds a task that takes the lengths of whatever batch was built last before a replay."""
        query, *caches = inputs
        builder = self.builder
        rows = len(query)
        # Its size follows from the query's heads alone, so all such layers of a graph share one.
        workspace = graph.once(
            (max_workspace, query.shape[1:]),
            lambda: max_workspace(*inputs, **options, **self.arguments(rows)),
        )
        output, lse = out
        options = options | {"out": [weak_ref(output), lse], "workspace": weak_ref(workspace)}
        graph.add_task(
            functools.partial(operator, weak_ref(query), *caches, **options),
            lambda: builder.latest.arguments(rows),
            source=builder,
        )


class FusedMetadataBuilder(lengths.NeedsHostLengths, AttentionMetadataBuilder[FusedMetadata]):
    _cudagraph_support = AttentionCGSupport.ALWAYS

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.latest: FusedMetadata
        self._make_metadata: Callable[..., FusedMetadata] = FusedMetadata
        self._filler_rows: int | None = None  # For an operator that limits a request's rows.
        self._extended_table: Tensor | None = None
        layout = self.vllm_config.cache_config.get_resolved_kv_cache_layout()
        self._pairs_blocks = layout is KVCacheLayout.LBHNC
        self._doubled_table: Tensor | None = None
        # Any other graph has a padded request for each block of spare rows.
        self._has_row_keyed_graphs = has_row_keyed_graphs(self.vllm_config)

    @override
    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> FusedMetadata:
        return self._build(common_attn_metadata, self.length_source)

    @override
    def build_for_cudagraph_capture(
        self, common_attn_metadata: CommonAttentionMetadata
    ) -> FusedMetadata:
        metadata = self._build(common_attn_metadata, lengths.from_host)
        if self._has_row_keyed_graphs:  # Those replay any batch.
            metadata.one_row_each = False
        return metadata

    def _build(
        self, common: CommonAttentionMetadata, source: lengths.LengthSource
    ) -> FusedMetadata:
        block_table = self._with_room_for_fillers(self._block_table_of(common), common)
        self.latest = self._make_metadata(
            builder=self,
            block_table=block_table,
            lengths=source(common),
            causal=bool(common.causal),
            one_row_each=common.max_query_len == 1,
        )
        return self.latest

    def _block_table_of(self, common: CommonAttentionMetadata) -> Tensor:
        """The block table as the operator reads it. A graph keeps its address."""
        block_table = common.block_table_tensor
        if not self._pairs_blocks:
            return block_table
        if self._doubled_table is None:  # AscendAttention.planes says why the ids are doubled.
            max_num_seqs = self.vllm_config.scheduler_config.max_num_seqs
            self._doubled_table = block_table.new_zeros(max_num_seqs, block_table.shape[1])
        return torch.mul(block_table, 2, out=self._doubled_table[: len(block_table)])

    def _with_room_for_fillers(
        self, block_table: Tensor, common: CommonAttentionMetadata
    ) -> Tensor:
        """The block table, extended if its padded requests cannot hold the spare rows."""
        if not self._has_row_keyed_graphs:
            return block_table
        query_start_loc = common.query_start_loc_cpu.numpy()
        rows_per_filler = self._filler_rows or block_table.shape[1] * BLOCK_SIZE
        num_real_reqs = int(query_start_loc.searchsorted(query_start_loc[-1]))
        spare_rows = common.num_actual_tokens - int(query_start_loc[-1])
        num_needed = num_real_reqs + cdiv(spare_rows, rows_per_filler)
        if num_needed <= common.num_reqs:
            return block_table
        if self._extended_table is None:
            scheduler = self.vllm_config.scheduler_config
            max_fillers = cdiv(scheduler.max_num_batched_tokens, rows_per_filler)
            self._extended_table = block_table.new_zeros(
                scheduler.max_num_seqs + max_fillers, block_table.shape[1]
            )
        self._extended_table[: common.num_reqs] = block_table[: common.num_reqs]
        return self._extended_table[:num_needed]


class FusedAttention(AscendAttention[FusedMetadata]):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._mask = mask_template(torch.npu.current_device())

    def features(self) -> Iterator[str]:
        yield from super().features()
        group = self.num_heads // self.num_kv_heads
        if group in MISTILED_GROUPS and self.window is None:
            yield (
                f"{group} query heads for each key-value head of a rank, for which CANN's "
                "attention leaves out keys"
            )

    def _options(self, causal: bool, one_row_each: bool) -> dict[str, Any]:
        options = {
            "num_heads": self.num_heads,
            "num_key_value_heads": self.num_kv_heads,
            "scale": self.scale,
            "input_layout": "TND",
            "block_size": BLOCK_SIZE,
            "sparse_mode": NO_MASK,
        }
        if reach := self.reach(causal):
            options.update(sparse_mode=BAND, pre_tokens=reach[0], next_tokens=reach[1])
        # A lone row sees every key, and CANN picks its decode kernel only without a mask.
        elif causal and not one_row_each:
            options.update(sparse_mode=CAUSAL)
        if options["sparse_mode"] != NO_MASK:
            options.update(atten_mask=self._mask)
        return options

    def claim_workspace(self, query: Tensor) -> None:
        page = query.new_empty(1, BLOCK_SIZE, self.num_kv_heads * self.head_size)
        torch_npu._npu_fused_infer_attention_score_get_max_workspace(
            query[:1],
            page,
            page,
            **self._options(causal=True, one_row_each=False),
            actual_seq_lengths=[1],
            actual_seq_lengths_kv=[1],
            block_table=query.new_zeros(1, 1, dtype=torch.int32),
        )

    def attend(
        self,
        query: Tensor,
        kv_cache: Tensor,
        metadata: FusedMetadata,
        output: Tensor,
    ) -> None:
        caches = [plane.flatten(-2) for plane in self.planes(kv_cache)]
        options = self._options(self.is_causal(metadata.causal), metadata.one_row_each)
        lse = query.new_empty(0, dtype=torch.float32)
        operator = torch_npu.npu_fused_infer_attention_score.out.op  # Skips a Python frame.

        graph = AclGraph.capturing
        if graph is None:
            arguments = metadata.arguments(None)
            num_real_rows = arguments["actual_seq_lengths"][-1]
            if num_real_rows < output.shape[0]:
                output[num_real_rows:].zero_()
                query, output = query[:num_real_rows], output[:num_real_rows]
            operator(query, *caches, out=[output, lse], **options, **arguments)
            return

        metadata.capture(
            graph,
            operator,
            max_workspace=torch_npu._npu_fused_infer_attention_score_get_max_workspace,
            inputs=(query, *caches),
            options=options,
            out=[output, lse],
        )


class FusedAttentionBackend(DenseBackend):
    IMPL = FusedAttention
    BUILDER = FusedMetadataBuilder
