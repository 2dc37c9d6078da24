"""Fused attention and the cache write, called by the plugin's own backend."""

import itertools
from dataclasses import dataclass
from typing import Any

import torch

from vllm_ascend.attention.dense.fused import FusedAttention, FusedMetadata
from vllm_ascend.check.probes.base import Pairs, noise, npu, probe
from vllm_ascend.device.chips import BLOCK_SIZE

Requests = list[tuple[int, int]]  # For each: its query rows, and its KV length with them.
MIXED = [(1, 300), (5, 130), (140, 140), (20, 257), (1, 1)]
DRAFTED = [(8, 8), (8, 131), (8, 300)]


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
    width: int = 4  # Blocks for each of 8 requests.

    def __post_init__(self) -> None:
        shape = (2, self.blocks, BLOCK_SIZE, self.kv_heads * self.head_size)
        self.planes = noise(*shape, dtype=self.dtype)
        self.cache = npu(self.planes).transpose(0, 1)
        # Scattered, and shared between requests if the cache is short of blocks.
        self.table = torch.randperm(8 * self.width).view(8, -1).int() % self.blocks
        self.device_table = npu(self.table)
        self.impl = FusedAttention(
            self.heads, self.head_size, self.head_size**-0.5, self.kv_heads, None, self.window
        )

    def queries(self, rows: int) -> torch.Tensor:
        """Large, so that attention is sharp and one wrong key shows."""
        return 2 * noise(rows, self.heads, self.head_size, dtype=self.dtype)

    def schedule(self, requests: Requests, lengths: Any = None) -> None:
        ends = list(itertools.accumulate(rows for rows, _ in requests))
        lengths = lengths or (lambda: (ends, [length for _, length in requests]))
        facts = self.causal, ends[-1] == len(ends)
        self.latest = FusedMetadata(self, self.device_table, lengths, *facts)  # type: ignore[arg-type]

    def attend(self, query: torch.Tensor) -> torch.Tensor:
        output = torch.empty_like(query)
        return self.impl.forward(None, query, None, None, self.cache, self.latest, output)

    def reference(self, query: torch.Tensor, requests: Requests) -> torch.Tensor:
        outputs, counts = [], [rows for rows, _ in requests]
        parts = query[: sum(counts)].float().split(counts)
        for part, (rows, length), blocks in zip(parts, requests, self.table, strict=False):
            paged = self.planes[:, blocks].view(2, -1, self.kv_heads, self.head_size)
            key, value = paged[:, :length].float().transpose(1, 2)
            ahead = torch.arange(length) - torch.arange(length - rows, length)[:, None]
            seen = (ahead.abs() < (self.window or length)) & ((ahead <= 0) | (not self.causal))
            output = torch.nn.functional.scaled_dot_product_attention(
                part.transpose(0, 1), key, value, seen, enable_gqa=True
            )
            outputs.append(output.transpose(0, 1))
        return torch.cat(outputs)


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
@probe("Attention: decode alone, without a mask", requests=[(1, 1), (1, 128), (1, 129), (1, 512)])
@probe("Attention: prefill with decode, fp16", dtype=torch.float16)
@probe("Attention: prefill with decode, bf16")
def attention(requests: Requests = MIXED, **shape: Any) -> Pairs:
    layer = PagedLayer(**shape)
    query = layer.queries(sum(rows for rows, _ in requests))
    layer.schedule(requests)
    yield layer.attend(npu(query)), layer.reference(query, requests)


@probe("Cache write: slot -1 is skipped")
def cache_write() -> Pairs:
    layer, slots = PagedLayer(blocks=3), torch.tensor([5, -1, 383, 128, -1, 0])
    rows = noise(2, len(slots), layer.kv_heads, layer.head_size)
    key, value = npu(rows)
    layer.impl.do_kv_cache_update(None, key, value, layer.cache, npu(slots))
    layer.planes.flatten(1, 2)[:, slots[slots >= 0]] = rows.flatten(2)[:, slots >= 0]
    yield layer.cache.transpose(0, 1), layer.planes
