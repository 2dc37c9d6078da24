"""DeepSeek-V4's attention, at its published sizes."""

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_ascend.attention.deepseek_v4.cache import Window
from vllm_ascend.attention.deepseek_v4.groups import with_sink_keys
from vllm_ascend.attention.deepseek_v4.kernels import keys, pooling, rows
from vllm_ascend.attention.deepseek_v4.layer import mix_listed, select_entries
from vllm_ascend.cli.check.probes.attention import Buffers, Requests, places
from vllm_ascend.cli.check.probes.base import Pairs, captured, noise, npu, probe
from vllm_ascend.cli.check.probes.caches import allocate_planes
from vllm_ascend.cli.check.probes.reference import (
    EPS,
    end_rotated,
    good_picks,
    normed,
    rotary_table,
)

ROWS, LONGEST, WINDOW, TOP_K = 24, 2400, 128, 512
# Some rows have no entry yet, and some more than the top-k.
STEPS = ([(4, LONGEST), (1, 1), (2, 4), (17, 260)], [(7, 130)])


def _positions(step: Requests) -> Tensor:
    real = torch.tensor(places(step))[:, 1]
    return F.pad(real, (0, ROWS - len(real)))


@probe("Compressed attention: a draft's block, fp16", ratio=1, block=17, dtype=torch.float16)
@probe("Compressed attention: all entries of 128 tokens, 64 heads", ratio=128, heads=64)
@probe("Compressed attention: the indexer's entries of 4 tokens", ratio=4)
def attention(
    ratio: int, heads: int = 8, block: int = 0, dtype: torch.dtype = torch.bfloat16
) -> Pairs:
    """In one graph. No vendor page promises small pages, or a request with fewer keys than rows."""
    pages, sparse = 1 + torch.randperm(8 * LONGEST // 16).view(2, 4, -1).int(), ratio == 4
    cache = F.pad(noise(pages.numel(), 16, 512, dtype=dtype), (0, 0, 0, 0, 1, 0))
    (plane,) = allocate_planes(lambda: [Window("window", 512)], len(cache), dtype, with_sink_keys)
    window, sink_keys = plane.kv_cache.copy_(cache), plane.sink_keys
    shapes = (ROWS, heads, 512), (ROWS, 512), (512,), (ROWS, 2624), (ROWS, 64, 128)
    query, kv, gain, scores, scorer = given = [noise(*shape, dtype=dtype) for shape in shapes]
    sinks, given, tables = torch.randn(heads) + 4, [*map(npu, given)], [*npu(pages)]
    angles, batch = rotary_table(64, LONGEST), Buffers(pages[0])
    table, logits = npu(angles), npu(sinks)
    positions, slots = npu(_positions(STEPS[1])), npu([-1] * ROWS)
    stored = [npu(noise(16 + ROWS, width, dtype=dtype)) for width in (2048, 512) * sparse]
    states = [rows.Paged(each, npu(range(16, 16 + ROWS)), tables[0]) for each in stored]
    tables = tables[: 1 + (ratio > 1)] + tables[1:] * sparse

    def attend() -> tuple[Tensor, Tensor, Tensor]:
        layout = keys.lay_out(batch.starts, batch.lengths, tables, ROWS, LONGEST, WINDOW, ratio)
        own = given[0].clone()
        inputs = rows.Keys(positions, table, given[1], given[2], EPS, window, slots)
        terms, *index = rows.prepare_rows(inputs, layout, own, logits, states, *given[3:] * sparse)
        scored = window.view(-1, 64, 128)
        chosen = select_entries(index[0], index[1], scored, layout, TOP_K) if sparse else None
        listed = keys.list_keys(layout, chosen, block)
        result = mix_listed(own, terms, window, sink_keys, layout, listed)
        rows.turn_back(positions, table, layout, result)
        return result, listed, layout.kv_lens

    batch.load(STEPS[1])
    graph, (result, listed, kv_lens) = captured(attend)
    for step in STEPS:
        expected, written = torch.zeros(result.shape), torch.full([ROWS], -1)
        for row, (request, position) in enumerate(places(step)):
            written[row] = pages[0, request, position // 16] * 16 + position % 16
            cache.flatten(0, 1)[written[row]] = end_rotated(normed(kv[row], gain), angles[position])
        batch.load(step)
        positions.copy_(_positions(step))
        slots.copy_(written)
        graph.replay()
        for row, (request, position) in enumerate(places(step)):
            (count, length), (near, far) = step[request], cache[pages[:, request]].flatten(1, 2)
            first, end = (length - count, length) if block else (position + 1, position + 1)
            picks, turn = torch.arange(end // ratio * (ratio > 1)), angles[position]
            if sparse and len(picks):
                index_keys, total = far.view(-1, 128)[: len(picks)], int(kv_lens[request])
                picks = (listed[row, 0, :total].cpu() - (total - length // 4)).unique()
                picks = picks[(picks >= 0) & (picks < len(index_keys))]
                scoring = end_rotated(scorer[row], turn), scores[row, -64:], index_keys
                yield good_picks(*scoring, picks, TOP_K)
            seen = torch.cat([near[max(first - WINDOW, 0) : end], far[picks]]).float()
            weights = end_rotated(normed(query[row]), turn) @ seen.T * 512**-0.5
            weights = torch.cat([weights, sinks[:, None]], dim=1).softmax(dim=1)[:, :-1]
            expected[row] = end_rotated(weights @ seen, torch.cat([turn[:32], -turn[32:]]))
        yield from zip(result, expected, strict=True)
    yield window, cache
    if sparse:
        yield torch.cat(stored, dim=1)[16:], scores[:, :-64]


@probe("Kernel: the compressor, groups of 128", ratio=128, size=512, width=512)
@probe("Kernel: the compressor, for the indexer", ratio=4, size=128, width=256)
@probe("Kernel: the compressor, overlapping groups of 4", ratio=4, size=512, width=1024)
def compressor(ratio: int, size: int, width: int) -> Pairs:
    step = [(4, 300), (1, 1), (2, 4), (17, 260)]
    pages, page = 1 + torch.randperm(4 * 75).view(4, -1).int(), rows.NULL_BLOCK.value
    states, entries = noise(301, page // width // 2, 2 * width), noise(301, page // size, size)
    bias, gain, angles = torch.randn(ratio, width), noise(size), rotary_table(64)
    batch, result = Buffers(pages), npu(entries)
    batch.load(step)
    layout = keys.lay_out(batch.starts, batch.lengths, [batch.table], ROWS, LONGEST, WINDOW, 1)
    caches = (rows.Paged(each, npu([16] * ROWS), batch.table) for each in (npu(states), result))
    pooling.pool(npu(_positions(step)), npu(angles), layout, npu(bias), npu(gain), EPS, *caches)
    for request, last in (place for place in places(step) if place[1] % ratio == ratio - 1):
        groups = states[pages[request]].flatten(0, 1)[: last + 1].view(-1, ratio, 2, width).float()
        groups[:, :, 1] += bias
        earlier = groups[-2:-1, ..., :size].flatten(0, 1)[: ratio * (width > size)]
        values, gates = torch.cat([earlier, groups[-1, ..., -size:]]).unbind(1)
        entry = normed((values * gates.softmax(dim=0)).sum(0), gain)
        block, place = divmod(last // ratio, entries.shape[1])
        entries[pages[request, block], place] = end_rotated(entry, angles[last + 1 - ratio])
    yield result, entries
