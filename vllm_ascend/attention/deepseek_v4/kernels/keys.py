"""Which keys each token attends to, in the sparse operator's terms.

The operator takes one block table. So a request gets a short one of its own: the null block, whose
first key is the sink, then the pages of its window, then those of its compressed entries.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from vllm_ascend.attention.latent.phases import PHASES, TILE, fill, phase_lengths, row_by_phase
from vllm_ascend.kernels.layers.tiling import token_grid

BLOCK_SIZE = tl.constexpr(16)  # Keys in a page. It is the operator's smallest.
INDEX_BLOCK_SIZE = tl.constexpr(64)  # The indexer's keys are a quarter as wide.


@triton.jit
def _load_request(query_start_loc_ptr, seq_lens_ptr, request, max_seq_len, WINDOW: tl.constexpr):
    """Its first token, its lengths, and its window's pages. Only dummy requests are clamped."""
    query_start = tl.load(query_start_loc_ptr + request)
    query_len = tl.load(query_start_loc_ptr + request + 1) - query_start
    seq_len = tl.maximum(tl.minimum(tl.load(seq_lens_ptr + request), max_seq_len), query_len)
    first_page = tl.maximum(seq_len - query_len - WINDOW, 0) // BLOCK_SIZE
    window_pages = (seq_len + BLOCK_SIZE - 1) // BLOCK_SIZE - first_page
    return query_start, query_len, seq_len, first_page, window_pages


@triton.jit
def _copy_pages(source_ptr, available, target_ptr, count):
    for start in range(0, count, TILE):
        lanes = start + tl.arange(0, TILE)
        pages = tl.load(source_ptr + lanes, mask=lanes < tl.minimum(available, count), other=0)
        tl.store(target_ptr + lanes, pages, mask=lanes < count)


@triton.jit(
    do_not_specialize=[
        "query_start_loc_ptr",
        "seq_lens_ptr",
        "num_reqs",
        "num_tokens",
        "max_seq_len",
        "block_table_stride",
        "phase_block_table_stride",
        "swa_block_table_stride",
        "entry_block_table_stride",
        "index_block_table_stride",
    ]
)
def layout_kernel(
    query_start_loc_ptr,
    seq_lens_ptr,
    token_to_req_ptr,
    block_table_ptr,
    kv_lens_ptr,
    phase_block_table_ptr,
    phase_query_ends_ptr,
    phase_kv_lens_ptr,
    swa_block_table_ptr,
    swa_block_table_stride,
    entry_block_table_ptr,
    entry_block_table_stride,
    index_block_table_ptr,
    index_block_table_stride,
    num_reqs,
    num_tokens,
    max_seq_len,
    block_table_stride,
    phase_block_table_stride,
    WINDOW: tl.constexpr,
    COMPRESS_RATIO: tl.constexpr,
):
    for request in range(tl.program_id(0), num_reqs, tl.num_programs(0)):
        query_start, query_len, seq_len, first_page, window_pages = _load_request(
            query_start_loc_ptr, seq_lens_ptr, request, max_seq_len, WINDOW
        )
        fill(token_to_req_ptr, query_start, query_start + query_len, request)
        if request == num_reqs - 1:
            fill(token_to_req_ptr, query_start + query_len, num_tokens, -1)
        pages_ptr = block_table_ptr + request * block_table_stride
        kv_len = (1 + window_pages) * BLOCK_SIZE
        tl.store(pages_ptr, 0)
        source_ptr = swa_block_table_ptr + request * swa_block_table_stride + first_page
        _copy_pages(source_ptr, swa_block_table_stride - first_page, pages_ptr + 1, window_pages)
        if entry_block_table_ptr is not None:
            kv_len += seq_len // COMPRESS_RATIO
            source_ptr = entry_block_table_ptr + request * entry_block_table_stride
            count = tl.cdiv(seq_len // COMPRESS_RATIO, BLOCK_SIZE)
            _copy_pages(source_ptr, entry_block_table_stride, pages_ptr + 1 + window_pages, count)
        tl.store(kv_lens_ptr + request, kv_len)
        if index_block_table_ptr is not None:
            for phase in range(PHASES):
                phase_request = request * PHASES + phase
                phase_end, phase_kv_len = phase_lengths(seq_len - query_len, query_len, phase)
                tl.store(phase_query_ends_ptr + phase_request, query_start + phase_end)
                tl.store(phase_kv_lens_ptr + phase_request, phase_kv_len)
                _copy_pages(
                    source_ptr=index_block_table_ptr + request * index_block_table_stride,
                    available=index_block_table_stride,
                    target_ptr=phase_block_table_ptr + phase_request * phase_block_table_stride,
                    count=tl.cdiv(phase_kv_len, INDEX_BLOCK_SIZE),
                )


@triton.jit(
    do_not_specialize=[
        "query_start_loc_ptr",
        "seq_lens_ptr",
        "num_tokens",
        "max_seq_len",
        "sparse_indices_stride",
    ]
)
def list_keys_kernel(
    query_start_loc_ptr,
    seq_lens_ptr,
    token_to_req_ptr,
    kv_lens_ptr,
    topk_indices_ptr,
    sparse_indices_ptr,
    num_tokens,
    max_seq_len,
    sparse_indices_stride,
    WINDOW: tl.constexpr,
    COMPRESS_RATIO: tl.constexpr,
    TOP_K: tl.constexpr,
    CAUSAL: tl.constexpr,
):
    for token in range(tl.program_id(0), num_tokens, tl.num_programs(0)):
        request = tl.load(token_to_req_ptr + token)
        if request >= 0:
            query_start, query_len, seq_len, first_page, window_pages = _load_request(
                query_start_loc_ptr, seq_lens_ptr, request, max_seq_len, WINDOW
            )
            if CAUSAL:
                end = seq_len - query_len + token - query_start + 1
                first = tl.maximum(end - WINDOW, 0)
            else:
                end = seq_len
                first = tl.maximum(seq_len - query_len - WINDOW, 0)
            list_ptr = sparse_indices_ptr + tl.cast(token, tl.int64) * sparse_indices_stride
            count = tl.minimum(1 + end - first, sparse_indices_stride)
            for start in range(0, count, TILE):
                lanes = start + tl.arange(0, TILE)
                # The first lane lists key 0, which is the sink.
                keys = (lanes + (first - 1 + (1 - first_page) * BLOCK_SIZE)) * tl.minimum(lanes, 1)
                tl.store(list_ptr + lanes, keys, mask=lanes < count)
            if COMPRESS_RATIO > 1:
                num_entries = end // COMPRESS_RATIO
                if topk_indices_ptr is not None:
                    num_entries = tl.minimum(num_entries, TOP_K)
                    topk_row = row_by_phase(query_start_loc_ptr, request, token)
                    topk_ptr = topk_indices_ptr + topk_row * TOP_K
                for start in range(0, num_entries, TILE):
                    lanes = start + tl.arange(0, TILE)
                    entries = lanes
                    if topk_indices_ptr is not None:
                        entries = tl.load(topk_ptr + lanes, mask=lanes < num_entries, other=0)
                    tl.store(
                        list_ptr + count + lanes,
                        entries + (1 + window_pages) * BLOCK_SIZE,
                        mask=lanes < num_entries,
                    )
                count += num_entries
            # The operator reads no more of a list than the request has keys (its arch22 kernel).
            list_end = tl.minimum(sparse_indices_stride, tl.load(kv_lens_ptr + request))
            fill(list_ptr, count, list_end, -1)


class Layout(NamedTuple):
    """One step, for all layers of a kind."""

    query_start_loc: Tensor
    seq_lens: Tensor
    max_seq_len: int
    sliding_window: int
    compress_ratio: int
    token_to_req: Tensor  # Padding has -1.
    # The sparse operator's batch.
    block_table: Tensor
    kv_lens: Tensor
    # The indexer's batch, with a request for each phase. See `row_by_phase`.
    phase_block_table: Tensor
    phase_query_ends: Tensor
    phase_kv_lens: Tensor


def lay_out(
    query_start_loc: Tensor,
    seq_lens: Tensor,
    block_tables: list[Tensor],
    num_tokens: int,
    max_seq_len: int,
    sliding_window: int,
    compress_ratio: int,
) -> Layout:
    """`block_tables` are vLLM's: the window's, then any entries', then any indexer's."""
    swa_block_table = block_tables[0]
    entry_block_table = block_tables[1] if len(block_tables) > 1 else None
    index_block_table = block_tables[2] if len(block_tables) > 2 else None
    num_reqs = len(seq_lens)
    max_seq_len = max(max_seq_len, num_tokens)
    num_entries = 0 if entry_block_table is None else max_seq_len // compress_ratio
    num_phases = 0 if index_block_table is None else num_reqs * PHASES.value
    max_pages = 4 + (sliding_window + num_tokens + num_entries) // BLOCK_SIZE.value
    max_index_pages = 1 + num_entries // INDEX_BLOCK_SIZE.value
    layout = Layout(
        query_start_loc=query_start_loc,
        seq_lens=seq_lens,
        max_seq_len=max_seq_len,
        sliding_window=sliding_window,
        compress_ratio=compress_ratio,
        token_to_req=query_start_loc.new_empty(num_tokens),
        block_table=query_start_loc.new_empty(num_reqs, max_pages),
        kv_lens=query_start_loc.new_empty(num_reqs),
        phase_block_table=query_start_loc.new_empty(num_phases, max_index_pages),
        phase_query_ends=query_start_loc.new_empty(num_phases),
        phase_kv_lens=query_start_loc.new_empty(num_phases),
    )
    layout_kernel[token_grid(num_reqs)](
        query_start_loc_ptr=query_start_loc,
        seq_lens_ptr=seq_lens,
        token_to_req_ptr=layout.token_to_req,
        block_table_ptr=layout.block_table,
        kv_lens_ptr=layout.kv_lens,
        phase_block_table_ptr=layout.phase_block_table if num_phases else None,
        phase_query_ends_ptr=layout.phase_query_ends if num_phases else None,
        phase_kv_lens_ptr=layout.phase_kv_lens if num_phases else None,
        swa_block_table_ptr=swa_block_table,
        swa_block_table_stride=swa_block_table.stride(0),
        entry_block_table_ptr=entry_block_table,
        entry_block_table_stride=0 if entry_block_table is None else entry_block_table.stride(0),
        index_block_table_ptr=index_block_table,
        index_block_table_stride=0 if index_block_table is None else index_block_table.stride(0),
        num_reqs=num_reqs,
        num_tokens=num_tokens,
        max_seq_len=max_seq_len,
        block_table_stride=max_pages,
        phase_block_table_stride=max_index_pages,
        WINDOW=sliding_window,
        COMPRESS_RATIO=compress_ratio,
    )
    return layout


def list_keys(
    layout: Layout, topk_indices: Tensor | None = None, draft_block_size: int = 0
) -> Tensor:
    """The operator's `sparse_indices`: the sink, the window, and the top entries or all.

    The tokens of a draft's block all see each other, and the window before the first.
    """
    num_tokens = len(layout.token_to_req)
    top_k = 0 if topk_indices is None else topk_indices.shape[-1]
    max_entries = top_k
    if not top_k and layout.compress_ratio > 1:
        max_entries = layout.max_seq_len // layout.compress_ratio
    max_keys = 1 + layout.sliding_window + draft_block_size + max_entries
    sparse_indices = layout.query_start_loc.new_empty(num_tokens, 1, max_keys)
    list_keys_kernel[token_grid(num_tokens)](
        query_start_loc_ptr=layout.query_start_loc,
        seq_lens_ptr=layout.seq_lens,
        token_to_req_ptr=layout.token_to_req,
        kv_lens_ptr=layout.kv_lens,
        topk_indices_ptr=topk_indices,
        sparse_indices_ptr=sparse_indices,
        num_tokens=num_tokens,
        max_seq_len=layout.max_seq_len,
        sparse_indices_stride=max_keys,
        WINDOW=layout.sliding_window,
        COMPRESS_RATIO=layout.compress_ratio,
        TOP_K=top_k,
        CAUSAL=not draft_block_size,
    )
    return sparse_indices
