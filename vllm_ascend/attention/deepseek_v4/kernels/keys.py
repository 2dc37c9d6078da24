"""Which keys each row attends to, in the sparse operator's terms.

The operator takes one block table. So a request gets a short one of its own: the null block, whose
first key is the sink, then the pages of its window, then those of its compressed entries.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from vllm_ascend.kernels.layers.tiling import token_grid

PAGE = tl.constexpr(16)  # Keys. It is the operator's smallest.
INDEX_PAGE = tl.constexpr(64)  # The indexer's keys are a quarter as wide.
PHASES = tl.constexpr(4)  # Tokens in an entry that the indexer scores.
TILE = tl.constexpr(256)


@triton.jit
def _span(starts, lengths, request, reach, WINDOW: tl.constexpr):
    """First row, rows, length, and the window's first page and pages. Only dummies are clamped."""
    start = tl.load(starts + request)
    rows = tl.load(starts + request + 1) - start
    length = tl.maximum(tl.minimum(tl.load(lengths + request), reach), rows)
    page = tl.maximum(length - rows - WINDOW, 0) // PAGE
    return start, rows, length, page, (length + PAGE - 1) // PAGE - page


@triton.jit
def _phase_start(rows, phase):
    return phase * (rows // PHASES) + tl.minimum(phase, rows % PHASES)


@triton.jit
def place_by_phase(starts, request, row):
    """The indexer lets each row see one key more than the last, as every fourth row here does.

    So it is given a request's rows as four requests.
    """
    start = tl.load(starts + request)
    rows = tl.load(starts + request + 1) - start
    index = row - start
    return (start + _phase_start(rows, index % PHASES) + index // PHASES).to(tl.int64)


@triton.jit
def _copy_pages(source, available, target, count):
    for first in range(0, count, TILE):
        lanes = first + tl.arange(0, TILE)
        pages = tl.load(source + lanes, mask=lanes < tl.minimum(available, count), other=0)
        tl.store(target + lanes, pages, mask=lanes < count)


@triton.jit
def _fill(target, first, end, value):
    for start in range(first, end, TILE):
        lanes = start + tl.arange(0, TILE)
        tl.store(target + lanes, tl.zeros((TILE,), tl.int32) + value, mask=lanes < end)


@triton.jit(
    do_not_specialize=[
        "starts",
        "lengths",
        "num_requests",
        "num_rows",
        "reach",
        "width",
        "phase_width",
        "window_width",
        "entry_width",
        "index_width",
    ]
)
def layout_kernel(
    starts,
    lengths,
    requests,
    table,
    kv_lens,
    phase_table,
    phase_ends,
    phase_lens,
    window_table,
    window_width,
    entry_table,
    entry_width,
    index_table,
    index_width,
    num_requests,
    num_rows,
    reach,
    width,
    phase_width,
    WINDOW: tl.constexpr,
    RATIO: tl.constexpr,
):
    for request in range(tl.program_id(0), num_requests, tl.num_programs(0)):
        start, rows, length, page, pages = _span(starts, lengths, request, reach, WINDOW)
        _fill(requests, start, start + rows, request)
        if request == num_requests - 1:
            _fill(requests, start + rows, num_rows, -1)
        own = table + request * width
        keys = (1 + pages) * PAGE
        tl.store(own, 0)
        source = window_table + request * window_width + page
        _copy_pages(source, window_width - page, own + 1, pages)
        if entry_table is not None:
            keys += length // RATIO
            source = entry_table + request * entry_width
            count = tl.cdiv(length // RATIO, PAGE)
            _copy_pages(source, entry_width, own + 1 + pages, count)
        tl.store(kv_lens + request, keys)
        if index_table is not None:
            for phase in range(PHASES):
                part = request * PHASES + phase
                end = _phase_start(rows, phase + 1)
                members = end - _phase_start(rows, phase)
                seen = (length - rows + phase + 1) // PHASES + members - 1
                seen = tl.where(members > 0, seen, 0)
                tl.store(phase_ends + part, start + end)
                tl.store(phase_lens + part, seen)
                source = index_table + request * index_width
                target = phase_table + part * phase_width
                _copy_pages(source, index_width, target, tl.cdiv(seen, INDEX_PAGE))


@triton.jit(do_not_specialize=["starts", "lengths", "num_rows", "reach", "width"])
def list_keys_kernel(
    starts,
    lengths,
    requests,
    kv_lens,
    selected,
    listed,
    num_rows,
    reach,
    width,
    WINDOW: tl.constexpr,
    RATIO: tl.constexpr,
    TOP_K: tl.constexpr,
    CAUSAL: tl.constexpr,
):
    for row in range(tl.program_id(0), num_rows, tl.num_programs(0)):
        request = tl.load(requests + row)
        if request >= 0:
            start, rows, length, page, pages = _span(starts, lengths, request, reach, WINDOW)
            if CAUSAL:
                end = length - rows + row - start + 1
                first = tl.maximum(end - WINDOW, 0)
            else:
                end = length
                first = tl.maximum(length - rows - WINDOW, 0)
            own = listed + tl.cast(row, tl.int64) * width
            count = tl.minimum(1 + end - first, width)
            for tile in range(0, count, TILE):
                lanes = tile + tl.arange(0, TILE)
                keys = (lanes + (first - 1 + (1 - page) * PAGE)) * tl.minimum(lanes, 1)
                tl.store(own + lanes, keys, mask=lanes < count)
            if RATIO > 1:
                entries = end // RATIO
                if selected is not None:
                    entries = tl.minimum(entries, TOP_K)
                    chosen = selected + place_by_phase(starts, request, row) * TOP_K
                for tile in range(0, entries, TILE):
                    lanes = tile + tl.arange(0, TILE)
                    keys = lanes
                    if selected is not None:
                        keys = tl.load(chosen + lanes, mask=lanes < entries, other=0)
                    tl.store(own + count + lanes, keys + (1 + pages) * PAGE, mask=lanes < entries)
                count += entries
            # The operator reads no more of a list than the request has keys (its arch22 kernel).
            _fill(own, count, tl.minimum(width, tl.load(kv_lens + request)), -1)


class Layout(NamedTuple):
    """One step, for all layers of a kind."""

    starts: Tensor
    lengths: Tensor
    reach: int  # No request is longer.
    window: int
    ratio: int
    requests: Tensor  # Of each row. Padding has -1.
    table: Tensor
    kv_lens: Tensor
    phase_table: Tensor
    phase_ends: Tensor
    phase_lens: Tensor


def lay_out(
    starts: Tensor,
    lengths: Tensor,
    block_tables: list[Tensor],
    rows: int,
    max_seq_len: int,
    window: int,
    ratio: int,
) -> Layout:
    """`block_tables` are vLLM's: the window's, then any entries', then any indexer's."""
    window_table = block_tables[0]
    entry_table = block_tables[1] if len(block_tables) > 1 else None
    index_table = block_tables[2] if len(block_tables) > 2 else None
    num_requests = len(lengths)
    reach = max(max_seq_len, rows)
    num_entries = 0 if entry_table is None else reach // ratio
    num_phases = 0 if index_table is None else num_requests * PHASES.value
    width = 4 + (window + rows + num_entries) // PAGE.value
    phase_width = 1 + num_entries // INDEX_PAGE.value
    layout = Layout(
        starts=starts,
        lengths=lengths,
        reach=reach,
        window=window,
        ratio=ratio,
        requests=starts.new_empty(rows),
        table=starts.new_empty(num_requests, width),
        kv_lens=starts.new_empty(num_requests),
        phase_table=starts.new_empty(num_phases, phase_width),
        phase_ends=starts.new_empty(num_phases),
        phase_lens=starts.new_empty(num_phases),
    )
    layout_kernel[token_grid(num_requests)](
        starts,
        lengths,
        layout.requests,
        layout.table,
        layout.kv_lens,
        layout.phase_table if num_phases else None,
        layout.phase_ends if num_phases else None,
        layout.phase_lens if num_phases else None,
        window_table,
        window_table.stride(0),
        entry_table,
        0 if entry_table is None else entry_table.stride(0),
        index_table,
        0 if index_table is None else index_table.stride(0),
        num_requests,
        rows,
        reach,
        width,
        phase_width,
        WINDOW=window,
        RATIO=ratio,
    )
    return layout


def list_keys(layout: Layout, selected: Tensor | None = None, block: int = 0) -> Tensor:
    """The sink, the window, and the `selected` entries or all.

    The rows of a draft's `block` all see each other, and the window before the first.
    """
    rows = len(layout.requests)
    top_k = 0 if selected is None else selected.shape[-1]
    entries = top_k
    if not top_k and layout.ratio > 1:
        entries = layout.reach // layout.ratio
    listed = layout.starts.new_empty(rows, 1, 1 + layout.window + block + entries)
    list_keys_kernel[token_grid(rows)](
        layout.starts,
        layout.lengths,
        layout.requests,
        layout.kv_lens,
        selected,
        listed,
        rows,
        layout.reach,
        listed.shape[-1],
        WINDOW=layout.window,
        RATIO=layout.ratio,
        TOP_K=top_k,
        CAUSAL=not block,
    )
    return listed
