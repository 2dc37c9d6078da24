"""Finds each token's n-gram, and the rows of the table that it hashes to.

The hash is 64-bit, which only a core's scalar unit computes. Each row is a transfer of its own
anyway.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vllm_ascend.attention.ngram.kind import MAX_NGRAM_SIZE
from vllm_ascend.kernels.layers.tiling import first_item, token_grid

FIELDS = tl.constexpr(MAX_NGRAM_SIZE)
SCALED_COLUMNS = tl.constexpr(32)  # Those of an int8 row that share a scale.


@triton.jit(
    do_not_specialize=[
        "input_ids_ptr",
        "query_start_loc_ptr",
        "idx_mapping_ptr",
        "all_token_ids_stride",
        "num_reqs",
        "eos_token_id",
    ]
)
def ngrams_kernel(
    ngrams_ptr,
    input_ids_ptr,
    query_start_loc_ptr,
    idx_mapping_ptr,
    num_computed_tokens_ptr,
    all_token_ids_ptr,
    all_token_ids_stride,
    num_reqs,
    eos_token_id,
    NGRAM_SIZE: tl.constexpr,
):
    for request in range(num_reqs):
        query_start = tl.load(query_start_loc_ptr + request)
        query_len = tl.load(query_start_loc_ptr + request + 1) - query_start
        for index in range(first_item(query_start), query_len, tl.num_programs(0)):
            slot = tl.load(idx_mapping_ptr + request).to(tl.int64)
            context_len = tl.load(num_computed_tokens_ptr + slot)
            context_end_ptr = all_token_ids_ptr + slot * all_token_ids_stride + context_len
            token = query_start + index
            ngram_ptr = ngrams_ptr + token * FIELDS
            tl.store(ngram_ptr, tl.load(input_ids_ptr + token))
            earlier = tl.full((), -1, tl.int32)
            for back in tl.static_range(1, NGRAM_SIZE):
                # What lies before the text's start, or before an end of text, counts as that end.
                if (earlier == eos_token_id) | (context_len + index < back):
                    earlier = eos_token_id
                elif index >= back:
                    earlier = tl.load(input_ids_ptr + token - back).to(tl.int32)
                else:
                    earlier = tl.load(context_end_ptr + (index - back)).to(tl.int32)
                tl.store(ngram_ptr + back, earlier)


@triton.jit(do_not_specialize=["ngrams_ptr", "num_tokens", "first_row", "num_rows"])
def look_up_ngrams_kernel(
    ngrams_ptr,
    multipliers_ptr,
    head_sizes_ptr,
    head_offsets_ptr,
    table_ptr,
    scales_ptr,
    output_ptr,
    num_tokens,
    first_row,
    num_rows,
    NGRAM_SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
):
    ORDERS: tl.constexpr = NGRAM_SIZE - 1
    if scales_ptr is None:
        columns = tl.arange(0, triton.next_power_of_2(HEAD_DIM))
        mask = columns < HEAD_DIM
    else:
        SCALES: tl.constexpr = HEAD_DIM // SCALED_COLUMNS
        groups = tl.arange(0, triton.next_power_of_2(SCALES))
        columns = groups[:, None] * SCALED_COLUMNS + tl.arange(0, SCALED_COLUMNS)[None, :]
        mask = groups[:, None] < SCALES
    for item in range(tl.program_id(0), num_tokens * ORDERS, tl.num_programs(0)):
        ngram_ptr = ngrams_ptr + item // ORDERS * FIELDS
        order = item % ORDERS
        mixed = tl.full((), 0, tl.int64)
        for back in range(order + 2):
            mixed ^= tl.load(ngram_ptr + back).to(tl.int64) * tl.load(multipliers_ptr + back)
        for index in range(HEADS):
            head = order * HEADS + index
            row = mixed % tl.load(head_sizes_ptr + head) + tl.load(head_offsets_ptr + head)
            row -= first_row
            head_ptr = output_ptr + (tl.cast(item, tl.int64) * HEADS + index) * HEAD_DIM
            if (row >= 0) & (row < num_rows):
                values = tl.load(table_ptr + row * HEAD_DIM + columns, mask=mask, other=0)
                if scales_ptr is not None:
                    scales_of_row = scales_ptr + row * SCALES + groups
                    scales = tl.load(scales_of_row, mask=groups < SCALES, other=0.0)
                    values = values.to(tl.float32) * scales[:, None]
                tl.store(head_ptr + columns, values, mask=mask)
            else:  # Another rank has it.
                zeros = tl.zeros(columns.shape, output_ptr.dtype.element_ty)
                tl.store(head_ptr + columns, zeros, mask=mask)


def new_ngrams(max_num_tokens: int, device: torch.device) -> Tensor:
    """A row has a token, and then those before it, the nearest first."""
    return torch.zeros(max_num_tokens, FIELDS.value, dtype=torch.int32, device=device)


def fill_ngrams(
    ngrams: Tensor,
    input_ids: Tensor,
    query_start_loc: Tensor,
    idx_mapping: Tensor,
    num_computed_tokens: Tensor,
    all_token_ids: Tensor,
    ngram_size: int,
    eos_token_id: int,
) -> None:
    """Earlier steps' tokens come from the runner's own history, which holds no rejected draft."""
    ngrams_kernel[token_grid(len(input_ids))](
        ngrams_ptr=ngrams,
        input_ids_ptr=input_ids,
        query_start_loc_ptr=query_start_loc,
        idx_mapping_ptr=idx_mapping,
        num_computed_tokens_ptr=num_computed_tokens,
        all_token_ids_ptr=all_token_ids,
        all_token_ids_stride=all_token_ids.stride(0),
        num_reqs=len(idx_mapping),
        eos_token_id=eos_token_id,
        NGRAM_SIZE=ngram_size,
    )


def look_up_ngrams(
    ngrams: Tensor,
    multipliers: Tensor,
    head_sizes: Tensor,
    head_offsets: Tensor,
    table: Tensor,
    scales: Tensor | None,
    first_row: int,
    dtype: torch.dtype,
) -> Tensor:
    """All heads' rows side by side. `table` holds those from `first_row` on; others give zeros."""
    num_orders = len(multipliers) - 1
    num_rows, head_dim = table.shape
    output = table.new_empty(len(ngrams), len(head_sizes) * head_dim, dtype=dtype)
    look_up_ngrams_kernel[token_grid(len(ngrams) * num_orders)](
        ngrams_ptr=ngrams,
        multipliers_ptr=multipliers,
        head_sizes_ptr=head_sizes,
        head_offsets_ptr=head_offsets,
        table_ptr=table,
        scales_ptr=scales,
        output_ptr=output,
        num_tokens=len(ngrams),
        first_row=first_row,
        num_rows=num_rows,
        NGRAM_SIZE=len(multipliers),
        HEADS=len(head_sizes) // num_orders,
        HEAD_DIM=head_dim,
    )
    return output
