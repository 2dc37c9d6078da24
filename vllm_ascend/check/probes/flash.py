"""The flash-attn-npu package, where it is installed, called by the plugin's own backend."""

import importlib.util
import itertools
from types import SimpleNamespace
from typing import Any

import torch
from vllm.v1.attention.backend import CommonAttentionMetadata

from vllm_ascend.check.probes.attention import DRAFTED, MIXED, PagedLayer, Requests
from vllm_ascend.check.probes.base import Pairs, Unavailable, npu, probe
from vllm_ascend.check.probes.graphs import CAPTURED, STEPS, captured


class FlashLayer(PagedLayer):
    def __init__(self, rows: int, **shape: Any) -> None:
        if not importlib.util.find_spec("flash_attn_npu_3"):
            raise Unavailable("Only --attention-backend FLASH_ATTN needs flash-attn-npu.")
        from vllm_ascend.attention.dense import flash

        super().__init__(**shape)
        self.impl = flash.FlashAttention(
            self.heads, self.head_size, self.head_size**-0.5, self.kv_heads, None, self.window
        )
        self.metadata_class = flash.FlashMetadata
        self.kv_cache_spec = SimpleNamespace(dtype=self.dtype)
        self.host_query = self.queries(rows)
        self.query = npu(self.host_query)
        self.starts = npu([0] * (len(self.table) + 1), torch.int32)
        self.lengths = npu([0] * len(self.table), torch.int32)

    def load(self, requests: Requests) -> None:
        """Fills the same buffers each time, and pads them, as vLLM's runner does."""
        rows, lengths = zip(*requests, *[(0, 0)] * (len(self.table) - len(requests)), strict=True)
        starts = torch.tensor([0, *itertools.accumulate(rows)], dtype=torch.int32)
        common = CommonAttentionMetadata(
            query_start_loc=self.starts.copy_(starts),
            query_start_loc_cpu=starts,
            seq_lens=self.lengths.copy_(torch.tensor(lengths, dtype=torch.int32)),
            num_reqs=len(rows),
            num_actual_tokens=len(self.query),
            max_query_len=max(rows),
            max_seq_len=max(lengths),
            block_table_tensor=self.device_table,
            slot_mapping=None,
            causal=self.causal,
        )
        self.latest = self.metadata_class(self, common)  # type: ignore[arg-type, assignment]


@probe("Flash attention: window, not causal", requests=DRAFTED, window=4, causal=False)
@probe("Flash attention: window, causal", window=16)
@probe("Flash attention: a draft's block, not causal", requests=DRAFTED, causal=False)
@probe("Flash attention: decode alone", requests=[(1, 1), (1, 128), (1, 129), (1, 512)])
@probe("Flash attention: prefill with decode")
def eager(requests: Requests = MIXED, **shape: Any) -> Pairs:
    layer = FlashLayer(sum(rows for rows, _ in requests), **shape)
    layer.load(requests)
    yield layer.attend(layer.query), layer.reference(layer.host_query, requests)


@probe("Flash attention: a graph follows each new schedule")
def replays() -> Pairs:
    layer = FlashLayer(sum(rows for rows, _ in CAPTURED))
    layer.load(CAPTURED)
    graph, output = captured(lambda: layer.attend(layer.query))
    for requests in STEPS:
        layer.load(requests)
        graph.replay()
        expected = layer.reference(layer.host_query, requests)
        yield output[: len(expected)].clone(), expected
