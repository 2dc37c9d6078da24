"""Latent attention on the fused operator: absorbed, but for long prefills."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.utils.torch_utils import async_tensor_h2d

from vllm_ascend.attention.backend import BAND, CAUSAL
from vllm_ascend.attention.dense import fused
from vllm_ascend.attention.dense.fused import Requests
from vllm_ascend.attention.latent import expanded
from vllm_ascend.attention.latent.base import LatentAttention, LatentWeights, PlaneBackend, per_head
from vllm_ascend.attention.latent.limits import MAX_ROWS
from vllm_ascend.device.chips import BLOCK_SIZE
from vllm_ascend.graph.acl_graph import AclGraph, weak_ref


@dataclass
class LatentMetadata(fused.FusedMetadata):
    token_budget: int = 0

    def parts(self, expands: bool) -> tuple[Requests | None, list[expanded.Group]]:
        """Outside a graph: the absorbed call's requests, and the long prefills after its rows."""
        return self.once("parts", lambda: self._split(expands))

    def _locate(self, block_table: Tensor, runs: list[expanded.Run]) -> expanded.Keys:
        return expanded.locate(block_table, runs)

    def _split(self, expands: bool) -> tuple[Requests | None, list[expanded.Group]]:
        query_ends, kv_lens, block_table = self.real_requests()
        starts = [0, *query_ends]
        num_short = len(query_ends)
        # vLLM sorts requests by their rows. Only a dummy has more of them than keys.
        while expands and self.causal and num_short:
            rows = query_ends[num_short - 1] - starts[num_short - 1]
            if not expanded.MIN_ROWS <= rows <= kv_lens[num_short - 1]:
                break
            num_short -= 1
        long_prefills = expanded.group(
            starts[num_short:],
            kv_lens[num_short:],
            self.token_budget,
            locate=lambda runs: self._locate(block_table[num_short:], runs),
        )
        absorbed = None
        if num_short:
            absorbed = self._in_pieces(starts[: num_short + 1], kv_lens, block_table)
        return absorbed, long_prefills

    def _in_pieces(self, starts: list[int], kv_lens: list[int], block_table: Tensor) -> Requests:
        """A longer request becomes several, each with the keys up to its own last row."""
        piece_ends = []
        piece_kv_lens = []
        owners = []
        for request, (start, end) in enumerate(itertools.pairwise(starts)):
            for first in range(start, end, MAX_ROWS):
                last = min(first + MAX_ROWS, end)
                piece_ends.append(last)
                hidden_keys = end - last if self.causal else 0
                piece_kv_lens.append(max(kv_lens[request] - hidden_keys, last - first))
                owners.append(request)
        if owners == list(range(len(owners))):
            block_table = block_table[: len(owners)]
        else:
            indices = async_tensor_h2d(owners, block_table.device, torch.int32)
            block_table = block_table.index_select(0, indices)
        return Requests(piece_ends, piece_kv_lens, block_table)


# Returns the metadata of the step that is running.
GetMetadata = Callable[[], LatentMetadata | None]


class LatentMetadataBuilder(fused.FusedMetadataBuilder):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        budget = self.vllm_config.scheduler_config.max_num_batched_tokens
        self._make_metadata = functools.partial(LatentMetadata, token_budget=budget)
        self._filler_rows = MAX_ROWS
        self._pairs_blocks = False  # Even beside states, no values lie between the latents.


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
        # How many keys before and after its own a row sees, in a block draft's windowed layer.
        self.reach: tuple[int, int] | None = None
        self.expands = expanded.serves(
            self.qk_nope_head_dim, self.v_head_dim, torch.get_default_dtype()
        )

    def row_width(self) -> int:
        if self.expands:
            return max(self._absorbed_width(), self._expanded_width())
        return self._absorbed_width()

    def piece_row_width(self) -> int:
        return self.row_width()  # See `attend_in_pieces`.

    def _absorbed_width(self) -> int:
        return super().row_width()

    def _expanded_width(self) -> int:
        return expanded.row_width(self.padded_heads)

    def attend(
        self, layer: LatentWeights, q_nope: Tensor, q_pe: Tensor, metadata: LatentMetadata
    ) -> Tensor:
        if AclGraph.capturing is not None:
            return self._absorbed(layer, q_nope, q_pe, metadata, None)
        requests, groups = metadata.parts(self.expands)
        parts = []
        if requests is not None:
            rows = requests.num_rows
            parts.append(self._absorbed(layer, q_nope[:rows], q_pe[:rows], metadata, requests))
        for group in groups:
            parts.append(self._expanded(layer, q_nope, q_pe, group))
        spare_rows = len(q_nope) - sum(map(len, parts))
        if spare_rows:
            parts.append(q_nope.new_zeros(spare_rows, self.num_heads, self.v_head_dim))
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    def attend_in_pieces(
        self, layer: LatentWeights, get_metadata: GetMetadata, q_nope: Tensor, q_pe: Tensor
    ) -> Tensor:
        """For piecewise graphs, which take everything but the attention calls themselves.

        They are captured for any batch, so they absorb a long prefill's rows too, to no effect.
        """
        ql_nope = per_head(q_nope, layer.key_up)
        absorbed_output = torch.zeros_like(ql_nope)
        expanded_output = None
        if self.expands and len(q_nope) >= expanded.MIN_ROWS:
            expanded_output = q_nope.new_zeros(len(q_nope), self.num_heads, self.v_head_dim)
        self._attend_between_pieces(
            layer, get_metadata, q_nope, q_pe, ql_nope, absorbed_output, expanded_output
        )
        output = per_head(absorbed_output, layer.value_up)
        return output if expanded_output is None else output.add_(expanded_output)

    @eager_break_during_capture
    def _attend_between_pieces(
        self,
        layer: LatentWeights,
        get_metadata: GetMetadata,
        q_nope: Tensor,
        q_pe: Tensor,
        ql_nope: Tensor,
        absorbed_output: Tensor,
        expanded_output: Tensor | None,
    ) -> None:
        metadata = get_metadata()
        if metadata is None:  # vLLM may capture the pieces without any.
            return
        requests, groups = metadata.parts(self.expands)
        if requests is not None:
            rows = requests.num_rows
            self._attend_to_latents(
                layer, ql_nope[:rows], q_pe[:rows], metadata, requests, absorbed_output[:rows]
            )
        for group in groups:
            assert expanded_output is not None
            expanded_output[group.rows] = self._expanded(layer, q_nope, q_pe, group)

    def _expanded(
        self, layer: LatentWeights, q_nope: Tensor, q_pe: Tensor, group: expanded.Group
    ) -> Tensor:
        own = group.rows, slice(self.num_heads)
        query = torch.cat([q_nope[own], q_pe[own]], dim=-1)
        return expanded.attend(layer, query, group, self.scale, self._mask)

    def _absorbed(
        self,
        layer: LatentWeights,
        q_nope: Tensor,
        q_pe: Tensor,
        metadata: LatentMetadata,
        requests: Requests | None,
    ) -> Tensor:
        ql_nope = per_head(q_nope, layer.key_up)
        attn_output = torch.empty_like(ql_nope)
        self._attend_to_latents(layer, ql_nope, q_pe, metadata, requests, attn_output)
        return per_head(attn_output, layer.value_up)

    def _attend_to_latents(
        self,
        layer: LatentWeights,
        ql_nope: Tensor,
        q_pe: Tensor,
        metadata: LatentMetadata,
        requests: Requests | None,
        attn_output: Tensor,
    ) -> None:
        masking: dict[str, Any] = {}
        if self.reach is not None:
            before, after = self.reach
            masking.update(sparse_mode=BAND, atten_mask=self._mask)
            masking.update(pre_tokens=before, next_tokens=after)
        elif metadata.causal and not metadata.one_row_each:
            masking.update(sparse_mode=CAUSAL, atten_mask=self._mask)
        self._call_operator(layer, ql_nope, q_pe, metadata, requests, attn_output, **masking)

    def _call_operator(
        self,
        layer: LatentWeights,
        ql_nope: Tensor,
        q_pe: Tensor,
        metadata: LatentMetadata,
        requests: Requests | None,
        attn_output: Tensor,
        lse: Tensor | None = None,
        **options: Any,
    ) -> None:
        """A graph is given no `requests`, since each replay takes them from its own metadata."""
        kv_c_cache, k_pe_cache = map(_operator_view, layer.planes)
        inputs = ql_nope, kv_c_cache, kv_c_cache  # A key's latent is its value too.
        options |= {
            "key_rope": k_pe_cache,
            "num_heads": ql_nope.shape[1],
            "num_key_value_heads": 1,
            "scale": self.scale,
            "input_layout": "TND",
            "block_size": BLOCK_SIZE,
        }
        # Only the operator's first version has a quick task update. On contiguous caches it runs
        # the same code as the second (aclnn_fused_infer_attention_score_inner.cpp).
        if graph := AclGraph.capturing:
            options["query_rope"] = weak_ref(q_pe)
            metadata.capture(graph, inputs, options, attn_output, lse)
        else:
            assert requests is not None
            options |= requests.arguments()
            fused.fused_attention(*inputs, attn_output, lse, query_rope=q_pe, **options)


class FusedLatentBackend(PlaneBackend):
    IMPL = FusedLatentAttention
    BUILDER = LatentMetadataBuilder

    @classmethod
    @override
    def supports_non_causal(cls) -> bool:
        return True
