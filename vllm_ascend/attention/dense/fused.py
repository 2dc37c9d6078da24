"""Attention on torch_npu's fused operator, which takes its lengths as host lists."""

import functools
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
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

from vllm_ascend.attention import lengths
from vllm_ascend.attention.backend import BAND, CAUSAL, NO_MASK
from vllm_ascend.attention.dense.base import AscendAttention, DenseBackend
from vllm_ascend.attention.dense.limits import MISTILED_GROUPS, may_split_keys, pairs_blocks
from vllm_ascend.attention.lengths import DraftPassLengths
from vllm_ascend.attention.lengths.padding import fit_to_rows
from vllm_ascend.device.chips import BLOCK_SIZE
from vllm_ascend.graph.acl_graph import AclGraph, weak_ref
from vllm_ascend.graph.modes import has_row_keyed_graphs

T = TypeVar("T")


@functools.cache
def mask_template(device: int) -> Tensor:
    """The operator stretches this one mask over any length. 1 hides a key."""
    return torch.ones(2048, 2048, dtype=torch.int8, device="cpu").triu(1).to(f"npu:{device}")


@functools.cache
def _no_lse(device: torch.device) -> Tensor:
    return torch.empty(0, dtype=torch.float32, device=device)


def fused_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    lse: Tensor | None = None,
    /,
    **options: Any,
) -> None:
    """`lse` takes the log-sum-exp, if `options` has softmax_lse_flag."""
    if lse is None:
        lse = _no_lse(output.device)
    operator = torch_npu.npu_fused_infer_attention_score.out.op  # Skips a Python frame.
    operator(query, key, value, out=[output, lse], **options)


def capture_attention(
    graph: AclGraph,
    inputs: tuple[Tensor, ...],
    options: dict[str, Any],
    output: Tensor,
    arguments: Callable[[], dict[str, Any]],
    lse: Tensor | None = None,
    source: object = None,
) -> None:
    """Adds `fused_attention` as a task. `arguments` and `source` are as for `add_task`."""
    query, *caches = inputs
    # Its size follows from the query's heads alone, so all such layers of a graph share one.
    max_workspace = torch_npu._npu_fused_infer_attention_score_get_max_workspace
    workspace = graph.once(
        (max_workspace, query.shape[1:]), lambda: max_workspace(*inputs, **options, **arguments())
    )
    launch = functools.partial(
        torch_npu.npu_fused_infer_attention_score.out,
        weak_ref(query),
        *caches,
        out=[weak_ref(output), _no_lse(output.device) if lse is None else weak_ref(lse)],
        workspace=weak_ref(workspace),
        **options,
    )
    # This makes the same calls to CANN as the four public functions (torch_npu's Graph.cpp).
    # It skips PyTorch's dispatcher, which is slow to convert so many arguments and lengths.
    # It returns references to its own dead locals, which pybind reads at once. torch_npu's
    # test_aclgraph_update.py relies on the same, and `vllm-ascend check` tries it on each card.
    update = torch_npu._C._npu_fused_infer_attention_score_out_graph
    graph.add_task(launch, update, arguments, source)


class Requests(NamedTuple):
    """Those of one call to the operator."""

    query_ends: list[int]
    kv_lens: list[int]
    block_table: Tensor

    @classmethod
    def fitted(
        cls,
        batch_lengths: lengths.Lengths,
        block_table: Tensor,
        num_rows: int | None,
        tokens_per_block: int = BLOCK_SIZE,
    ) -> "Requests":
        """A batch's real requests, and fillers up to `num_rows` if that is given."""
        table_rows, max_blocks = block_table.shape
        query_ends, kv_lens = fit_to_rows(
            *batch_lengths(), num_rows, table_rows, capacity=max_blocks * tokens_per_block
        )
        if len(query_ends) != table_rows:
            block_table = block_table[: len(query_ends)]
        return cls(query_ends, kv_lens, block_table)

    @property
    def num_rows(self) -> int:
        return self.query_ends[-1]

    def part(self, first: int, last: int | None = None) -> "Requests":
        """Some of them, for a call whose query starts at their first row."""
        first_row = self.query_ends[first - 1] if first else 0
        query_ends = [end - first_row for end in self.query_ends[first:last]]
        return Requests(query_ends, self.kv_lens[first:last], self.block_table[first:last])

    def arguments(self) -> dict[str, Any]:
        return {
            "actual_seq_lengths": self.query_ends,
            "actual_seq_lengths_kv": self.kv_lens,
            "block_table": self.block_table,
        }


def _fitted_arguments(
    batch_lengths: lengths.Lengths, block_table: Tensor, num_rows: int
) -> dict[str, Any]:
    return Requests.fitted(batch_lengths, block_table, num_rows).arguments()


@dataclass
class FusedMetadata(AttentionMetadata):
    builder: "FusedMetadataBuilder"
    block_table: Tensor
    lengths: lengths.Lengths
    causal: bool
    one_row_each: bool = False
    common: CommonAttentionMetadata | None = None
    num_draft_passes: int = 0  # It counts only where vLLM gives all the passes one metadata.
    _shared: dict[Hashable, Any] = field(default_factory=dict)

    def once(self, name: Hashable, make: Callable[[], T]) -> T:
        """Makes a value once for all the layers of a pass."""
        if name not in self._shared:
            self._shared[name] = make()
        return self._shared[name]

    def begin_draft_pass(self, source: DraftPassLengths) -> None:
        assert self.common is not None
        self.num_draft_passes += 1
        self.lengths = functools.partial(source, self.common, self.num_draft_passes)
        self._shared.clear()

    def real_requests(self) -> Requests:
        return self.once("real", lambda: Requests.fitted(self.lengths, self.block_table, None))

    def arguments(self, num_rows: int) -> dict[str, Any]:
        """The operator's arguments that change from step to step."""
        return self.once(
            num_rows, lambda: _fitted_arguments(self.lengths, self.block_table, num_rows)
        )

    def eager_arguments(self, num_rows: int) -> dict[str, Any]:
        """Outside a graph. They leave out the spare rows, unless a filler can cheaply take them.

        A filler costs one launch in a step, and clearing those rows costs one in each layer.
        """

        def make() -> dict[str, Any]:
            real = self.real_requests()
            if not 0 < num_rows - real.num_rows <= BLOCK_SIZE:
                return real.arguments()
            # A filler could turn CANN away from its kernels for decodes.
            if self.one_row_each or may_split_keys(real.query_ends, real.kv_lens):
                return real.arguments()
            with_null_row = F.pad(real.block_table, (0, 0, 0, 1))
            return _fitted_arguments(self.lengths, with_null_row, num_rows)

        return self.once(("eager", num_rows), make)

    def capture(
        self,
        graph: AclGraph,
        inputs: tuple[Tensor, ...],
        options: dict[str, Any],
        output: Tensor,
        lse: Tensor | None = None,
    ) -> None:
        """Adds a task that takes the lengths of whatever batch a replay is for."""
        builder = self.builder
        rows = len(inputs[0])
        if self.num_draft_passes:  # vLLM builds no metadata before it replays such a graph.
            arguments = functools.partial(_fitted_arguments, self.lengths, self.block_table, rows)
            capture_attention(graph, inputs, options, output, arguments, lse, source=self.lengths)
        else:

            def latest_arguments() -> dict[str, Any]:
                return builder.latest.arguments(rows)

            capture_attention(graph, inputs, options, output, latest_arguments, lse, source=builder)


class FusedMetadataBuilder(lengths.NeedsHostLengths, AttentionMetadataBuilder[FusedMetadata]):
    _cudagraph_support = AttentionCGSupport.ALWAYS

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.latest: FusedMetadata
        self._make_metadata: Callable[..., FusedMetadata] = FusedMetadata
        self._filler_rows: int | None = None  # For an operator that limits a request's rows.
        self._extended_table: Tensor | None = None
        layout = self.vllm_config.cache_config.get_resolved_kv_cache_layout()
        self._pairs_blocks = pairs_blocks(layout)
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

    @override
    def update_draft_decode_metadata(self, metadata: FusedMetadata) -> None:
        if AclGraph.capturing and metadata.num_draft_passes == 0:
            assert metadata.common is not None
            self._block_table_of(metadata.common)  # The graph refreshes a doubled table itself.
        metadata.begin_draft_pass(self.draft_pass_lengths)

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
            common=common,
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


def mistiled_groups(group_size: int) -> Iterator[str]:
    """The feature for which a layer without a window is refused, if it has it."""
    if group_size in MISTILED_GROUPS:
        yield (
            f"{group_size} query heads for each key-value head of a rank, for which CANN's "
            "attention leaves out keys"
        )


class FusedAttention(AscendAttention[FusedMetadata]):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._mask = mask_template(torch.npu.current_device())

    def features(self) -> Iterator[str]:
        yield from super().features()
        if self.window is None:
            yield from mistiled_groups(self.num_heads // self.num_kv_heads)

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

    def flat_planes(self, kv_cache: Tensor) -> tuple[Tensor, Tensor]:
        """Keys and values as the operator takes them, with their heads joined."""
        if not hasattr(kv_cache, "flat_planes"):  # On the cache, so that they are freed with it.
            kv_cache.flat_planes = tuple(plane.flatten(-2) for plane in self.planes(kv_cache))
        return kv_cache.flat_planes

    def attend(
        self,
        query: Tensor,
        kv_cache: Tensor,
        metadata: FusedMetadata,
        output: Tensor,
    ) -> None:
        key_cache, value_cache = self.flat_planes(kv_cache)
        options = self._options(self.is_causal(metadata.causal), metadata.one_row_each)
        if graph := AclGraph.capturing:
            metadata.capture(graph, (query, key_cache, value_cache), options, output)
            return

        num_rows = query.shape[0]
        arguments = metadata.eager_arguments(num_rows)
        num_run = arguments["actual_seq_lengths"][-1]
        if num_run < num_rows:
            output[num_run:].zero_()
            query, output = query[:num_run], output[:num_run]
        fused_attention(query, key_cache, value_cache, output, **options, **arguments)


class FusedAttentionBackend(DenseBackend):
    IMPL = FusedAttention
    BUILDER = FusedMetadataBuilder
