"""MiniMax-M3's attention over chosen blocks, at the sizes of one of four ranks.

No document says that the indexer lists its best key first, or that it takes a negative weight.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_ascend.attention.backend import Step
from vllm_ascend.attention.blocks.backend import (
    BlockSparseAttentionImpl,
    BlockSparseMetadata,
    Index,
)
from vllm_ascend.attention.blocks.kernels.index_inputs import store_index_key
from vllm_ascend.attention.latent.limits import INDEX_SIZE
from vllm_ascend.cli.check.probes.attention import PagedLayer, Requests, host_lengths, places
from vllm_ascend.cli.check.probes.base import ROWS, Pairs, captured, noise, npu, probe
from vllm_ascend.device.chips import BLOCK_SIZE

KEPT_BLOCKS, ROTARY_DIM, VERIFIED = 16, 64, 8
# The indexer sorts in one way for up to four rows and in another for more, and shares a few long
# requests among its cores. The last prompt keeps all its keys.
MIXED = [(1, 1), (1, 5000), (VERIFIED, 2052), (140, 4400), (40, 170)]
# Blocks begin to drop out, and the last batch leaves padding.
VERIFICATIONS = [
    [(VERIFIED, kv_len) for kv_len in kv_lens]
    for kv_lens in ((8, 2048, 2049, 2180, 130), (5120, 300, 3333, 4100, 9), (4700,))
]


@dataclass(eq=False)
class BlockSparseLayer(PagedLayer):
    heads: int = 16
    kv_heads: int = 1
    blocks: int = 200
    width: int = 40
    max_requests: int = 5

    def __post_init__(self) -> None:
        super().__post_init__()
        # A block's keys are alike, so that the last of the kept blocks comes late in the ranking.
        # They all lean one way, so that a query which leans the other has only negative scores.
        self.lean = noise(INDEX_SIZE)
        self.index_keys = noise(self.blocks, BLOCK_SIZE, INDEX_SIZE) / 64
        self.index_keys += noise(self.blocks, 1, INDEX_SIZE) + self.lean
        self.index_cache = npu(self.index_keys)

    def _impl_class(self) -> type:
        return BlockSparseAttentionImpl

    def inputs(self, rows: int) -> tuple[Tensor, Tensor]:
        index_query = noise(rows, INDEX_SIZE)
        index_query[::2] -= self.lean
        return self.queries(rows), torch.stack([index_query, -index_query], dim=1)

    def schedule(self, requests: Requests) -> None:
        self.step = Step(self.buffers.load(requests))
        self.latest = BlockSparseMetadata(
            self,  # type: ignore[arg-type]
            self.buffers.table,
            *host_lengths(requests),
            num_blocks=KEPT_BLOCKS,
        )

    def attend_to_blocks(self, query: Tensor, signed_query: Tensor) -> Tensor:
        output = torch.empty_like(query)
        index = Index(signed_query, self.index_cache, self.step)
        self.impl.attend_to_blocks(query, self.cache, index, self.latest, output)
        return output

    def expected(self, query: Tensor, signed_query: Tensor, requests: Requests) -> Tensor:
        outputs = []
        for row, (request, position) in enumerate(places(requests)):
            own_block, own_key = divmod(position, BLOCK_SIZE)
            earlier = self.table[request, :own_block]
            scores = self.index_keys[earlier].float() @ signed_query[row, 0].float()
            best = scores.amax(1).topk(min(own_block, KEPT_BLOCKS - 1)).indices
            blocks = torch.cat([earlier[best], self.table[request, own_block, None]])
            num_keys = len(best) * BLOCK_SIZE + own_key + 1
            key, value = self.planes[:, blocks].flatten(1, 2)[:, :num_keys].float()
            outputs.append(F.scaled_dot_product_attention(query[row].float(), key, value))
        return torch.stack(outputs)


@probe("Block-sparse attention: the indexer ranks signed scores, the best first")
def eager() -> Pairs:
    layer = BlockSparseLayer()
    for requests in (MIXED, [(1, 5100)]):
        inputs = layer.inputs(sum(rows for rows, _ in requests))
        layer.schedule(requests)
        yield layer.attend_to_blocks(*map(npu, inputs)), layer.expected(*inputs, requests)


@probe("Graph: updates of block-sparse attention, whose blocks the device picks")
def in_a_graph() -> Pairs:
    layer = BlockSparseLayer()
    inputs = layer.inputs(layer.max_requests * VERIFIED)
    query, signed_query = map(npu, inputs)
    layer.schedule([(VERIFIED, VERIFIED)] * layer.max_requests)
    graph, output = captured(lambda: layer.attend_to_blocks(query, signed_query))
    for requests in VERIFICATIONS:
        layer.schedule(requests)
        graph.replay()
        expected = layer.expected(*inputs, requests)
        yield output[: len(expected)], expected
        yield output.isfinite(), torch.ones(output.shape, dtype=torch.bool)  # The padding too.


@probe("Block-sparse attention: the indexer's query and key")
def index_inputs() -> Pairs:
    heads, weights = noise(ROWS, 2, INDEX_SIZE), noise(2, INDEX_SIZE) / 4
    angles = torch.randn(ROWS, 1, ROTARY_DIM // 2)
    cos, sin = angles.cos().bfloat16(), angles.sin().bfloat16()
    normed = F.rms_norm(heads.float(), (INDEX_SIZE,), eps=1e-6) * (1 + weights.float())
    x1, x2, x_pass = normed.tensor_split([ROTARY_DIM // 2, ROTARY_DIM], dim=-1)
    query, key = torch.cat([x1 * cos - x2 * sin, x2 * cos + x1 * sin, x_pass], dim=-1).unbind(1)

    slots = torch.randperm(BLOCK_SIZE)[:ROWS]
    slots[-3:] = -1
    key_cache = npu(torch.zeros(1, BLOCK_SIZE, INDEX_SIZE, dtype=heads.dtype))
    projected_query, projected_key = npu(heads).unbind(1)
    signed_query = store_index_key(
        positions=npu(torch.arange(ROWS)),
        cos_sin_cache=npu(torch.cat([cos, sin], dim=-1)[:, 0]),
        query=projected_query,
        key=projected_key,
        q_weight=npu(weights[0]),
        k_weight=npu(weights[1]),
        eps=1e-6,
        slot_mapping=npu(slots),
        key_cache=key_cache,
    )
    yield signed_query, torch.stack([query, -query], dim=1)
    yield key_cache[0], torch.zeros(BLOCK_SIZE, INDEX_SIZE).index_copy(0, slots[:-3], key[:-3])
