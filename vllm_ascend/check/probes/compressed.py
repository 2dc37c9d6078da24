"""DeepSeek-V4's operators and kernels, at its published sizes."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_ascend.attention.compressed.layer import mix_listed, select_entries
from vllm_ascend.check.probes import graphs
from vllm_ascend.check.probes.base import Pairs, noise, npu, probe
from vllm_ascend.kernels.compressed import keys, pooling, rows
from vllm_ascend.kernels.layers import hyper_connections
from vllm_ascend.kernels.layers.root_routing import route_by_roots
from vllm_ascend.ops.activation import swiglu

ROWS, LONGEST, WINDOW, TOP_K, EPS = 24, 2400, 128, 512, 1e-6
# Rows and length of each request. Some rows have no entry yet, and some more than the top-k.
STEPS = ([(4, LONGEST), (1, 1), (2, 4), (17, 260)], [(7, 130)])
ANGLES = torch.arange(LONGEST)[:, None] * torch.linspace(1, 0, 32)
TABLE = torch.cat([ANGLES.cos(), ANGLES.sin()], dim=1)


def _turned(x: Tensor, position: int, sign: int = 1) -> Tensor:
    pairs = torch.view_as_complex(x[..., -64:].float().unflatten(-1, (-1, 2)).contiguous())
    turned = torch.view_as_real(pairs * torch.polar(torch.ones(32), sign * ANGLES[position]))
    return torch.cat([x[..., :-64], turned.flatten(-2)], dim=-1)


def _normed(x: Tensor, weight: Tensor | float = 1) -> Tensor:
    return F.rms_norm(x.float(), x.shape[-1:], eps=EPS) * weight


def _places(step: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """The request and the position of each row."""
    return [(n, end - count + row) for n, (count, end) in enumerate(step) for row in range(count)]


def _lengths(step: list[tuple[int, int]]) -> list[Tensor]:
    counts, lengths = zip(*step, *[(0, 0)] * (4 - len(step)), strict=True)
    positions = [position for _, position in _places(step)] + [0] * (ROWS - sum(counts))
    starts = [0, *itertools.accumulate(counts)]
    return [torch.tensor(starts).int(), torch.tensor(lengths).int(), torch.tensor(positions)]


@probe("Compressed attention: a draft's block, fp16", ratio=1, block=17, dtype=torch.float16)
@probe("Compressed attention: all entries of 128 tokens, 64 heads", ratio=128, heads=64)
@probe("Compressed attention: the indexer's entries of 4 tokens", ratio=4)
def attention(
    ratio: int, heads: int = 8, block: int = 0, dtype: torch.dtype = torch.bfloat16
) -> Pairs:
    """In one graph. No vendor page promises small pages, or a request with fewer keys than rows."""
    pages, sparse = 1 + torch.randperm(8 * LONGEST // 16).view(2, 4, -1).int(), ratio == 4
    cache = F.pad(noise(pages.numel(), 16, 512, dtype=dtype), (0, 0, 0, 0, 1, 0))
    sink_keys = torch.zeros(len(cache), 16, 1, 64, dtype=dtype)
    sink_keys[0, 0] = 1
    shapes = (ROWS, heads, 512), (ROWS, 512), (512,), (ROWS, 2624), (ROWS, 64, 128)
    query, kv, gain, scores, scorer = given = [noise(*shape, dtype=dtype) for shape in shapes]
    sinks, given, tables = torch.randn(heads) + 4, [*map(npu, given)], [*npu(pages)]
    window, sink_keys, table, logits = map(npu, (cache, sink_keys, TABLE, sinks))
    starts, lengths, positions, slots = buffers = [*map(npu, [*_lengths(STEPS[1]), [-1] * ROWS])]
    stored = [npu(noise(16 + ROWS, width, dtype=dtype)) for width in (2048, 512) * sparse]
    states = [rows.Paged(each, npu(range(16, 16 + ROWS)), tables[0]) for each in stored]
    tables = tables[: 1 + (ratio > 1)] + tables[1:] * sparse

    def attend() -> tuple[Tensor, Tensor, Tensor]:
        layout = keys.lay_out(starts, lengths, tables, ROWS, LONGEST, WINDOW, ratio)
        own, inputs = given[0].clone(), (positions, table, *given[1:3], EPS, window, slots)
        terms, *index = rows.prepare_rows(inputs, layout, own, logits, states, *given[3:] * sparse)
        scored = window.view(-1, 64, 128)
        chosen = select_entries(index[0], index[1], scored, layout, TOP_K) if sparse else None
        listed = keys.list_keys(layout, chosen, block)
        result = mix_listed(own, terms, window, sink_keys, layout, listed)
        rows.turn_back(positions, table, layout, result)
        return result, listed, layout.kv_lens

    graph, (result, listed, kv_lens) = graphs.captured(attend)
    for step in STEPS:
        places, expected = _places(step), torch.zeros(result.shape)
        written = torch.full([ROWS], -1)
        for row, (request, position) in enumerate(places):
            written[row] = pages[0, request, position // 16] * 16 + position % 16
            cache.flatten(0, 1)[written[row]] = _turned(_normed(kv[row], gain), position)
        for buffer, values in zip(buffers, [*_lengths(step), written], strict=True):
            buffer.copy_(values)
        graph.replay()
        for row, (request, position) in enumerate(places):
            (count, length), (near, far) = step[request], cache[pages[:, request]].flatten(1, 2)
            first, end = (length - count, length) if block else (position + 1, position + 1)
            picks = torch.arange(end // ratio * (ratio > 1))
            if sparse and len(picks):
                index_keys = far.view(-1, 128)[: len(picks)].float()
                merit = (_turned(scorer[row], position) @ index_keys.T).relu()
                merit = scores[row, -64:].float() @ merit
                wanted, total = min(len(picks), TOP_K), int(kv_lens[request])
                least = merit.topk(wanted).values[-1] - 0.01 * merit.abs().max()  # For rounding.
                picks = (listed[row, 0, :total].cpu() - (total - length // 4)).unique()
                picks = picks[(picks >= 0) & (picks < len(merit))]
                yield (merit[picks] >= least).sum(), wanted
            seen = torch.cat([near[max(first - WINDOW, 0) : end], far[picks]]).float()
            weights = _turned(_normed(query[row]), position) @ seen.T * 512**-0.5
            weights = torch.cat([weights, sinks[:, None]], dim=1).softmax(dim=1)[:, :-1]
            expected[row] = _turned(weights @ seen, position, sign=-1)
        yield from zip(result, expected, strict=True)
    yield window, cache
    if sparse:
        yield torch.cat(stored, dim=1)[16:], scores[:, :-64]


@probe("Kernel: the compressor, groups of 128", ratio=128, size=512, width=512)
@probe("Kernel: the compressor, for the indexer", ratio=4, size=128, width=256)
@probe("Kernel: the compressor, overlapping groups of 4", ratio=4, size=512, width=1024)
def compressor(ratio: int, size: int, width: int) -> Pairs:
    step = [(4, 300), (1, 1), (2, 4), (17, 260)]
    starts, lengths, positions = map(npu, _lengths(step))
    pages, page = 1 + torch.randperm(4 * 75).view(4, -1).int(), rows.NULL_BLOCK.value
    states, entries = noise(301, page // width // 2, 2 * width), noise(301, page // size, size)
    bias, gain, table, result = torch.randn(ratio, width), noise(size), npu(pages), npu(entries)
    layout = keys.lay_out(starts, lengths, [table], ROWS, LONGEST, WINDOW, 1)
    caches = (rows.Paged(each, npu([16] * ROWS), table) for each in (npu(states), result))
    pooling.pool(positions, npu(TABLE), layout, npu(bias), npu(gain), EPS, *caches)
    for request, last in (place for place in _places(step) if place[1] % ratio == ratio - 1):
        groups = states[pages[request]].flatten(0, 1)[: last + 1].view(-1, ratio, 2, width).float()
        groups[:, :, 1] += bias
        earlier = groups[-2:-1, ..., :size].flatten(0, 1)[: ratio * (width > size)]
        values, gates = torch.cat([earlier, groups[-1, ..., -size:]]).unbind(1)
        entry = _turned(_normed((values * gates.softmax(dim=0)).sum(0), gain), last + 1 - ratio)
        block, place = divmod(last // ratio, entries.shape[1])
        entries[pages[request, block], place] = entry
    yield result, entries


@probe("Kernel: hyper-connections, with 20 Sinkhorn rounds")
def streams() -> Pairs:
    given = noise(67, 4, 4096), torch.randn(24, 67), torch.rand(3) + 0.5, torch.randn(24)
    (before, mixes, scale, base), block = map(npu, given), noise(67, 4096)
    collapsed, norms = hyper_connections.collapse(before, mixes, scale, base, EPS, EPS)
    hyper_connections.balance(mixes, scale, base, norms, EPS, 2.0, 20)
    x, scales = given[0].float(), given[2].repeat_interleave(torch.tensor([4, 4, 16]))
    logits = given[1].T * x.square().mean((1, 2))[:, None].rsqrt() * scales + given[3]
    gates, matrix = logits[:, :8, None].sigmoid(), logits[:, 8:].view(-1, 4, 4).exp()
    for dim in (2, 1) * 20:
        matrix /= matrix.sum(dim, keepdim=True)
    yield collapsed, (gates[:, :4] * x).sum(1)
    yield mixes[8:], matrix.flatten(1).T
    after = hyper_connections.expand(npu(block), before, mixes)
    yield after, 2 * gates[:, 4:] * block[:, None] + matrix.mT @ x


@probe("Kernel: DeepSeek-V4's routing, by score and by token")
def routing() -> Pairs:
    logits, bias = torch.randn(67, 256) * 4 - 4, torch.randn(256)
    scores, fixed = F.softplus(logits).sqrt(), torch.rand(67, 256).topk(6).indices
    best = (scores + bias).topk(6).indices
    for ids, offsets, table in ((best, npu(bias), None), (fixed, None, npu(fixed.int()))):
        weights, chosen = route_by_roots(npu(logits), 6, 1.5, offsets, table, None)
        yield chosen, ids
        yield weights, 1.5 * F.normalize(scores.gather(1, ids), p=1)


@probe("Clamped SwiGLU")
def clamped_swiglu() -> Pairs:
    x = 8 * noise(67, 4096)
    gate, up = x.float().chunk(2, dim=1)
    yield swiglu(npu(x), limit=10), F.silu(gate.clamp(max=10)) * up.clamp(-10, 10)
