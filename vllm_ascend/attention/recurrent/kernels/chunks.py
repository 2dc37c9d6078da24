"""KDA for long prompts, in chunks of 64 tokens on the matrix units. CANN has no such operator.

Let G be the log of the decay, summed from a chunk's start, and S the state there. The values that
the chunk's tokens write to the state are the rows of N, which solves a triangular system:

    (I + A) N = beta V - (beta K exp(G)) S^T      A[i, j] = beta[i] K[i] exp(G[i] - G[j]) . K[j]
    O = (Q exp(G)) S^T + P N                      P[i, j] = Q[i] exp(G[i] - G[j]) . K[j]
    S' = S exp(G[last]) + N^T (K exp(G[last] - G))

Three kernels do, for all chunks at once, whatever does not depend on S. The fourth takes each
request's chunks in turn.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from vllm.utils.torch_utils import async_tensor_h2d

from vllm_ascend.attention.recurrent.kernels.channel_gates import KdaInputs
from vllm_ascend.attention.recurrent.kernels.steps import FRESH, load_step
from vllm_ascend.kernels.layers.tiling import cube_grid, token_grid

CHUNK = tl.constexpr(64)
HALF = tl.constexpr(CHUNK.value // 2)
# To be a product of matrices, exp(G[i] - G[j]) must be split at some token, into two factors of
# which one may exceed 1. Split at the middle of each band of rows, none exceeds exp(9 * 8), which
# fp32 and bf16 hold. A token that would keep less than exp(-9) of a channel keeps that 0.012%.
BAND = tl.constexpr(16)
BANDS = tl.constexpr(CHUNK.value // BAND.value)
MIN_LOG_DECAY = tl.constexpr(-9.0)
MAX_EXPONENT = tl.constexpr(-MIN_LOG_DECAY.value * BAND.value / 2)
STATE_ROWS = 64  # Of a head's state, which one core keeps on chip.


class Chunks(NamedTuple):
    """How some consecutive requests are cut."""

    starts: Tensor  # Each chunk's first row, and then the last chunk's end.
    offsets: Tensor  # Each request's first chunk, and then the number of chunks.

    @classmethod
    def of(cls, query_starts: Sequence[int], device: torch.device) -> "Chunks":
        """`query_starts` has each request's first row, and then the last one's end."""
        starts: list[int] = []
        offsets = [0]
        for start, end in itertools.pairwise(query_starts):
            starts += range(start, end, CHUNK.value)
            offsets.append(len(starts))
        starts.append(query_starts[-1])
        both = async_tensor_h2d(starts + offsets, device, torch.int32)
        return cls(both[: len(starts)], both[len(starts) :])


@triton.jit
def _rows_of(chunk_starts_ptr, chunk):
    """The chunk's first row, and how many it has."""
    start = tl.load(chunk_starts_ptr + chunk)
    return start.to(tl.int64), tl.load(chunk_starts_ptr + chunk + 1) - start


@triton.jit
def _tile(ptr, item, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """One of the matrices that lie end to end from `ptr`."""
    offsets = tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return ptr + tl.cast(item, tl.int64) * (ROWS * COLUMNS) + offsets


@triton.jit
def _log_decay(ptrs, mask):
    return tl.maximum(tl.load(ptrs, mask=mask, other=0.0), MIN_LOG_DECAY, tl.PropagateNan.ALL)


@triton.jit(do_not_specialize=["num_items"])
def chunk_decay_kernel(
    query_ptr,
    key_ptr,
    value_ptr,
    log_decay_ptr,
    beta_ptr,
    chunk_starts_ptr,
    summed_ptr,
    band_rows_ptr,
    reading_queries_ptr,
    reading_keys_ptr,
    writing_keys_ptr,
    written_ptr,
    num_items,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
):
    """G, and the terms that it scales. An item is a head of a chunk, padded with zeros.

    `band_rows` gets the left factors of A for a band, and then those of P.
    """
    is_early = tl.where(tl.arange(0, BAND).to(tl.float32) < BAND // 2, 1.0, 0.0)[:, None]
    lanes = tl.arange(0, HEAD_DIM)[None, :]
    for item in range(tl.program_id(0), num_items, tl.num_programs(0)):
        first_row, num_rows = _rows_of(chunk_starts_ptr, item // HEADS)
        first = first_row * HEADS + item % HEADS
        last = tl.zeros((1, HEAD_DIM), tl.float32)
        for band in range(BANDS):
            rows = band * BAND + tl.arange(0, BAND)[:, None]
            sources = (first + rows * HEADS) * HEAD_DIM + lanes
            last += tl.sum(_log_decay(log_decay_ptr + sources, rows < num_rows), axis=0)[None, :]
        earlier = tl.zeros((1, HEAD_DIM), tl.float32)
        for band in range(BANDS):
            rows = band * BAND + tl.arange(0, BAND)[:, None]
            mask = rows < num_rows
            sources = (first + rows * HEADS) * HEAD_DIM + lanes
            targets = tl.cast(item, tl.int64) * (CHUNK * HEAD_DIM) + rows * HEAD_DIM + lanes
            log_decay = _log_decay(log_decay_ptr + sources, mask)
            summed = earlier + tl.cumsum(log_decay, axis=0)
            middle = earlier + tl.sum(log_decay * is_early, axis=0)[None, :]
            earlier += tl.sum(log_decay, axis=0)[None, :]
            tl.store(summed_ptr + targets, summed)
            decay, from_middle = tl.exp(summed), tl.exp(summed - middle)
            band_rows_ptrs = _tile(band_rows_ptr, 2 * (item * BANDS + band), BAND, HEAD_DIM)
            query = tl.load(query_ptr + sources, mask=mask, other=0.0).to(tl.float32)
            query *= HEAD_DIM**-0.5
            tl.store(reading_queries_ptr + targets, query * decay)
            tl.store(band_rows_ptrs + BAND * HEAD_DIM, query * from_middle)
            beta = tl.load(beta_ptr + first + rows * HEADS, mask=mask, other=0.0)
            key = tl.load(key_ptr + sources, mask=mask, other=0.0).to(tl.float32)
            tl.store(reading_keys_ptr + targets, key * beta * decay)
            tl.store(band_rows_ptrs, key * beta * from_middle)
            tl.store(writing_keys_ptr + targets, key * tl.exp(last - summed))
            value = tl.load(value_ptr + sources, mask=mask, other=0.0).to(tl.float32)
            tl.store(written_ptr + targets, value * beta)


@triton.jit(do_not_specialize=["num_items"])
def chunk_pairs_kernel(
    key_ptr,
    chunk_starts_ptr,
    summed_ptr,
    band_rows_ptr,
    key_pairs_ptr,
    query_pairs_ptr,
    num_items,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
):
    """A and P, a band of rows at a time."""
    dtype: tl.constexpr = query_pairs_ptr.dtype.element_ty
    lanes = tl.arange(0, HEAD_DIM)[None, :]
    all_rows = tl.arange(0, CHUNK)[:, None]
    is_query = tl.arange(0, 2).to(tl.float32)[:, None, None]
    # A query also meets its own key. These are floats, since the vector unit compares no others.
    lags = (tl.arange(0, BAND)[:, None] - tl.arange(0, CHUNK)[None, :]).to(tl.float32)
    lags = lags[None, :, :] + is_query
    for item in range(tl.program_id(0), num_items, tl.num_programs(0)):
        first_row, num_rows = _rows_of(chunk_starts_ptr, item // HEADS)
        first = first_row * HEADS + item % HEADS
        key_ptrs = key_ptr + (first + all_rows * HEADS) * HEAD_DIM + lanes
        all_keys = tl.load(key_ptrs, mask=all_rows < num_rows, other=0.0)
        all_summed = tl.load(_tile(summed_ptr, item, CHUNK, HEAD_DIM))
        for index in range(BANDS):
            band = item * BANDS + index
            middle = tl.load(_tile(summed_ptr, band * BAND + BAND // 2 - 1, 1, HEAD_DIM))
            exponents = tl.minimum(middle - all_summed, MAX_EXPONENT, tl.PropagateNan.ALL)
            keys = (all_keys.to(tl.float32) * tl.exp(exponents)).to(dtype)

            products = tl.dot(
                tl.load(_tile(band_rows_ptr, band, 2 * BAND, HEAD_DIM)), tl.trans(keys)
            )
            products = tl.reshape(products, (2, BAND, CHUNK))
            # Products with later keys may have overflowed, so they are replaced and not scaled.
            products = tl.where(lags + tl.cast(index * BAND, tl.float32) > 0, products, 0.0)
            key_pairs = tl.sum(products * (1.0 - is_query), axis=0)
            tl.store(_tile(key_pairs_ptr, band, BAND, CHUNK), key_pairs)
            tl.store(_tile(query_pairs_ptr, band, BAND, CHUNK), tl.sum(products * is_query, axis=0))


@triton.jit
def _invert_halves(key_pairs_ptr, item):
    """The inverses of the two blocks on the diagonal of I + A, as (2, HALF, HALF), row by row.

    A series in powers of A would suit the matrix unit, but loses all precision when keys are alike.
    """
    indices = tl.arange(0, HALF)
    rows, columns = indices.to(tl.float32)[None, :, None], indices.to(tl.float32)[None, None, :]
    inverses = tl.zeros((2, HALF, HALF), tl.float32) + tl.where(rows == columns, 1.0, 0.0)
    corners = tl.arange(0, 2)[:, None] * (HALF * CHUNK + HALF)
    row_ptrs = (
        key_pairs_ptr + tl.cast(item, tl.int64) * (CHUNK * CHUNK) + corners + indices[None, :]
    )
    for row in range(1, HALF):
        earlier = tl.sum(tl.load(row_ptrs + row * CHUNK)[:, :, None] * inverses, axis=1)
        inverses -= tl.where(rows == tl.cast(row, tl.float32), 1.0, 0.0) * earlier[:, None, :]
    return inverses


@triton.jit(do_not_specialize=["num_items"])
def chunk_solve_kernel(
    key_pairs_ptr,
    reading_keys_ptr,
    written_ptr,
    solved_keys_ptr,
    solved_values_ptr,
    num_items,
    HEAD_DIM: tl.constexpr,
):
    """Multiplies both terms on the system's right by the inverse of I + A."""
    dtype: tl.constexpr = written_ptr.dtype.element_ty
    is_late = tl.where(tl.arange(0, CHUNK).to(tl.float32) >= HALF, 1.0, 0.0)
    # It is 0 in the two blocks on the diagonal, and 1 in the block below them.
    lag = is_late[:, None] - is_late[None, :]
    for item in range(tl.program_id(0), num_items, tl.num_programs(0)):
        halves = tl.reshape(_invert_halves(key_pairs_ptr, item), (CHUNK, 1, HALF))
        twice = tl.reshape(tl.broadcast_to(halves, (CHUNK, 2, HALF)), (CHUNK, CHUNK))
        diagonal = tl.where(lag == 0.0, twice, 0.0)
        below = tl.load(_tile(key_pairs_ptr, item, CHUNK, CHUNK)) * lag
        inverse = (diagonal - tl.dot(tl.dot(diagonal, below), diagonal)).to(dtype)
        keys = tl.load(_tile(reading_keys_ptr, item, CHUNK, HEAD_DIM))
        tl.store(_tile(solved_keys_ptr, item, CHUNK, HEAD_DIM), tl.dot(inverse, keys))
        values = tl.load(_tile(written_ptr, item, CHUNK, HEAD_DIM))
        tl.store(_tile(solved_values_ptr, item, CHUNK, HEAD_DIM), tl.dot(inverse, values))


@triton.jit(
    do_not_specialize=[
        "chunk_offsets_ptr",
        "block_table_ptr",
        "block_table_stride",
        "page_stride",
        "num_reqs",
    ]
)
def chunk_states_kernel(
    summed_ptr,
    reading_queries_ptr,
    solved_keys_ptr,
    writing_keys_ptr,
    solved_values_ptr,
    query_pairs_ptr,
    chunk_offsets_ptr,
    ssm_state_ptr,
    steps_ptr,
    block_table_ptr,
    output_ptr,
    block_table_stride,
    page_stride,
    num_reqs,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    TILE: tl.constexpr,
):
    """The outputs, and each request's last state. A core keeps TILE rows of a head's state."""
    TILES: tl.constexpr = HEAD_DIM // TILE
    dtype: tl.constexpr = solved_values_ptr.dtype.element_ty
    rows = tl.arange(0, CHUNK)[:, None]
    columns = tl.arange(0, TILE)[None, :]
    for part in range(tl.program_id(0), num_reqs * HEADS * TILES, tl.num_programs(0)):
        request = part // (HEADS * TILES)
        head = part // TILES % HEADS
        first_column = part % TILES * TILE
        query_start, query_len, _, resume_slot, pages_ptr = load_step(
            steps_ptr, request, block_table_ptr, block_table_stride
        )
        first_chunk = tl.load(chunk_offsets_ptr + request)
        state_ptrs = _tile(ssm_state_ptr, part % (HEADS * TILES), TILE, HEAD_DIM)
        resume_page = tl.load(pages_ptr + tl.maximum(resume_slot, 0)).to(tl.int64)
        has_state = tl.arange(0, TILE)[:, None] < tl.where(resume_slot == FRESH, 0, TILE)
        state = tl.load(state_ptrs + resume_page * page_stride, mask=has_state, other=0.0)
        state = state.to(tl.float32)
        for start in range(0, query_len, CHUNK):
            item = (first_chunk + start // CHUNK).to(tl.int64) * HEADS + head
            rounded = tl.trans(state.to(dtype))
            values_ptr = solved_values_ptr + item * (CHUNK * HEAD_DIM) + first_column
            written = tl.load(values_ptr + rows * HEAD_DIM + columns).to(tl.float32)
            written -= tl.dot(tl.load(_tile(solved_keys_ptr, item, CHUNK, HEAD_DIM)), rounded)
            written = written.to(dtype)
            output = tl.dot(tl.load(_tile(reading_queries_ptr, item, CHUNK, HEAD_DIM)), rounded)
            output = tl.dot(tl.load(_tile(query_pairs_ptr, item, CHUNK, CHUNK)), written, output)
            head_ptr = output_ptr + ((query_start + start) * HEADS + head) * HEAD_DIM + first_column
            output_ptrs = head_ptr + rows * (HEADS * HEAD_DIM) + columns
            tl.store(output_ptrs, output, mask=rows < query_len - start)
            last = tl.load(_tile(summed_ptr, item * CHUNK + CHUNK - 1, 1, HEAD_DIM))
            keys = tl.load(_tile(writing_keys_ptr, item, CHUNK, HEAD_DIM))
            state = state * tl.exp(last) + tl.dot(tl.trans(written), keys)
        page = tl.load(pages_ptr).to(tl.int64)
        if page > 0:  # Block 0 is the null block, which attention reads too.
            tl.store(state_ptrs + page * page_stride, state)


def operand_dtype(dtype: torch.dtype) -> torch.dtype:
    """fp16 lacks the range for the split decays."""
    return torch.bfloat16 if dtype == torch.bfloat16 else torch.float32


def scratch_bytes(head_dim: int, dtype: torch.dtype) -> int:
    """What `chunked_kda` holds for each head and row of a chunk."""
    itemsize = operand_dtype(dtype).itemsize
    return (head_dim + CHUNK.value) * 4 + (8 * head_dim + CHUNK.value) * itemsize


def chunked_kda(
    inputs: KdaInputs,
    chunks: Chunks,
    ssm_state: Tensor,
    steps: Tensor,
    block_table: Tensor,
    output: Tensor,
) -> None:
    """For the prefills in `steps`, each of which saves only the state after its last row."""
    num_tokens, num_heads, head_dim = inputs.value.shape
    num_items = (len(chunks.starts) - 1) * num_heads
    # Sized for any cut of the rows, so that profiling sees the most.
    max_items = (num_tokens // CHUNK.value + len(steps)) * num_heads
    dtype = operand_dtype(output.dtype)

    def scratch(width: int, dtype: torch.dtype) -> Tensor:
        return output.new_empty(max_items, CHUNK.value, width, dtype=dtype)

    summed, key_pairs = scratch(head_dim, torch.float32), scratch(CHUNK.value, torch.float32)
    query_pairs, band_rows = scratch(CHUNK.value, dtype), scratch(2 * head_dim, dtype)
    reading_queries, reading_keys, writing_keys, written, solved_keys, solved_values = (
        scratch(head_dim, dtype) for _ in range(6)
    )
    chunk_decay_kernel[token_grid(num_items)](
        query_ptr=inputs.query,
        key_ptr=inputs.key,
        value_ptr=inputs.value,
        log_decay_ptr=inputs.log_decay,
        beta_ptr=inputs.beta,
        chunk_starts_ptr=chunks.starts,
        summed_ptr=summed,
        band_rows_ptr=band_rows,
        reading_queries_ptr=reading_queries,
        reading_keys_ptr=reading_keys,
        writing_keys_ptr=writing_keys,
        written_ptr=written,
        num_items=num_items,
        HEADS=num_heads,
        HEAD_DIM=head_dim,
    )
    chunk_pairs_kernel[cube_grid(num_items)](
        key_ptr=inputs.key,
        chunk_starts_ptr=chunks.starts,
        summed_ptr=summed,
        band_rows_ptr=band_rows,
        key_pairs_ptr=key_pairs,
        query_pairs_ptr=query_pairs,
        num_items=num_items,
        HEADS=num_heads,
        HEAD_DIM=head_dim,
    )
    chunk_solve_kernel[cube_grid(num_items)](
        key_pairs_ptr=key_pairs,
        reading_keys_ptr=reading_keys,
        written_ptr=written,
        solved_keys_ptr=solved_keys,
        solved_values_ptr=solved_values,
        num_items=num_items,
        HEAD_DIM=head_dim,
    )
    tile = min(head_dim, STATE_ROWS)
    chunk_states_kernel[cube_grid(len(steps) * num_heads * head_dim // tile)](
        summed_ptr=summed,
        reading_queries_ptr=reading_queries,
        solved_keys_ptr=solved_keys,
        writing_keys_ptr=writing_keys,
        solved_values_ptr=solved_values,
        query_pairs_ptr=query_pairs,
        chunk_offsets_ptr=chunks.offsets,
        ssm_state_ptr=ssm_state,
        steps_ptr=steps,
        block_table_ptr=block_table,
        output_ptr=output,
        block_table_stride=block_table.stride(0),
        page_stride=ssm_state.stride(0),
        num_reqs=len(steps),
        HEADS=num_heads,
        HEAD_DIM=head_dim,
        TILE=tile,
    )
