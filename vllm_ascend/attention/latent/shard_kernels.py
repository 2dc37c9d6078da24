"""Finishes attention over one rank's keys, and merges the ranks' results.

A *parcel* is what one rank sends another for one row: its results for the other's heads, and after
them their log-sum-exps in fp32.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from vllm.utils.math_utils import round_up

from vllm_ascend.attention.latent.limits import LATENT_SIZE, MAX_ROWS, ROPE_SIZE
from vllm_ascend.attention.latent.shards import Shards
from vllm_ascend.device.chips import BLOCK_SIZE
from vllm_ascend.kernels.layers import tiling

_TILE_HEADS = 8
_TILE_ROWS = tl.constexpr(128)
# The log-sum-exp of no keys. It is finite, so that merging two such gives no NaN.
_NO_KEYS = tl.constexpr(-1e30)


@triton.jit
def _local_len(length, first_token, INTERLEAVE_BITS: tl.constexpr, PERIOD_BITS: tl.constexpr):
    """As Shards.local_len, by shifts: a vector's division would be a scalar loop."""
    rest = (length & ((1 << PERIOD_BITS) - 1)) - first_token
    last_share = tl.minimum(tl.maximum(rest, 0), 1 << INTERLEAVE_BITS)
    return ((length >> PERIOD_BITS) << INTERLEAVE_BITS) + last_share


@triton.jit(
    do_not_specialize=[
        "query_start_loc",
        "seq_lens",
        "req_ids",
        "starts",
        "ends",
        "num_reqs",
        "num_rows",
        "capacity",
        "first_token",
    ]
)
def later_keys_kernel(
    query_start_loc,
    seq_lens,
    req_ids,
    starts,
    ends,
    num_reqs,
    num_rows,
    capacity,
    first_token,
    CAUSAL: tl.constexpr,
    PIECE_ROWS: tl.constexpr,
    INTERLEAVE_BITS: tl.constexpr,
    PERIOD_BITS: tl.constexpr,
):
    # The rows of no request count as one more, which has no keys.
    for request in range(tl.program_id(0), num_reqs + 1, tl.num_programs(0)):
        first_row = tl.load(query_start_loc + request)
        end_row = num_rows
        length = 0
        if request < num_reqs:
            end_row = tl.minimum(tl.load(query_start_loc + request + 1), num_rows)
            length = tl.minimum(tl.load(seq_lens + request), capacity)  # A dummy may be longer.
        context = tl.maximum(length - (end_row - first_row), 0)
        for first in range(first_row, end_row, _TILE_ROWS):
            rows = first + tl.arange(0, _TILE_ROWS)
            seen = tl.zeros_like(rows) + length
            seen_by_piece = seen
            if CAUSAL:
                offsets = rows - first_row
                seen_by_piece = tl.minimum(context + 1 + (offsets & -PIECE_ROWS), length)
                seen = tl.minimum(context + 1 + offsets, length)
            start = _local_len(seen_by_piece, first_token, INTERLEAVE_BITS, PERIOD_BITS)
            end = _local_len(seen, first_token, INTERLEAVE_BITS, PERIOD_BITS)
            tl.store(req_ids + rows, tl.zeros_like(rows) + request, mask=rows < end_row)
            tl.store(starts + rows, start, mask=rows < end_row)
            tl.store(ends + rows, end, mask=rows < end_row)


def later_keys(
    query_start_loc: Tensor,
    seq_lens: Tensor,
    block_table: Tensor,
    num_rows: int,
    shards: Shards,
    causal: bool,
) -> Tensor:
    """As (3, rows): each row's request, and the start and end of its later keys in this shard.

    The operator attends to what the first row of a piece sees. A row's later keys are the rest.
    """
    spans = query_start_loc.new_empty(3, num_rows)
    num_reqs = len(query_start_loc) - 1
    later_keys_kernel[tiling.token_grid(num_reqs + 1)](
        query_start_loc,
        seq_lens,
        req_ids=spans[0],
        starts=spans[1],
        ends=spans[2],
        num_reqs=num_reqs,
        num_rows=num_rows,
        capacity=block_table.shape[1] * BLOCK_SIZE * shards.size,
        first_token=shards.rank * shards.interleave,
        CAUSAL=causal,
        PIECE_ROWS=MAX_ROWS,
        INTERLEAVE_BITS=shards.interleave.bit_length() - 1,
        PERIOD_BITS=shards.period.bit_length() - 1,
    )
    return spans


@triton.jit
def _merged(output, lse, other_output, other_lse):
    """Attention over two sets of keys together, for a tile of heads."""
    peak = tl.maximum(lse, other_lse)
    weight = tl.exp(lse - peak)
    other_weight = tl.exp(other_lse - peak)
    total = weight + other_weight
    output = output * (weight / total)[:, None] + other_output * (other_weight / total)[:, None]
    return output, peak + tl.log(total)


@triton.jit(do_not_specialize=["req_ids", "starts", "ends", "table_stride", "num_rows"])
def pack_parcels_kernel(
    ql_nope,
    q_pe,
    attn_output,
    attn_lse,
    kv_c_cache,
    k_pe_cache,
    block_table,
    req_ids,
    starts,
    ends,
    outputs_out,
    lses_out,
    scale,
    table_stride,
    num_rows,
    NUM_RANKS: tl.constexpr,
    NUM_HEADS: tl.constexpr,  # Of one rank, as are the padded ones.
    PADDED_HEADS: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    OUTPUT_STRIDE: tl.constexpr,  # Between parcels.
    LSE_STRIDE: tl.constexpr,
    LATENT_SIZE: tl.constexpr,
    ROPE_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
):
    NUM_TILES: tl.constexpr = (NUM_HEADS + TILE_HEADS - 1) // TILE_HEADS
    latent_dims = tl.arange(0, LATENT_SIZE)[None, :]
    rope_dims = tl.arange(0, ROPE_SIZE)[None, :]
    for item in range(tl.program_id(0), NUM_RANKS * num_rows * NUM_TILES, tl.num_programs(0)):
        parcel = tl.cast(item // NUM_TILES, tl.int64)
        row = parcel % num_rows
        heads = item % NUM_TILES * TILE_HEADS + tl.arange(0, TILE_HEADS)
        gathered_heads = (row * NUM_RANKS + parcel // num_rows) * PADDED_HEADS + heads
        latent_offsets = gathered_heads[:, None] * LATENT_SIZE + latent_dims
        start = tl.load(starts + row)
        output = tl.zeros((TILE_HEADS, LATENT_SIZE), tl.float32)
        lse = tl.full((TILE_HEADS,), _NO_KEYS, tl.float32)
        if start > 0:  # Otherwise the operator was given a key that the row must not see.
            output = tl.load(attn_output + latent_offsets).to(tl.float32)
            lse = tl.load(attn_lse + gathered_heads)
        for key in range(start, tl.load(ends + row)):
            table_row = block_table + tl.load(req_ids + row).to(tl.int64) * table_stride
            block = tl.load(table_row + key // BLOCK_SIZE).to(tl.int64)
            slot = block * BLOCK_SIZE + key % BLOCK_SIZE
            kv_c = tl.load(kv_c_cache + slot * LATENT_SIZE + latent_dims).to(tl.float32)
            k_pe = tl.load(k_pe_cache + slot * ROPE_SIZE + rope_dims).to(tl.float32)
            query = tl.load(ql_nope + latent_offsets).to(tl.float32)
            query_pe = tl.load(q_pe + gathered_heads[:, None] * ROPE_SIZE + rope_dims)
            score = tl.sum(query * kv_c, axis=1) + tl.sum(query_pe.to(tl.float32) * k_pe, axis=1)
            output, lse = _merged(output, lse, kv_c, score * scale)
        offsets = parcel * OUTPUT_STRIDE + heads[:, None] * LATENT_SIZE + latent_dims
        tl.store(outputs_out + offsets, output, mask=heads[:, None] < NUM_HEADS)
        tl.store(lses_out + parcel * LSE_STRIDE + heads, lse)


@triton.jit(do_not_specialize=["num_rows"])
def merge_parcels_kernel(
    outputs,
    lses,
    merged_out,
    num_rows,
    NUM_RANKS: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    OUTPUT_STRIDE: tl.constexpr,
    LSE_STRIDE: tl.constexpr,
    LATENT_SIZE: tl.constexpr,
):
    NUM_TILES: tl.constexpr = (NUM_HEADS + TILE_HEADS - 1) // TILE_HEADS
    latent_dims = tl.arange(0, LATENT_SIZE)[None, :]
    for item in range(tl.program_id(0), num_rows * NUM_TILES, tl.num_programs(0)):
        row = tl.cast(item // NUM_TILES, tl.int64)
        heads = item % NUM_TILES * TILE_HEADS + tl.arange(0, TILE_HEADS)
        offsets = heads[:, None] * LATENT_SIZE + latent_dims
        is_real = heads[:, None] < NUM_HEADS
        output = tl.zeros((TILE_HEADS, LATENT_SIZE), tl.float32)
        lse = tl.full((TILE_HEADS,), _NO_KEYS, tl.float32)
        for rank in range(NUM_RANKS):
            parcel = row + tl.cast(rank, tl.int64) * num_rows
            part = tl.load(outputs + parcel * OUTPUT_STRIDE + offsets, mask=is_real, other=0.0)
            part_lse = tl.load(lses + parcel * LSE_STRIDE + heads)
            output, lse = _merged(output, lse, part.to(tl.float32), part_lse)
        tl.store(merged_out + row * PADDED_HEADS * LATENT_SIZE + offsets, output)


def _parts(parcels: Tensor, num_heads: int) -> tuple[Tensor, Tensor]:
    outputs, lses = parcels.tensor_split([num_heads * LATENT_SIZE], dim=2)
    return outputs, lses.view(torch.float32)


def _layout(outputs: Tensor, lses: Tensor, num_heads: int) -> dict[str, int]:
    padded_heads = triton.next_power_of_2(num_heads)
    parcel_bytes = outputs.shape[2] * outputs.itemsize + lses.shape[2] * lses.itemsize
    return {
        "NUM_RANKS": len(outputs),
        "NUM_HEADS": num_heads,
        "PADDED_HEADS": padded_heads,
        "TILE_HEADS": min(padded_heads, _TILE_HEADS),
        "OUTPUT_STRIDE": parcel_bytes // outputs.itemsize,
        "LSE_STRIDE": parcel_bytes // lses.itemsize,
        "LATENT_SIZE": LATENT_SIZE,
    }


def pack_parcels(
    ql_nope: Tensor,
    q_pe: Tensor,
    attn_output: Tensor,
    attn_lse: Tensor,
    planes: list[Tensor],
    block_table: Tensor,
    spans: Tensor,
    scale: float,
    num_heads: int,
) -> Tensor:
    """Adds each row's later keys to the operator's results. Returns (ranks, rows, parcel).

    The first four are contiguous, with each rank's `num_heads` in turn, padded to a power of two.
    """
    num_rows, gathered_heads, _ = ql_nope.shape
    num_ranks = gathered_heads // triton.next_power_of_2(num_heads)
    lse_width = round_up(num_heads, _TILE_HEADS) * attn_lse.itemsize // attn_output.itemsize
    parcels = attn_output.new_empty(num_ranks, num_rows, num_heads * LATENT_SIZE + lse_width)
    outputs, lses = _parts(parcels, num_heads)
    num_items = num_ranks * num_rows * triton.cdiv(num_heads, _TILE_HEADS)
    pack_parcels_kernel[tiling.token_grid(num_items)](
        ql_nope,
        q_pe,
        attn_output,
        attn_lse,
        kv_c_cache=planes[0],
        k_pe_cache=planes[1],
        block_table=block_table,
        req_ids=spans[0],
        starts=spans[1],
        ends=spans[2],
        outputs_out=outputs,
        lses_out=lses,
        scale=scale,
        table_stride=block_table.stride(0),
        num_rows=num_rows,
        ROPE_SIZE=ROPE_SIZE,
        BLOCK_SIZE=BLOCK_SIZE,
        **_layout(outputs, lses, num_heads),
    )
    return parcels


def merge_parcels(parcels: Tensor, num_heads: int, attn_output: Tensor) -> None:
    """Fills the real heads of `attn_output`, from a parcel of each rank for each row."""
    outputs, lses = _parts(parcels, num_heads)
    num_rows = len(attn_output)
    num_items = num_rows * triton.cdiv(num_heads, _TILE_HEADS)
    merge_parcels_kernel[tiling.token_grid(num_items)](
        outputs, lses, attn_output, num_rows, **_layout(outputs, lses, num_heads)
    )
