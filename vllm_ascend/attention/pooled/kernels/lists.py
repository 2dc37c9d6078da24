"""A step as the two operators take it, and the rows of the cache that each token attends to."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from vllm_ascend.attention.latent.phases import PHASES, TILE, fill, phase_lengths, row_by_phase
from vllm_ascend.attention.pooled.kernels.places import (
    BLOCK_SIZE,
    GROUP_SIZE,
    GROUPS,
    INDEX_ROWS,
    INDEX_SIZE,
    LATENT_SIZE,
)
from vllm_ascend.kernels.layers.tiling import token_grid

GROUPS_SHIFT = tl.constexpr(GROUPS.value.bit_length() - 1)


@triton.jit
def _load_request(query_start_loc_ptr, seq_lens_ptr, request, max_seq_len):
    """Its first token, its tokens, and those before. Only dummy requests are clamped."""
    query_start = tl.load(query_start_loc_ptr + request)
    query_len = tl.load(query_start_loc_ptr + request + 1) - query_start
    seq_len = tl.minimum(tl.load(seq_lens_ptr + request), max_seq_len)
    return query_start, query_len, tl.maximum(seq_len - query_len, 0)


@triton.jit(
    do_not_specialize=[
        "query_start_loc_ptr",
        "seq_lens_ptr",
        "block_table_ptr",
        "block_table_stride",
        "phase_block_table_stride",
        "num_reqs",
        "num_tokens",
        "max_seq_len",
    ]
)
def pooled_layout_kernel(
    query_start_loc_ptr,
    seq_lens_ptr,
    block_table_ptr,
    block_table_stride,
    token_to_req_ptr,
    query_ends_ptr,
    kv_lens_ptr,
    phase_query_ends_ptr,
    phase_kv_lens_ptr,
    phase_block_table_ptr,
    phase_block_table_stride,
    num_reqs,
    num_tokens,
    max_seq_len,
    KV_HEADS: tl.constexpr,
    PAGE_ROWS: tl.constexpr,
    ROWS_BEFORE_KEYS: tl.constexpr,
):
    INDEX_PAGE_ROWS: tl.constexpr = GROUPS * INDEX_SIZE // LATENT_SIZE
    for request in range(tl.program_id(0), num_reqs, tl.num_programs(0)):
        query_start, query_len, context_len = _load_request(
            query_start_loc_ptr, seq_lens_ptr, request, max_seq_len
        )
        query_end = query_start + query_len
        fill(token_to_req_ptr, query_start, query_end, request)
        if request == num_reqs - 1:
            fill(token_to_req_ptr, query_end, num_tokens, -1)
        seq_len = tl.minimum(context_len + query_len, max_seq_len)
        num_pages = tl.cdiv(seq_len, BLOCK_SIZE)
        tl.store(query_ends_ptr + request, query_end * KV_HEADS)
        tl.store(kv_lens_ptr + request, num_pages * PAGE_ROWS)
        for phase in range(PHASES):
            phase_request = request * PHASES + phase
            phase_end, kv_len = phase_lengths(context_len, query_len, phase)
            kv_len = tl.minimum(kv_len, seq_len // GROUP_SIZE)
            tl.store(phase_query_ends_ptr + phase_request, query_start + phase_end)
            tl.store(phase_kv_lens_ptr + phase_request, kv_len)
            count = tl.cdiv(kv_len, GROUPS)
            for start in range(0, count, TILE):
                lanes = start + tl.arange(0, TILE)
                pages_ptr = block_table_ptr + request * block_table_stride
                pages = tl.load(pages_ptr + lanes, mask=lanes < count, other=0)
                pages *= (ROWS_BEFORE_KEYS + INDEX_ROWS) // INDEX_PAGE_ROWS
                tl.store(
                    phase_block_table_ptr + phase_request * phase_block_table_stride + lanes,
                    pages + ROWS_BEFORE_KEYS // INDEX_PAGE_ROWS,
                    mask=lanes < count,
                )


@triton.jit(do_not_specialize=["query_start_loc_ptr", "seq_lens_ptr", "num_tokens", "max_seq_len"])
def list_groups_kernel(
    query_start_loc_ptr,
    seq_lens_ptr,
    token_to_req_ptr,
    topk_indices_ptr,
    sparse_indices_ptr,
    num_tokens,
    max_seq_len,
    TOP_K: tl.constexpr,
    KV_HEADS: tl.constexpr,
    PAGE_ROWS: tl.constexpr,
):
    OTHER_ROWS: tl.constexpr = PAGE_ROWS - BLOCK_SIZE * KV_HEADS
    WIDTH: tl.constexpr = (TOP_K + 1) * GROUP_SIZE - 1
    for item in range(tl.program_id(0), num_tokens * KV_HEADS, tl.num_programs(0)):
        token, head = item // KV_HEADS, item % KV_HEADS
        request = tl.load(token_to_req_ptr + token)
        if request >= 0:
            query_start, _, context_len = _load_request(
                query_start_loc_ptr, seq_lens_ptr, request, max_seq_len
            )
            end = tl.minimum(context_len + token - query_start + 1, max_seq_len)
            list_ptr = sparse_indices_ptr + tl.cast(item, tl.int64) * WIDTH
            num_open = end % GROUP_SIZE
            members = tl.arange(0, 2 * GROUP_SIZE)  # A core writes 32 bytes at a time.
            first_open = (end - num_open) * KV_HEADS + end // BLOCK_SIZE * OTHER_ROWS
            open_rows = first_open + head + members * KV_HEADS
            tl.store(list_ptr + members, open_rows, mask=members < num_open)

            num_groups = tl.minimum(end // GROUP_SIZE, TOP_K)
            count = num_groups * GROUP_SIZE
            topk_ptr = topk_indices_ptr + row_by_phase(query_start_loc_ptr, request, token) * TOP_K
            for start in range(0, num_groups, TILE):
                lanes = start + tl.arange(0, TILE)
                groups = tl.load(topk_ptr + lanes, mask=lanes < num_groups, other=0)
                groups = tl.maximum(groups, 0)  # A clamped dummy request has too few.
                rows = groups * (GROUP_SIZE * KV_HEADS) + (groups >> GROUPS_SHIFT) * OTHER_ROWS
                rows += head
                # A group's rows stay together, since the operator copies them in pairs.
                even_rows = tl.interleave(rows, rows + 2 * KV_HEADS)
                rows = tl.interleave(even_rows, even_rows + KV_HEADS)
                places = start * GROUP_SIZE + tl.arange(0, TILE * GROUP_SIZE)
                tl.store(list_ptr + num_open + places, rows, mask=places < count)
            fill(list_ptr, num_open + count, WIDTH, -1)


class Layout(NamedTuple):
    """One step, for all layers that share a block table."""

    query_start_loc: Tensor
    seq_lens: Tensor
    max_seq_len: int
    num_kv_heads: int
    page_rows: int  # Of the sparse operator's pages.
    heads_before_keys: int  # The KV heads whose latents lie in the pooled keys' page.
    token_to_req: Tensor  # Padding has -1.
    # The sparse operator's batch, in which a token has a row for each KV head.
    query_ends: Tensor
    kv_lens: Tensor
    block_table: Tensor
    # The indexer's batch, with a request for each phase.
    phase_query_ends: Tensor
    phase_kv_lens: Tensor
    phase_block_table: Tensor


def lay_out(
    query_start_loc: Tensor,
    seq_lens: Tensor,
    block_table: Tensor,
    phase_block_table: Tensor,
    num_tokens: int,
    num_kv_heads: int,
    shares_pages: bool = True,
) -> Layout:
    """It fills as many rows of `phase_block_table` as the requests have phases.

    Without `shares_pages`, the latents lie in one cache, and the pooled keys and ring in another.
    """
    num_reqs = len(seq_lens)
    num_phases = num_reqs * PHASES.value
    new = query_start_loc.new_empty
    layout = Layout(
        query_start_loc=query_start_loc,
        seq_lens=seq_lens,
        max_seq_len=min(block_table.shape[1], phase_block_table.shape[1]) * BLOCK_SIZE.value,
        num_kv_heads=num_kv_heads,
        page_rows=BLOCK_SIZE.value * num_kv_heads + (INDEX_ROWS.value if shares_pages else 0),
        heads_before_keys=num_kv_heads if shares_pages else 0,
        token_to_req=new(num_tokens),
        query_ends=new(num_reqs),
        kv_lens=new(num_reqs),
        block_table=block_table,
        phase_query_ends=new(num_phases),
        phase_kv_lens=new(num_phases),
        phase_block_table=phase_block_table[:num_phases],
    )
    pooled_layout_kernel[token_grid(num_reqs)](
        query_start_loc_ptr=query_start_loc,
        seq_lens_ptr=seq_lens,
        block_table_ptr=block_table,
        block_table_stride=block_table.stride(0),
        token_to_req_ptr=layout.token_to_req,
        query_ends_ptr=layout.query_ends,
        kv_lens_ptr=layout.kv_lens,
        phase_query_ends_ptr=layout.phase_query_ends,
        phase_kv_lens_ptr=layout.phase_kv_lens,
        phase_block_table_ptr=phase_block_table,
        phase_block_table_stride=phase_block_table.stride(0),
        num_reqs=num_reqs,
        num_tokens=num_tokens,
        max_seq_len=layout.max_seq_len,
        KV_HEADS=num_kv_heads,
        PAGE_ROWS=layout.page_rows,
        ROWS_BEFORE_KEYS=BLOCK_SIZE.value * layout.heads_before_keys,
    )
    return layout


def list_width(top_k: int) -> int:
    """The tokens of the best groups, and of the unfinished one."""
    return (top_k + 1) * GROUP_SIZE.value - 1


def list_groups(layout: Layout, topk_indices: Tensor) -> Tensor:
    """The operator's `sparse_indices`, from the groups that the indexer has picked."""
    num_tokens, _, top_k = topk_indices.shape
    num_rows = num_tokens * layout.num_kv_heads
    sparse_indices = topk_indices.new_empty(num_rows, 1, list_width(top_k))
    list_groups_kernel[token_grid(num_rows)](
        query_start_loc_ptr=layout.query_start_loc,
        seq_lens_ptr=layout.seq_lens,
        token_to_req_ptr=layout.token_to_req,
        topk_indices_ptr=topk_indices,
        sparse_indices_ptr=sparse_indices,
        num_tokens=num_tokens,
        max_seq_len=layout.max_seq_len,
        TOP_K=top_k,
        KV_HEADS=layout.num_kv_heads,
        PAGE_ROWS=layout.page_rows,
    )
    return sparse_indices
