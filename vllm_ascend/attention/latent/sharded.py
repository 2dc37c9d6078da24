"""Latent attention under decode context parallelism, where each rank holds a share of the keys.

In the absorbed form the ranks gather their queries, attend to their own keys, and exchange the
results. In the expanded form they gather the keys instead.

No mask of the operator's suits a shard, where a row sees more of the last keys than a causal mask
allows. Even under sparse_mode 9, whose mask looks free, CANN skips the tiles of keys above the
diagonal (GetPreNextTokenLeftUp in fia_kernel_nonquant_mla.h). So the operator attends, without a
mask, to the keys that a request's first row sees, and a kernel adds each row's few later keys.
"""

import bisect
import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from typing_extensions import override
from vllm.config import get_current_vllm_config
from vllm.distributed import get_dcp_group

from vllm_ascend.attention.dense.fused import Requests
from vllm_ascend.attention.latent import expanded, shard_kernels
from vllm_ascend.attention.latent.base import LatentWeights
from vllm_ascend.attention.latent.fused import (
    FusedLatentAttention,
    FusedLatentBackend,
    LatentMetadata,
    LatentMetadataBuilder,
)
from vllm_ascend.attention.latent.limits import LATENT_SIZE, MAX_ROWS, ROPE_SIZE
from vllm_ascend.attention.latent.shards import Shards, shard_group
from vllm_ascend.attention.lengths import DraftPassLengths, Lengths
from vllm_ascend.device.chips import BLOCK_SIZE
from vllm_ascend.graph.acl_graph import AclGraph


def _operator_lens(
    query_ends: list[int], kv_lens: list[int], shards: Shards, causal: bool
) -> list[int]:
    """The keys of this shard that all rows of each request see.

    With none, CANN would leave the log-sum-exp unwritten, or change its kernel. So such a request
    gets one, and `pack_parcels` drops the result.
    """
    if causal:
        spans = itertools.pairwise([0, *query_ends])
        kv_lens = [
            length - (end - start - 1) for length, (start, end) in zip(kv_lens, spans, strict=True)
        ]
    return [max(shards.local_len(length), 1) for length in kv_lens]


def _operator_lengths(whole: Lengths, shards: Shards, causal: bool) -> tuple[list[int], list[int]]:
    query_ends, kv_lens = whole()
    return query_ends, _operator_lens(query_ends, kv_lens, shards, causal)


@dataclass
class GatheredKeys:
    """Keys that lie on all the ranks."""

    local: expanded.LocalKeys  # Their slots are the same on each rank.
    order: Tensor  # Where each key is, among the ranks' entries at those slots.

    def __len__(self) -> int:
        return len(self.order)

    def read(self, plane: Tensor) -> Tensor:
        return shard_group().all_gather(self.local.read(plane), dim=0).index_select(0, self.order)


def _locate_in_shards(
    shards: Shards, block_table: Tensor, runs: list[expanded.Run]
) -> GatheredKeys:
    local_runs = [(request, shards.whole_rounds(positions)) for request, positions in runs]
    local = expanded.locate(block_table, local_runs)
    entries = torch.arange(shards.size * len(local), dtype=torch.int32, device=block_table.device)
    by_position = entries.view(shards.size, -1, shards.interleave).transpose(0, 1).flatten()
    wanted = []
    first = 0
    for (_, positions), (_, local_positions) in zip(runs, local_runs, strict=True):
        start = first + positions.start % shards.period
        wanted.append(by_position[start : start + len(positions)])
        first += shards.size * len(local_positions)
    return GatheredKeys(local, order=torch.cat(wanted))


@dataclass(kw_only=True)
class ShardedMetadata(LatentMetadata):
    """Once it is made, its `lengths` are the operator's, which is what a graph's tasks take."""

    shards: Shards

    def __post_init__(self) -> None:
        self._shard_lengths()

    @override
    def begin_draft_pass(self, source: DraftPassLengths) -> None:
        super().begin_draft_pass(source)
        self._shard_lengths()

    def _shard_lengths(self) -> None:
        self._whole_lengths = self.lengths
        self.lengths = functools.partial(_operator_lengths, self.lengths, self.shards, self.causal)

    @override
    def real_requests(self) -> Requests:
        """With their whole lengths, of which each block in the table holds a share."""
        tokens_per_block = BLOCK_SIZE * self.shards.size
        return Requests.fitted(self._whole_lengths, self.block_table, None, tokens_per_block)

    @override
    def _locate(self, block_table: Tensor, runs: list[expanded.Run]) -> expanded.Keys:
        return _locate_in_shards(self.shards, block_table, runs)

    def calls(self, pieces: Requests | None) -> Sequence[tuple[slice, Requests | None]]:
        """The rows and requests of each call for `parts`' absorbed pieces. A graph makes one call.

        A row is `shards.size` times as wide here, so a call takes that share of the token budget.
        """
        if pieces is None:
            return [(slice(None), None)]
        return self.once("calls", lambda: self._share_out(pieces))

    def _share_out(self, pieces: Requests) -> list[tuple[slice, Requests]]:
        query_ends = pieces.query_ends
        kv_lens = _operator_lens(query_ends, pieces.kv_lens, self.shards, self.causal)
        on_shard = pieces._replace(kv_lens=kv_lens)
        max_rows = max(self.token_budget // self.shards.size, MAX_ROWS)
        calls = []
        first = 0
        first_row = 0
        while first < len(query_ends):
            last = bisect.bisect_right(query_ends, first_row + max_rows)
            calls.append((slice(first_row, query_ends[last - 1]), on_shard.part(first, last)))
            first = last
            first_row = query_ends[last - 1]
        return calls

    def later_keys(self, num_rows: int) -> Tensor:
        """One launch for all the layers of a pass. A graph never reuses an eager run's result."""

        def find() -> Tensor:
            assert self.common is not None
            return shard_kernels.later_keys(
                self.common.query_start_loc,
                self.common.seq_lens,
                self.block_table,
                num_rows,
                self.shards,
                self.causal,
            )

        if graph := AclGraph.capturing:
            return graph.once((self.builder, self.num_draft_passes, "later keys"), find)
        return self.once(("later keys", num_rows), find)


class ShardedMetadataBuilder(LatentMetadataBuilder):
    supports_non_causal_multi_token_dcp = True

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        shards = Shards.of(self.vllm_config.parallel_config, get_dcp_group().rank_in_group)
        budget = self.vllm_config.scheduler_config.max_num_batched_tokens
        self._make_metadata = functools.partial(ShardedMetadata, token_budget=budget, shards=shards)


class ShardedLatentAttention(FusedLatentAttention):
    supports_dcp = True
    can_return_lse_for_decode = True
    supports_mtp_with_cp_non_trivial_interleave_size = True

    def __init__(self, *args: Any, shards: Shards | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._shards = shards or Shards.of(get_current_vllm_config().parallel_config)
        # Otherwise vLLM's layer sets up its own exchange, and compiles kernels that never run.
        self.dcp_world_size = 1

    @override
    def _absorbed_width(self) -> int:
        gathered = self._shards.gathered_row_width(self.num_heads)
        return super()._absorbed_width() + gathered // self._shards.size

    @override
    def _expanded_width(self) -> int:
        """Gathered latents are copied once more, and a request's last round is gathered whole."""
        keys_per_row = expanded.KEYS_PER_ROW + self._shards.period / expanded.MIN_ROWS
        return super()._expanded_width() + int(keys_per_row * LATENT_SIZE)

    @override
    def _attend_to_latents(
        self,
        layer: LatentWeights,
        ql_nope: Tensor,
        q_pe: Tensor,
        metadata: LatentMetadata,
        requests: Requests | None,
        attn_output: Tensor,
    ) -> None:
        assert isinstance(metadata, ShardedMetadata)
        spans = metadata.later_keys(len(ql_nope))
        for rows, call_requests in metadata.calls(requests):
            gathered_nope, gathered_pe = self._gather_queries(ql_nope[rows], q_pe[rows])
            parcels = self.attend_to_shard(
                layer, gathered_nope, gathered_pe, metadata, call_requests, spans[:, rows]
            )
            shard_kernels.merge_parcels(self._exchange(parcels), self.num_heads, attn_output[rows])

    def _gather_queries(self, ql_nope: Tensor, q_pe: Tensor) -> tuple[Tensor, Tensor]:
        gathered = shard_group().all_gather(torch.cat([ql_nope, q_pe], dim=2), dim=0)
        by_row = gathered.unflatten(0, (self._shards.size, -1)).transpose(0, 1)
        all_nope, all_pe = by_row.split([LATENT_SIZE, ROPE_SIZE], dim=3)
        return all_nope.contiguous().flatten(1, 2), all_pe.contiguous().flatten(1, 2)

    def _exchange(self, parcels: Tensor) -> Tensor:
        received = torch.empty_like(parcels)
        dist.all_to_all_single(received, parcels, group=shard_group().device_group)
        return received

    def attend_to_shard(
        self,
        layer: LatentWeights,
        ql_nope: Tensor,
        q_pe: Tensor,
        metadata: ShardedMetadata,
        requests: Requests | None,
        spans: Tensor,
    ) -> Tensor:
        """Every rank's heads attend to this rank's keys. Returns the parcels for those ranks."""
        attn_output = torch.empty_like(ql_nope)
        lse = ql_nope.new_empty(*ql_nope.shape[:2], 1, dtype=torch.float32)
        self._call_operator(
            layer, ql_nope, q_pe, metadata, requests, attn_output, lse, softmax_lse_flag=True
        )
        return shard_kernels.pack_parcels(
            ql_nope,
            q_pe,
            attn_output,
            lse,
            layer.planes,
            metadata.block_table,
            spans,
            self.scale,
            self.num_heads,
        )


class ShardedLatentBackend(FusedLatentBackend):
    IMPL = ShardedLatentAttention
    BUILDER = ShardedMetadataBuilder
