"""Latent attention on the fused operator: absorbed, but for long prefills."""

import functools
import itertools
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch_npu
from torch import Tensor
from vllm.utils.torch_utils import async_tensor_h2d

from vllm_ascend.attention.backend import CAUSAL
from vllm_ascend.attention.dense import fused
from vllm_ascend.attention.latent import expanded
from vllm_ascend.attention.latent.base import LatentAttention, LatentWeights, PlaneBackend, per_head
from vllm_ascend.attention.latent.limits import MAX_ROWS
from vllm_ascend.device.chips import BLOCK_SIZE
from vllm_ascend.graph.acl_graph import AclGraph, weak_ref


@dataclass
class LatentMetadata(fused.FusedMetadata):
    NAMES: ClassVar = ("actual_seq_qlen", "actual_seq_kvlen", "block_table")

    token_budget: int = 0
    _parts: tuple[dict[str, Any], list[expanded.Group]] | None = None

    def parts(self, expands: bool) -> tuple[dict[str, Any], list[expanded.Group]]:
        """Outside a graph: the absorbed call's lengths, and the long prefills after its rows."""
        if self._parts is None:
            query_ends, kv_lens, block_table = self.arguments(None).values()
            starts = [0, *query_ends]
            num_short = len(query_ends)
            # vLLM sorts requests by their rows. Only a dummy has more of them than keys.
            while expands and num_short:
                rows = query_ends[num_short - 1] - starts[num_short - 1]
                if not expanded.MIN_ROWS <= rows <= kv_lens[num_short - 1]:
                    break
                num_short -= 1
            long_prefills = expanded.group(
                starts[num_short:], kv_lens[num_short:], block_table[num_short:], self.token_budget
            )
            absorbed = {}
            if num_short:
                absorbed = self._in_pieces(starts[: num_short + 1], kv_lens, block_table)
            self._parts = absorbed, long_prefills
        return self._parts

    def _in_pieces(
        self, starts: list[int], kv_lens: list[int], block_table: Tensor
    ) -> dict[str, Any]:
        """A longer request becomes several, each with the keys up to its own last row."""
        piece_ends = []
        piece_kv_lens = []
        owners = []
        for request, (start, end) in enumerate(itertools.pairwise(starts)):
            for first in range(start, end, MAX_ROWS):
                last = min(first + MAX_ROWS, end)
                piece_ends.append(last)
                piece_kv_lens.append(max(kv_lens[request] - (end - last), last - first))
                owners.append(request)
        if owners == list(range(len(owners))):
            block_table = block_table[: len(owners)]
        else:
            indices = async_tensor_h2d(owners, block_table.device, torch.int32)
            block_table = block_table.index_select(0, indices)
        return dict(zip(self.NAMES, (piece_ends, piece_kv_lens, block_table), strict=True))


class LatentMetadataBuilder(fused.FusedMetadataBuilder):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        budget = self.vllm_config.scheduler_config.max_num_batched_tokens
        self._make_metadata = functools.partial(LatentMetadata, token_budget=budget)
        self._filler_rows = MAX_ROWS


def _operator_view(plane: Tensor) -> Tensor:
    """A plane as (blocks, 1, block size, width), over a storage that starts where it does.

    All planes are slices of one allocation, and CANN rejects a slice whose offset exceeds its own
    size (aclnn_fused_infer_attention_score_inner.cpp, and CreateView in op_executor.cpp).
    """
    if not hasattr(plane, "operator_view"):  # On the plane, so that it is freed with it.
        start = plane.storage_offset() * plane.itemsize
        storage = plane.untyped_storage()[start : start + plane.nbytes]
        view = plane[:, None]
        plane.operator_view = plane.new_empty(0).set_(storage, 0, view.shape, view.stride())
    return plane.operator_view


class FusedLatentAttention(LatentAttention):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._mask = fused.mask_template(torch.npu.current_device())
        self.expands = expanded.serves(
            self.qk_nope_head_dim, self.v_head_dim, torch.get_default_dtype()
        )

    def row_width(self) -> int:
        if self.expands:
            return max(super().row_width(), expanded.row_width(self.padded_heads))
        return super().row_width()

    def attend(
        self, layer: LatentWeights, q_nope: Tensor, q_pe: Tensor, metadata: LatentMetadata
    ) -> Tensor:
        if AclGraph.capturing is not None:
            return self._absorbed(layer, q_nope, q_pe, metadata, {})
        lengths, groups = metadata.parts(self.expands)
        parts = []
        if lengths:
            rows = lengths["actual_seq_qlen"][-1]
            parts.append(self._absorbed(layer, q_nope[:rows], q_pe[:rows], metadata, lengths))
        for group in groups:
            own = group.rows, slice(self.num_heads)
            query = torch.cat([q_nope[own], q_pe[own]], dim=-1)
            parts.append(expanded.attend(layer, query, group, self.scale, self._mask))
        spare_rows = len(q_nope) - sum(map(len, parts))
        if spare_rows:
            parts.append(q_nope.new_zeros(spare_rows, self.num_heads, self.v_head_dim))
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    def _absorbed(
        self,
        layer: LatentWeights,
        q_nope: Tensor,
        q_pe: Tensor,
        metadata: LatentMetadata,
        lengths: dict[str, Any],
    ) -> Tensor:
        kv_c_cache, k_pe_cache = map(_operator_view, layer.planes)
        ql_nope = per_head(q_nope, layer.key_up)
        inputs = ql_nope, kv_c_cache, kv_c_cache  # A key's latent is its value too.
        options = {
            "key_rope": k_pe_cache,
            "num_query_heads": self.padded_heads,
            "num_key_value_heads": 1,
            "softmax_scale": self.scale,
            "input_layout": "TND",
            "block_size": BLOCK_SIZE,
        }
        if not metadata.one_row_each:
            options.update(sparse_mode=CAUSAL, atten_mask=self._mask)
        operator = torch_npu.npu_fused_infer_attention_score_v2
        graph = AclGraph.capturing
        if graph is None:
            attn_output = operator(*inputs, query_rope=q_pe, **options, **lengths)[0]
        else:
            attn_output = torch.empty_like(ql_nope)
            lse = q_nope.new_empty(0, dtype=torch.float32)
            options.update(query_rope=weak_ref(q_pe))
            metadata.capture(
                graph,
                operator.out.op,
                max_workspace=torch_npu._npu_fused_infer_attention_score_v2_get_max_workspace,
                inputs=inputs,
                options=options,
                out=[attn_output, lse],
            )
        return per_head(attn_output, layer.value_up)


class FusedLatentBackend(PlaneBackend):
    IMPL = FusedLatentAttention
    BUILDER = LatentMetadataBuilder
