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
from vllm_ascend.attention.latent.base import LatentAttention, PlaneBackend, per_head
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
            ends, kv_lens, table = self.arguments(None).values()
            starts, short = [0, *ends], len(ends)
            # vLLM sorts requests by their rows. Only a dummy has more of them than keys.
            while expands and short:
                rows = ends[short - 1] - starts[short - 1]
                if not expanded.MIN_ROWS <= rows <= kv_lens[short - 1]:
                    break
                short -= 1
            long = expanded.group(starts[short:], kv_lens[short:], table[short:], self.token_budget)
            absorbed = self._in_pieces(starts[: short + 1], kv_lens, table) if short else {}
            self._parts = absorbed, long
        return self._parts

    def _in_pieces(self, starts: list[int], kv_lens: list[int], table: Tensor) -> dict[str, Any]:
        """A longer request becomes several, each with the keys up to its own last row."""
        ends, lengths, owners = [], [], []
        for request, (start, end) in enumerate(itertools.pairwise(starts)):
            for first in range(start, end, MAX_ROWS):
                last = min(first + MAX_ROWS, end)
                ends.append(last)
                lengths.append(max(kv_lens[request] - (end - last), last - first))
                owners.append(request)
        if owners == list(range(len(owners))):
            table = table[: len(owners)]
        else:
            table = table.index_select(0, async_tensor_h2d(owners, table.device, torch.int32))
        return dict(zip(self.NAMES, (ends, lengths, table), strict=True))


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
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self._mask = fused.mask_template(torch.npu.current_device())
        self.expands = expanded.serves(self.plain_size, self.value_size, torch.get_default_dtype())

    def row_width(self) -> int:
        return max(super().row_width(), self.expands * expanded.row_width(self.padded_heads))

    def attend(self, layer: Any, plain: Tensor, rope: Tensor, metadata: LatentMetadata) -> Tensor:
        if AclGraph.capturing is not None:
            return self._absorbed(layer, plain, rope, metadata, {})
        lengths, groups = metadata.parts(self.expands)
        parts = []
        if lengths:
            rows = lengths["actual_seq_qlen"][-1]
            parts.append(self._absorbed(layer, plain[:rows], rope[:rows], metadata, lengths))
        for group in groups:
            query = torch.cat([t[group.rows, : self.num_heads] for t in (plain, rope)], dim=-1)
            parts.append(expanded.attend(layer, query, group, self.scale, self._mask))
        if spare := len(plain) - sum(map(len, parts)):
            parts.append(plain.new_zeros(spare, self.num_heads, self.value_size))
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    def _absorbed(
        self,
        layer: Any,
        plain: Tensor,
        rope: Tensor,
        metadata: LatentMetadata,
        lengths: dict[str, Any],
    ) -> Tensor:
        latents, ropes = map(_operator_view, layer.planes)
        inputs = per_head(plain, layer.key_up), latents, latents
        options = {
            "key_rope": ropes,
            "num_query_heads": self.padded_heads,
            "num_key_value_heads": 1,
            "softmax_scale": self.scale,
            "input_layout": "TND",
            "block_size": BLOCK_SIZE,
        }
        if not metadata.one_row_each:
            options.update(sparse_mode=CAUSAL, atten_mask=self._mask)
        operator = torch_npu.npu_fused_infer_attention_score_v2
        if (graph := AclGraph.capturing) is None:
            mixed = operator(*inputs, query_rope=rope, **options, **lengths)[0]
        else:
            mixed, lse = torch.empty_like(inputs[0]), plain.new_empty(0, dtype=torch.float32)
            calls = operator.out.op, torch_npu._npu_fused_infer_attention_score_v2_get_max_workspace
            options.update(query_rope=weak_ref(rope))
            metadata.capture(graph, *calls, inputs, options, [mixed, lse])
        return per_head(mixed, layer.value_up)


class FusedLatentBackend(PlaneBackend):
    IMPL = FusedLatentAttention
    BUILDER = LatentMetadataBuilder
