"""Dense attention and the cache write, called by the plugin's own backends."""

import importlib.util
import itertools
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayout

from vllm_ascend.attention.dense.base import DenseBackend
from vllm_ascend.attention.dense.fused import FusedAttention, FusedMetadata
from vllm_ascend.attention.lengths import Lengths
from vllm_ascend.cli.check.probes.base import Pairs, Unavailable, noise, npu, probe
from vllm_ascend.cli.check.probes.caches import allocate_pages
from vllm_ascend.device.chips import BLOCK_SIZE

Requests = list[tuple[int, int]]  # For each: its query rows, and its KV length with them.
MIXED = [(1, 300), (5, 130), (140, 140), (20, 257), (1, 1)]
DRAFTED = [(8, 8), (8, 131), (8, 300)]
DECODES = [(1, 1), (1, 128), (1, 129), (1, 512)]
# CANN has a kernel for each of these: few requests with many keys, and one row for each core.
LONG_DECODES = [(4, 1024), (1, 9), (16, 3000)]
MANY_DECODES = [(1, 1 + 15 * request) for request in range(32)]


def places(requests: Requests) -> list[tuple[int, int]]:
    """The request and the position of each row."""
    return [
        (request, position)
        for request, (rows, kv_len) in enumerate(requests)
        for position in range(kv_len - rows, kv_len)
    ]


def host_lengths(requests: Requests, causal: bool = True) -> tuple[Lengths, bool, bool]:
    """The fields of fused attention's metadata that describe a batch, in their order."""
    query_ends = list(itertools.accumulate(rows for rows, _ in requests))
    one_row_each = query_ends[-1] == len(query_ends)
    return (lambda: (query_ends, [kv_len for _, kv_len in requests])), causal, one_row_each


class Buffers:
    """Each batch's lengths in the same tensors, with padded requests, as vLLM's runner has them."""

    def __init__(self, table: Tensor) -> None:
        self.table = npu(table.int())
        self.starts = npu([0] * (len(table) + 1), torch.int32)
        self.lengths = npu([0] * len(table), torch.int32)

    def load(self, requests: Requests, causal: bool = True) -> CommonAttentionMetadata:
        rows, lengths = zip(*requests, strict=True)
        padded = [0, *rows, *[0] * (len(self.table) - len(rows))]
        starts = torch.tensor([*itertools.accumulate(padded)]).int()
        self.lengths[: len(rows)].copy_(torch.tensor(lengths).int())  # The others may be stale.
        return CommonAttentionMetadata(
            query_start_loc=self.starts.copy_(starts),
            query_start_loc_cpu=starts,
            seq_lens=self.lengths,
            num_reqs=len(self.table),
            num_actual_tokens=sum(rows),
            max_query_len=max(rows),
            max_seq_len=max(lengths),
            block_table_tensor=self.table,
            slot_mapping=None,
            causal=causal,
        )


@dataclass(eq=False)
class PagedLayer:
    """One layer with a random cache. It is also the builder from which a graph takes lengths."""

    heads: int = 8
    kv_heads: int = 2
    head_size: int = 128
    window: int | None = None
    causal: bool = True
    dtype: torch.dtype = torch.bfloat16
    blocks: int = 32
    width: int = 4  # Blocks for each request.
    max_requests: int = 8
    layout: KVCacheLayout = KVCacheLayout.LHBNC

    def __post_init__(self) -> None:
        shape = (2, self.blocks, BLOCK_SIZE, self.kv_heads * self.head_size)
        self.planes = noise(*shape, dtype=self.dtype)
        spec = AttentionSpec(
            block_size=BLOCK_SIZE,
            num_kv_heads=self.kv_heads,
            head_size=self.head_size,
            dtype=self.dtype,
        )
        self.cache = allocate_pages(DenseBackend.customize_spec(spec), self.blocks, self.layout)
        self.cache.transpose(0, 1).copy_(self.planes)
        # Scattered, and shared between requests if the cache is short of blocks.
        self.table = (
            torch.randperm(self.max_requests * self.width).view(-1, self.width) % self.blocks
        )
        self.buffers = Buffers(self.table)
        self.impl = self._impl_class()(
            num_heads=self.heads,
            head_size=self.head_size,
            scale=self.head_size**-0.5,
            num_kv_heads=self.kv_heads,
            sliding_window=self.window,
            kv_cache_layout=self.layout,
        )
        self.latest: Any = None

    def _impl_class(self) -> type:
        return FusedAttention

    def queries(self, rows: int) -> Tensor:
        """Large, so that attention is sharp and one wrong key shows."""
        return 2 * noise(rows, self.heads, self.head_size, dtype=self.dtype)

    def schedule(self: Any, requests: Requests) -> None:
        self.latest = FusedMetadata(self, self.buffers.table, *host_lengths(requests, self.causal))

    def attend(self, query: Tensor) -> Tensor:
        output = torch.empty_like(query)
        return self.impl.forward(None, query, None, None, self.cache, self.latest, output)

    def reference(self, query: Tensor, requests: Requests) -> Tensor:
        outputs = []
        counts = [rows for rows, _ in requests]
        parts = query[: sum(counts)].float().split(counts)
        for part, (rows, length), blocks in zip(parts, requests, self.table, strict=False):
            paged = self.planes[:, blocks].view(2, -1, self.kv_heads, self.head_size)
            key, value = paged[:, :length].float().transpose(1, 2)
            ahead = torch.arange(length) - torch.arange(length - rows, length)[:, None]
            seen = ahead.abs() < (self.window or length)
            if self.causal:
                seen &= ahead <= 0
            heads = part.transpose(0, 1)
            outputs.append(F.scaled_dot_product_attention(heads, key, value, seen, enable_gqa=True))
        return torch.cat(outputs, dim=1).transpose(0, 1)


@dataclass(eq=False)
class HybridLayer(PagedLayer):
    """Each page holds a block's keys and then its values."""

    layout: KVCacheLayout = KVCacheLayout.LBHNC

    def __post_init__(self) -> None:
        super().__post_init__()
        key, value = npu(self.planes).flatten(1, 2).unflatten(-1, (self.kv_heads, -1))
        self.buffers = Buffers(2 * self.table)
        self.cache.zero_()
        self.impl.do_kv_cache_update(None, key, value, self.cache, npu(torch.arange(len(key))))


class FlashLayer(PagedLayer):
    def _impl_class(self) -> type:
        if not importlib.util.find_spec("flash_attn_npu_3"):
            raise Unavailable("Only --attention-backend FLASH_ATTN needs flash-attn-npu.")
        from vllm_ascend.attention.dense import flash

        self.metadata_class = flash.FlashMetadata
        self.kv_cache_spec = SimpleNamespace(dtype=self.dtype)
        return flash.FlashAttention

    def schedule(self: Any, requests: Requests) -> None:
        self.latest = self.metadata_class(self.buffers.load(requests, self.causal), builder=self)


@probe("Flash attention: window, not causal", FlashLayer, DRAFTED, window=4, causal=False)
@probe("Flash attention: window, causal", FlashLayer, window=16)
@probe("Flash attention: a draft's block, not causal", FlashLayer, DRAFTED, causal=False)
@probe("Flash attention: decode alone", FlashLayer, DECODES)
@probe("Flash attention: prefill with decode", FlashLayer)
@probe(
    "Attention: keys and values in overlapping views, head size 256",
    HybridLayer,
    heads=12,
    head_size=256,
)
@probe("Attention: blocks shared between requests", blocks=3)
@probe("Attention: more rows than the mask has", requests=[(2100, 2300)], heads=2, width=18)
@probe("Attention: 17 rows for each request", requests=[(17, 200), (17, 17), (17, 400)])
@probe("Attention: window, not causal", requests=DRAFTED, window=4, causal=False)
@probe("Attention: window, causal", window=16)
@probe("Attention: a draft's block, not causal", requests=DRAFTED, causal=False)
@probe("Attention: head size 256", head_size=256)
@probe("Attention: head size 192", head_size=192)
@probe("Attention: head size 96", head_size=96)
@probe("Attention: head size 80", head_size=80)
@probe("Attention: head size 64, 9 heads on 3", head_size=64, heads=9, kv_heads=3)
@probe("Attention: cores share the keys of few requests", requests=LONG_DECODES, width=24)
@probe("Attention: more decodes than cores", requests=MANY_DECODES, max_requests=32)
@probe("Attention: decode alone, without a mask", requests=DECODES)
@probe("Attention: prefill with decode, fp16", dtype=torch.float16)
@probe("Attention: prefill with decode, bf16")
def one_step(kind: type = PagedLayer, requests: Requests = MIXED, **shape: Any) -> Pairs:
    layer = kind(**shape)
    query = layer.queries(sum(rows for rows, _ in requests))
    layer.schedule(requests)
    yield layer.attend(npu(query)), layer.reference(query, requests)


@probe("Cache write: slot -1 is skipped")
def cache_write() -> Pairs:
    layer = PagedLayer(blocks=3)
    slots = torch.tensor([5, -1, 383, 128, -1, 0])
    rows = noise(2, len(slots), layer.kv_heads, layer.head_size)
    key, value = npu(rows)
    layer.impl.do_kv_cache_update(None, key, value, layer.cache, npu(slots))
    layer.planes.flatten(1, 2)[:, slots[slots >= 0]] = rows.flatten(2)[:, slots >= 0]
    yield layer.cache.transpose(0, 1), layer.planes
