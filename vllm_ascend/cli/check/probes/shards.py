"""Latent attention under decode context parallelism, with one card playing each rank in turn."""

from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from typing_extensions import override
from vllm.utils.torch_utils import set_default_torch_dtype

from vllm_ascend.attention.latent import shard_kernels
from vllm_ascend.attention.latent.base import per_head
from vllm_ascend.attention.latent.limits import LATENT_SIZE
from vllm_ascend.attention.latent.sharded import ShardedLatentAttention, ShardedMetadata
from vllm_ascend.attention.latent.shards import Shards
from vllm_ascend.cli.check.probes import graphs
from vllm_ascend.cli.check.probes.attention import Requests, host_lengths, one_step
from vllm_ascend.cli.check.probes.base import npu, probe
from vllm_ascend.cli.check.probes.latent import LatentLayer, planes_holding
from vllm_ascend.device.chips import BLOCK_SIZE
from vllm_ascend.graph.acl_graph import AclGraph


@dataclass(eq=False)
class Rank:
    """One rank's keys. It is also the builder from which a graph takes their lengths."""

    shards: Shards
    planes: list[Tensor]
    latest: Any = None


@dataclass(eq=False)
class ShardedLayer(LatentLayer):
    """`heads` are those of all ranks. Each request has `width` blocks, before they are sharded."""

    ranks: int = 2
    interleave: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        shards = Shards(self.ranks, self.interleave)
        with set_default_torch_dtype(self.dtype):
            self.sharded = ShardedLatentAttention(
                self.heads // self.ranks,
                self.impl.scale,
                self.qk_nope_head_dim,
                self.v_head_dim,
                shards=shards,
            )
        num_blocks = self.block_table.numel() // self.ranks
        self._blocks = torch.randperm(num_blocks)
        self.shard_table = npu(self._blocks.view(len(self.block_table), -1), torch.int32)
        self.members = [self._rank(replace(shards, rank=rank)) for rank in range(self.ranks)]

    def _rank(self, shards: Shards) -> Rank:
        positions = torch.arange(self.width * BLOCK_SIZE)
        is_own = positions // shards.interleave % shards.size == shards.rank
        contents = []
        for plane in self.stored_cache():
            own = plane[self.block_table].flatten(1, 2)[:, is_own]
            contents.append(own.view(len(self._blocks), BLOCK_SIZE, -1)[self._blocks.argsort()])
        return Rank(shards, planes_holding(contents))

    @override
    def schedule(self, requests: Requests) -> None:
        common = self.buffers.load(requests, self.causal)
        for rank in self.members:
            rank.latest = ShardedMetadata(
                rank,  # type: ignore[arg-type]
                self.shard_table,
                *host_lengths(requests, self.causal),
                common=common,
                token_budget=self.token_budget,
                shards=rank.shards,
            )

    def _as_gathered(self, query: Tensor) -> Tensor:
        by_rank = query[:, : self.heads].unflatten(1, (self.ranks, -1))
        spare_heads = self.sharded.padded_heads - self.sharded.num_heads
        return F.pad(by_rank, (0, 0, 0, spare_heads)).flatten(1, 2).contiguous()

    def _parcels(self, rank: Any, ql_nope: Tensor, q_pe: Tensor) -> Tensor:
        metadata = rank.latest
        spans = metadata.later_keys(len(ql_nope))
        pieces = None if AclGraph.capturing else metadata.parts(expands=False)[0]
        parcels = [
            self.sharded.attend_to_shard(
                rank, ql_nope[rows], q_pe[rows], metadata, requests, spans[:, rows]
            )
            for rows, requests in metadata.calls(pieces)
        ]
        return torch.cat(parcels, dim=1)

    @override
    def attend(self, query: Tensor) -> Tensor:
        q_nope, q_pe = self.parts(query)
        ql_nope = self._as_gathered(per_head(q_nope, self.key_up))
        sent = [self._parcels(rank, ql_nope, self._as_gathered(q_pe)) for rank in self.members]
        outputs = []
        for received in torch.stack(sent, dim=1):
            output = query.new_empty(len(query), self.sharded.padded_heads, LATENT_SIZE)
            shard_kernels.merge_parcels(received, self.sharded.num_heads, output)
            outputs.append(output[:, : self.sharded.num_heads])
        return per_head(torch.cat(outputs, dim=1), self.value_up)


# Some ranks hold none of a request's keys, or none that its first row sees.
VERIFIED = [(4, 4), (1, 1), (1, 129), (8, 131), (16, 300)]
CASES: dict[str, tuple[Requests, dict[str, Any]]] = {
    "several rows without a mask, and a log-sum-exp": (VERIFIED, {}),
    "128 heads on 4 ranks, 128 tokens at a time": (
        VERIFIED,
        dict(heads=128, ranks=4, interleave=128),
    ),
    "96 heads on 16 ranks": (VERIFIED[:4], dict(heads=96, ranks=16, width=16)),
    "a draft's block, not causal": (VERIFIED[:4], dict(heads=4, causal=False)),
    "prefills in several calls, fp16": (
        [(17, 17), (90, 400)],
        dict(heads=2, dtype=torch.float16, token_budget=64),
    ),
}
for case, (batch, sizes) in CASES.items():
    probe(f"Sharded keys: {case}", ShardedLayer, batch, **sizes)(one_step)
probe("Graph: updates of attention to sharded keys", ShardedLayer, layers=2, heads=4)(
    graphs.updates
)
probe(
    "Graph: updates of attention to sharded keys, of which there are many",
    ShardedLayer,
    layers=1,
    steps=graphs.LONG_STEPS,
    heads=4,
    width=100,
)(graphs.updates)
