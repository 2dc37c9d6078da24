"""DeepSeek-V4's attention, at its published sizes."""

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_ascend.attention.deepseek_v4.cache import Window
from vllm_ascend.attention.deepseek_v4.kernels import keys, pooling, rows
from vllm_ascend.attention.deepseek_v4.layer import attend_to_listed, select_entries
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

ROWS = 24
LONGEST = 2400
WINDOW = 128
TOP_K = 512
# Some rows have no entry yet, and some more than the top-k.
STEPS = ([(4, LONGEST), (1, 1), (2, 4), (17, 260)], [(7, 130)])


def _positions(step: Requests) -> Tensor:
    real = torch.tensor(places(step))[:, 1]
    return F.pad(real, (0, ROWS - len(real)))


@probe(
    "Compressed attention: a draft's block, fp16", ratio=1, draft_block_size=17, dtype=torch.float16
)
@probe("Compressed attention: all entries of 128 tokens, 64 heads", ratio=128, heads=64)
@probe("Compressed attention: the indexer's entries of 4 tokens", ratio=4)
def attention(
    ratio: int, heads: int = 8, draft_block_size: int = 0, dtype: torch.dtype = torch.bfloat16
) -> Pairs:
    """In one graph. No vendor page promises small pages, or a request with fewer keys than rows."""
    is_sparse = ratio == 4
    # The window's block table, and the entries'. The indexer reads the entries' pages as its own.
    pages = 1 + torch.randperm(8 * LONGEST // 16).view(2, 4, -1).int()
    cache = F.pad(noise(pages.numel(), 16, 512, dtype=dtype), (0, 0, 0, 0, 1, 0))
    (plane,) = allocate_planes(lambda: [Window("window", 512)], len(cache), dtype)
    window = plane.kv_cache.copy_(cache)
    query = noise(ROWS, heads, 512, dtype=dtype)
    kv = noise(ROWS, 512, dtype=dtype)
    norm_weight = noise(512, dtype=dtype)
    scores = noise(ROWS, 2624, dtype=dtype)  # Both compressors' states, then the indexer's weights.
    index_query = noise(ROWS, 64, 128, dtype=dtype)
    sinks = torch.randn(heads) + 4
    angles = rotary_table(64, LONGEST)

    batch = Buffers(pages[0])
    cos_sin_cache = npu(angles)
    device_query = npu(query)
    device_sinks = npu(sinks)
    positions = npu(_positions(STEPS[1]))
    slots = npu([-1] * ROWS)
    new_keys = rows.Keys(positions, cos_sin_cache, npu(kv), npu(norm_weight), EPS, window, slots)
    window_table, entry_table = npu(pages)
    block_tables = [window_table]
    states = []
    scoring = []
    if ratio > 1:
        block_tables.append(entry_table)
    if is_sparse:
        block_tables.append(entry_table)
        scoring = [npu(scores), npu(index_query)]
        for width in (2048, 512):
            state_cache = npu(noise(16 + ROWS, width, dtype=dtype))
            states.append(rows.Paged(state_cache, npu(range(16, 16 + ROWS)), window_table))

    def attend() -> tuple[Tensor, Tensor, Tensor]:
        layout = keys.lay_out(
            batch.starts, batch.lengths, block_tables, ROWS, LONGEST, WINDOW, ratio
        )
        own_query = device_query.clone()  # It is normed and rotated in place.
        sink_query, *index_inputs = rows.prepare_rows(
            new_keys, layout, own_query, device_sinks, states, *scoring
        )
        topk_indices = None
        if is_sparse:
            placed_query, placed_weights = index_inputs
            topk_indices = select_entries(
                placed_query, placed_weights, window.view(-1, 64, 128), layout, TOP_K
            )
        sparse_indices = keys.list_keys(layout, topk_indices, draft_block_size)
        result = attend_to_listed(
            own_query, sink_query, window, plane.sink_keys, layout, sparse_indices
        )
        rows.inverse_rotate(positions, cos_sin_cache, layout, result)
        return result, sparse_indices, layout.kv_lens

    batch.load(STEPS[1])
    graph, (result, sparse_indices, kv_lens) = captured(attend)
    for step in STEPS:
        written = torch.full([ROWS], -1)
        for row, (request, position) in enumerate(places(step)):
            written[row] = pages[0, request, position // 16] * 16 + position % 16
            cache.flatten(0, 1)[written[row]] = end_rotated(
                normed(kv[row], norm_weight), angles[position]
            )
        batch.load(step)
        positions.copy_(_positions(step))
        slots.copy_(written)
        graph.replay()

        expected = torch.zeros(result.shape)
        for row, (request, position) in enumerate(places(step)):
            num_rows, length = step[request]
            recent_keys, entries = cache[pages[:, request]].flatten(1, 2)
            if draft_block_size:
                first, end = length - num_rows, length
            else:
                first = end = position + 1
            cos_sin = angles[position]
            picks = torch.arange(end // ratio if ratio > 1 else 0)
            if is_sparse and len(picks):
                index_keys = entries.view(-1, 128)[: len(picks)]
                num_keys = int(kv_lens[request])
                picks = (
                    sparse_indices[row, 0, :num_keys].cpu() - (num_keys - length // 4)
                ).unique()
                picks = picks[(picks >= 0) & (picks < len(index_keys))]
                yield good_picks(
                    end_rotated(index_query[row], cos_sin),
                    scores[row, -64:],
                    index_keys,
                    picks,
                    TOP_K,
                )
            seen = torch.cat([recent_keys[max(first - WINDOW, 0) : end], entries[picks]]).float()
            logits = end_rotated(normed(query[row]), cos_sin) @ seen.T * 512**-0.5
            weights = torch.cat([logits, sinks[:, None]], dim=1).softmax(dim=1)[:, :-1]
            backwards = torch.cat([cos_sin[:32], -cos_sin[32:]])
            expected[row] = end_rotated(weights @ seen, backwards)
        yield from zip(result, expected, strict=True)
    yield window, cache
    if is_sparse:
        yield torch.cat([state.cache for state in states], dim=1)[16:], scores[:, :-64]


@probe("Kernel: the compressor, groups of 128", ratio=128, size=512, width=512)
@probe("Kernel: the compressor, for the indexer", ratio=4, size=128, width=256)
@probe("Kernel: the compressor, overlapping groups of 4", ratio=4, size=512, width=1024)
def compressor(ratio: int, size: int, width: int) -> Pairs:
    step = [(4, 300), (1, 1), (2, 4), (17, 260)]
    pages = 1 + torch.randperm(4 * 75).view(4, -1).int()
    page_values = rows.PAGE_VALUES.value
    states = noise(301, page_values // width // 2, 2 * width)
    entries = noise(301, page_values // size, size)
    ape = torch.randn(ratio, width)
    norm_weight = noise(size)
    angles = rotary_table(64)
    batch = Buffers(pages)
    batch.load(step)
    result = npu(entries)
    slots = npu([16] * ROWS)
    layout = keys.lay_out(batch.starts, batch.lengths, [batch.table], ROWS, LONGEST, WINDOW, 1)
    pooling.pool(
        npu(_positions(step)),
        npu(angles),
        layout,
        ape=npu(ape),
        norm_weight=npu(norm_weight),
        eps=EPS,
        states=rows.Paged(npu(states), slots, batch.table),
        entries=rows.Paged(result, slots, batch.table),
    )
    for request, last in places(step):
        if last % ratio != ratio - 1:  # Only a group's last token makes an entry.
            continue
        groups = states[pages[request]].flatten(0, 1)[: last + 1].view(-1, ratio, 2, width).float()
        groups[:, :, 1] += ape
        tokens = groups[-1, ..., -size:]
        if width > size:  # The first halves of the group before count too.
            tokens = torch.cat([groups[-2:-1, ..., :size].flatten(0, 1), tokens])
        values, gates = tokens.unbind(1)
        entry = normed((values * gates.softmax(dim=0)).sum(0), norm_weight)
        block, place = divmod(last // ratio, entries.shape[1])
        entries[pages[request, block], place] = end_rotated(entry, angles[last + 1 - ratio])
    yield result, entries
