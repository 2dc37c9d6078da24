"""Inkling's attention and convolutions, at the sizes of one of eight ranks.

CANN's tiling accepts several rows with a bias and a log-sum-exp, but no source shows a result.
"""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm.v1.attention.backend import CommonAttentionMetadata

from vllm_ascend.attention.biased import limits
from vllm_ascend.attention.biased.attend import BiasedKeys
from vllm_ascend.attention.biased.backend import BiasedMetadata
from vllm_ascend.attention.biased.kernels.convolution import Ring, convolve
from vllm_ascend.cli.check.probes.attention import PagedLayer, Requests, host_lengths, places
from vllm_ascend.cli.check.probes.base import Pairs, captured, noise, npu, probe
from vllm_ascend.device.chips import BLOCK_SIZE

HEADS, HEAD_SIZE, HIDDEN_WIDTH, RELATIVE_SIZE = 4, 128, 512, 16
WINDOW, EXTENT = 512, 1024
MAX_REQUESTS, MAX_ROWS, VERIFIED = 4, 512, 9
# Decodes of two lengths, and a chunk of three tiles whose first has no far keys.
MIXED = [(1, 1), (VERIFIED, 1152 + 8), (300, 1400), (40, 2500)]
# Far keys come and go, and the last batch leaves padding.
VERIFICATIONS = [
    [(VERIFIED, kv_len) for kv_len in kv_lens]
    for kv_lens in ((9, 520, 1159, 1160), (2560, 1281, 130, 640), (2300,))
]


def _layer(max_len: int = 2560) -> PagedLayer:
    return PagedLayer(
        heads=HEADS,
        kv_heads=1,
        head_size=HEAD_SIZE,
        blocks=80,
        width=max_len // BLOCK_SIZE,
        max_requests=MAX_REQUESTS,
    )


def _step(layer: PagedLayer, requests: Requests, slot_mapping: Tensor) -> CommonAttentionMetadata:
    """Loads a batch into the buffers that a graph reads."""
    slots = [
        int(layer.table[request, position // BLOCK_SIZE]) * BLOCK_SIZE + position % BLOCK_SIZE
        for request, position in places(requests)
    ]
    slot_mapping.copy_(F.pad(torch.tensor(slots), (0, len(slot_mapping) - len(slots)), value=-1))
    layer.buffers.lengths.zero_()
    return replace(layer.buffers.load(requests), slot_mapping=slot_mapping)


class BiasedLayer:
    def __init__(self, is_window: bool, max_len: int = 2560) -> None:
        self.paged = _layer(max_len)
        self.is_window = is_window
        self.by_distance = noise(RELATIVE_SIZE, WINDOW if is_window else EXTENT) / 2
        key_cache, value_cache = self.paged.cache.unbind(1)
        self.keys = BiasedKeys(key_cache, value_cache, npu(self.by_distance.flip(1)), is_window)
        self.slot_mapping = npu([-1] * MAX_ROWS)
        self.whole_requests = npu([range(MAX_REQUESTS), [0] * MAX_REQUESTS], torch.int32)

    def inputs(self, rows: int) -> tuple[Tensor, Tensor]:
        return self.paged.queries(rows) * HEAD_SIZE**-0.5, noise(rows, HEADS, RELATIVE_SIZE)

    def schedule(self, requests: Requests) -> None:
        self.paged.latest = BiasedMetadata(
            builder=self.paged,  # type: ignore[arg-type]
            block_table=self.paged.buffers.table,
            lengths=host_lengths(requests)[0],
            causal=True,
            common=_step(self.paged, requests, self.slot_mapping),
            far_extent=EXTENT,
            decode_rows=VERIFIED,
            max_rows=MAX_ROWS,
            whole_requests=self.whole_requests,
        )

    def attend(self, query: Tensor, relative: Tensor) -> Tensor:
        output = torch.empty_like(query)
        self.keys.attend(query, relative, self.paged.latest, output)
        return output

    def reference(self, query: Tensor, relative: Tensor, requests: Requests) -> Tensor:
        extent = self.by_distance.shape[1]
        outputs = []
        start = 0
        for blocks, (num_rows, kv_len) in zip(self.paged.table, requests, strict=False):
            rows = slice(start, start + num_rows)
            start = rows.stop
            key, value = self.paged.planes[:, blocks].flatten(1, 2)[:, :kv_len].float()
            distance = torch.arange(kv_len - num_rows, kv_len)[:, None] - torch.arange(kv_len)
            by_distance = (relative[rows] @ self.by_distance).float().transpose(0, 1)
            bias = by_distance.gather(2, distance.clamp(0, extent - 1).expand(HEADS, -1, -1))
            bias.masked_fill_(distance >= extent, -torch.inf if self.is_window else 0)
            bias.masked_fill_(distance < 0, -torch.inf)
            scores = query[rows].float().transpose(0, 1) @ key.T + bias
            outputs.append((scores.softmax(-1) @ value).transpose(0, 1))
        return torch.cat(outputs)


@probe("Biased attention: a window", is_window=True)
@probe("Biased attention: near and far keys, merged by their log-sum-exp", is_window=False)
def eager(is_window: bool) -> Pairs:
    layer = BiasedLayer(is_window)
    for requests in (MIXED, [(1, 2500), (1, 3)]):
        query, relative = layer.inputs(sum(rows for rows, _ in requests))
        layer.schedule(requests)
        yield layer.attend(npu(query), npu(relative)), layer.reference(query, relative, requests)


@probe("Graph: a biased window follows each batch without an update", is_window=True)
@probe("Graph: updates of biased attention's far keys", is_window=False)
def in_a_graph(is_window: bool) -> Pairs:
    layer = BiasedLayer(is_window)
    inputs = layer.inputs(MAX_REQUESTS * VERIFIED)
    query, relative = map(npu, inputs)
    layer.schedule([(VERIFIED, VERIFIED)] * MAX_REQUESTS)
    graph, output = captured(lambda: layer.attend(query, relative))
    for requests in VERIFICATIONS:
        layer.schedule(requests)
        graph.replay()
        expected = layer.reference(*inputs, requests)
        yield output[: len(expected)], expected
        yield output.isfinite(), torch.ones(output.shape, dtype=torch.bool)  # The padding too.


@probe("Short convolution: of a layer's output", width=HIDDEN_WIDTH, is_key=False)
@probe("Short convolution: of keys, into their cache", width=HEAD_SIZE, is_key=True)
def short_convolution(width: int, is_key: bool) -> Pairs:
    """One request takes two chunks, has all its drafts rejected, and then decodes into a block."""
    layer = _layer()
    history, key_cache = layer.cache.fill_(torch.nan).unbind(1)
    ring_rows = limits.ring_rows(HEAD_SIZE, HIDDEN_WIDTH)
    ring = Ring(history, ring_rows, HEAD_SIZE + HIDDEN_WIDTH, 0 if is_key else HEAD_SIZE)
    taps, norm_weight = noise(limits.TAPS, width).float(), noise(HEAD_SIZE)
    slot_mapping = npu([-1] * MAX_ROWS)
    inputs = noise(3 * BLOCK_SIZE, width)
    for num_rows, kv_len in ((2, 2), (248, 250), (VERIFIED, 259), (VERIFIED, 260), (1, 257)):
        rows = slice(kv_len - num_rows, kv_len)
        inputs[rows] = noise(num_rows, width)
        padded = F.pad(inputs[:kv_len].float(), (0, 0, limits.TAPS - 1, 0))
        expected = inputs[:kv_len] + (padded.unfold(0, limits.TAPS, 1) * taps.T).sum(-1)
        step = _step(layer, [(num_rows, kv_len)], slot_mapping)
        x = npu(F.pad(inputs[rows], (0, 0, 0, 2)))
        if is_key:
            convolve(x, npu(taps), ring, step, key_cache, slot_mapping, npu(norm_weight), 1e-6)
            keys = key_cache.cpu()[layer.table[0, : (kv_len - 1) // BLOCK_SIZE + 1]].flatten(0, 1)
            yield keys[:kv_len], F.rms_norm(expected, (width,), norm_weight.float(), 1e-6)
            yield keys.isfinite(), torch.ones(keys.shape, dtype=torch.bool)
        else:
            output = torch.empty_like(x)
            convolve(x, npu(taps), ring, step, output)
            yield output, F.pad(expected[rows], (0, 0, 0, 2))
