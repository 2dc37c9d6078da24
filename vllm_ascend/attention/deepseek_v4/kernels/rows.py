"""What happens to each token before attention and after it: norms, rotations and cache writes."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from vllm_ascend.attention.deepseek_v4.kernels.keys import BLOCK_SIZE, Layout
from vllm_ascend.attention.latent import limits
from vllm_ascend.attention.latent.phases import row_by_phase
from vllm_ascend.kernels.layers.head_math import load_angles, rotate_pairs
from vllm_ascend.kernels.layers.tiling import check_positions, token_and_head_grid

HEAD_DIM = tl.constexpr(limits.LATENT_SIZE)
ROPE_DIM = tl.constexpr(limits.ROPE_SIZE)
NOPE_DIM = tl.constexpr(limits.LATENT_SIZE - limits.ROPE_SIZE)
INDEX_DIM = tl.constexpr(limits.INDEX_SIZE)
# The indexer's compressor keeps a token's values and its gates, each for two groups.
INDEX_STATE_DIM = tl.constexpr(4 * limits.INDEX_SIZE)
# The values in a page of any cache. The null block's stay zero, since its first key is the sink.
PAGE_VALUES = tl.constexpr(BLOCK_SIZE.value * HEAD_DIM.value)
HEADS_IN_A_TILE = 4


@triton.jit
def store_key(target_ptr, key, k_pe, norm_weight_ptr, eps, cos, sin, DIM: tl.constexpr):
    """Normalises an fp32 key and rotates its end, `k_pe`, which the compiler cannot slice off."""
    columns = tl.arange(0, DIM)
    rope_columns = DIM - ROPE_DIM + tl.arange(0, ROPE_DIM)
    inv_rms = tl.rsqrt(tl.sum(key * key, axis=0) * (1.0 / DIM) + eps)
    key *= inv_rms * tl.load(norm_weight_ptr + columns).to(tl.float32)
    k_pe *= inv_rms * tl.load(norm_weight_ptr + rope_columns).to(tl.float32)
    tl.store(target_ptr + columns, key, mask=columns < DIM - ROPE_DIM)
    tl.store(target_ptr + rope_columns[None, :], rotate_pairs(k_pe[None, :], cos, sin))


@triton.jit
def _sink_query(attn_sink, dtype: tl.constexpr):
    """The operator has no sinks. This query meets a key of ones, and two terms keep 16 bits."""
    logits = attn_sink * HEAD_DIM**0.5
    lanes = tl.arange(0, ROPE_DIM).to(tl.float32)[None, :]
    high = logits.to(dtype).to(tl.float32)
    return tl.where(lanes == 0.0, high, tl.where(lanes == 1.0, logits - high, 0.0))


@triton.jit
def _store_state(source_ptr, state_cache_ptr, slot, STATE_DIM: tl.constexpr):
    if slot * STATE_DIM >= PAGE_VALUES:  # It is neither padding nor in the null block.
        lanes = tl.arange(0, STATE_DIM)
        tl.store(state_cache_ptr + slot * STATE_DIM + lanes, tl.load(source_ptr + lanes))


@triton.jit(
    do_not_specialize=[
        "positions_ptr",
        "query_start_loc_ptr",
        "slot_mapping_ptr",
        "state_slot_mapping_ptr",
        "index_slot_mapping_ptr",
        "num_tokens",
    ]
)
def compressed_inputs_kernel(
    positions_ptr,
    cos_sin_cache_ptr,
    kv_ptr,
    norm_weight_ptr,
    eps,
    swa_cache_ptr,
    slot_mapping_ptr,
    num_tokens,
    token_to_req_ptr=None,
    query_start_loc_ptr=None,
    query_ptr=None,
    attn_sink_ptr=None,
    sink_query_ptr=None,
    kv_score_ptr=None,
    state_cache_ptr=None,
    state_slot_mapping_ptr=None,
    index_state_cache_ptr=None,
    index_slot_mapping_ptr=None,
    index_query_ptr=None,
    phase_query_ptr=None,
    phase_weights_ptr=None,
    KV_STRIDE: tl.constexpr = 0,
    NUM_HEADS: tl.constexpr = 0,
    TILE: tl.constexpr = 0,
    STATE_DIM: tl.constexpr = 0,
    INDEX_HEADS: tl.constexpr = 0,
):
    # A row of `kv_score` is the compressor's state, then any indexer's state and weights.
    INDEX_SCORES: tl.constexpr = INDEX_STATE_DIM + INDEX_HEADS if INDEX_HEADS > 0 else 0
    columns = tl.arange(0, HEAD_DIM)
    rope_lanes = tl.arange(0, ROPE_DIM)[None, :]
    # Programs of one token share its heads. The last has the fewest, and does all the rest.
    share, num_shares = tl.program_id(1), tl.num_programs(1)
    is_last_share = share == num_shares - 1
    for token in range(tl.program_id(0), num_tokens, tl.num_programs(0)):
        row = tl.cast(token, tl.int64)
        request = tl.full((), 0, tl.int32)
        if token_to_req_ptr is not None:
            request = tl.load(token_to_req_ptr + row)
        if request >= 0:
            cos, sin = load_angles(cos_sin_cache_ptr, tl.load(positions_ptr + row), ROPE_DIM // 2)
            if is_last_share & (tl.load(slot_mapping_ptr + row) >= BLOCK_SIZE):
                key = tl.load(kv_ptr + row * KV_STRIDE + columns).to(tl.float32)
                k_pe = tl.load(kv_ptr + row * KV_STRIDE + NOPE_DIM + tl.arange(0, ROPE_DIM))
                slot_ptr = swa_cache_ptr + tl.load(slot_mapping_ptr + row) * HEAD_DIM
                k_pe = k_pe.to(tl.float32)
                store_key(slot_ptr, key, k_pe, norm_weight_ptr, eps, cos, sin, HEAD_DIM)
            if query_ptr is not None:
                for first_head in range(share * TILE, NUM_HEADS, num_shares * TILE):
                    heads = first_head + tl.arange(0, TILE)[:, None]
                    q_ptrs = query_ptr + row * NUM_HEADS * HEAD_DIM + heads * HEAD_DIM
                    q = tl.load(q_ptrs + columns[None, :]).to(tl.float32)
                    q_pe = rotate_pairs(tl.load(q_ptrs + NOPE_DIM + rope_lanes), cos, sin)
                    inv_rms = tl.rsqrt(tl.sum(q * q, axis=1) * (1.0 / HEAD_DIM) + eps)[:, None]
                    tl.store(q_ptrs + columns[None, :], q * inv_rms, columns[None, :] < NOPE_DIM)
                    tl.store(q_ptrs + NOPE_DIM + rope_lanes, q_pe * inv_rms)
                    attn_sink = tl.load(attn_sink_ptr + heads)
                    sink_query = _sink_query(attn_sink, sink_query_ptr.dtype.element_ty)
                    sink_ptrs = sink_query_ptr + row * NUM_HEADS * ROPE_DIM + heads * ROPE_DIM
                    tl.store(sink_ptrs + rope_lanes, sink_query)
            if kv_score_ptr is not None:
                scores_ptr = kv_score_ptr + row * (STATE_DIM + INDEX_SCORES)
                if is_last_share:
                    slot = tl.load(state_slot_mapping_ptr + row)
                    _store_state(scores_ptr, state_cache_ptr, slot, STATE_DIM)
            if index_query_ptr is not None:
                phase_row = row_by_phase(query_start_loc_ptr, request, token)
                if is_last_share:
                    slot = tl.load(index_slot_mapping_ptr + row)
                    index_state_ptr = scores_ptr + STATE_DIM
                    _store_state(index_state_ptr, index_state_cache_ptr, slot, INDEX_STATE_DIM)
                    index_heads = tl.arange(0, INDEX_HEADS)
                    weights = tl.load(index_state_ptr + INDEX_STATE_DIM + index_heads)
                    tl.store(phase_weights_ptr + phase_row * INDEX_HEADS + index_heads, weights)
                # The first half of an indexer's head is copied, and the second is rotated.
                for head in range(share * 2 * TILE, INDEX_HEADS, num_shares * 2 * TILE):
                    halves = (head + tl.arange(0, 2 * TILE)[:, None]) * INDEX_DIM + rope_lanes
                    source_ptrs = index_query_ptr + row * INDEX_HEADS * INDEX_DIM + halves
                    target_ptrs = phase_query_ptr + phase_row * INDEX_HEADS * INDEX_DIM + halves
                    tl.store(target_ptrs, tl.load(source_ptrs))
                    rotated = rotate_pairs(tl.load(source_ptrs + ROPE_DIM), cos, sin)
                    tl.store(target_ptrs + ROPE_DIM, rotated)


@triton.jit(do_not_specialize=["positions_ptr", "num_tokens"])
def inverse_rotary_kernel(
    positions_ptr,
    cos_sin_cache_ptr,
    token_to_req_ptr,
    attn_output_ptr,
    num_tokens,
    NUM_HEADS: tl.constexpr,
    TILE: tl.constexpr,
):
    share, num_shares = tl.program_id(1), tl.num_programs(1)
    for token in range(tl.program_id(0), num_tokens, tl.num_programs(0)):
        row = tl.cast(token, tl.int64)
        row_ptr = attn_output_ptr + row * NUM_HEADS * HEAD_DIM
        if tl.load(token_to_req_ptr + row) >= 0:
            cos, sin = load_angles(cos_sin_cache_ptr, tl.load(positions_ptr + row), ROPE_DIM // 2)
            for first_head in range(share * TILE, NUM_HEADS, num_shares * TILE):
                heads = first_head + tl.arange(0, TILE)[:, None]
                rope_ptrs = row_ptr + heads * HEAD_DIM + NOPE_DIM + tl.arange(0, ROPE_DIM)[None, :]
                tl.store(rope_ptrs, rotate_pairs(tl.load(rope_ptrs), cos, -sin))
        else:
            for first_head in range(share * TILE, NUM_HEADS, num_shares * TILE):
                zeros = tl.zeros((TILE * HEAD_DIM,), attn_output_ptr.dtype.element_ty)
                tl.store(row_ptr + first_head * HEAD_DIM + tl.arange(0, TILE * HEAD_DIM), zeros)


class Paged(NamedTuple):
    """One cache in one step."""

    cache: Tensor
    slot_mapping: Tensor
    block_table: Tensor


class Keys(NamedTuple):
    """A step's keys, with what norms and rotates them, and their slots in the window's cache."""

    positions: Tensor
    cos_sin_cache: Tensor
    kv: Tensor
    norm_weight: Tensor
    eps: float
    swa_cache: Tensor
    slot_mapping: Tensor


def store_keys(keys: Keys, head_tiles: int = 1, **kernel_args: Tensor | int | None) -> None:
    """Norms, rotates and stores the keys. Any `kernel_args` add work to the same launch."""
    check_positions(keys.positions, keys.kv)
    num_tokens = len(keys.kv)
    compressed_inputs_kernel[token_and_head_grid(num_tokens, head_tiles)](
        positions_ptr=keys.positions,
        cos_sin_cache_ptr=keys.cos_sin_cache,
        kv_ptr=keys.kv,
        norm_weight_ptr=keys.norm_weight,
        eps=keys.eps,
        swa_cache_ptr=keys.swa_cache,
        slot_mapping_ptr=keys.slot_mapping,
        num_tokens=num_tokens,
        KV_STRIDE=keys.kv.stride(0),
        **kernel_args,
    )


def prepare_rows(
    keys: Keys,
    layout: Layout,
    query: Tensor,
    attn_sink: Tensor,
    states: list[Paged],
    kv_score: Tensor | None = None,
    index_query: Tensor | None = None,
) -> list[Tensor]:
    """Does `store_keys(keys)`, finishes `query` in place, and stores `kv_score` in `states`.

    Returns the query for the sink, then any indexer's query and weights in the order of its phases.
    """
    num_tokens, num_heads, _ = query.shape
    sink_query = query.new_empty(num_tokens, num_heads, ROPE_DIM.value)
    outputs = [sink_query]
    tile = min(num_heads, HEADS_IN_A_TILE)
    head_tiles = num_heads // tile
    kernel_args: dict[str, Tensor | int | None] = dict(
        token_to_req_ptr=layout.token_to_req,
        query_ptr=query,
        attn_sink_ptr=attn_sink,
        sink_query_ptr=sink_query,
        kv_score_ptr=kv_score,
        NUM_HEADS=num_heads,
        TILE=tile,
    )
    if states:
        kernel_args.update(
            state_cache_ptr=states[0].cache,
            state_slot_mapping_ptr=states[0].slot_mapping,
            STATE_DIM=states[0].cache.shape[-1],
        )
    if index_query is not None:
        phase_query = torch.empty_like(index_query)
        phase_weights = query.new_empty(index_query.shape[:2])
        outputs += [phase_query, phase_weights]
        head_tiles = max(head_tiles, index_query.shape[1] // (2 * tile))
        kernel_args.update(
            query_start_loc_ptr=layout.query_start_loc,
            index_state_cache_ptr=states[1].cache,
            index_slot_mapping_ptr=states[1].slot_mapping,
            index_query_ptr=index_query,
            phase_query_ptr=phase_query,
            phase_weights_ptr=phase_weights,
            INDEX_HEADS=index_query.shape[1],
        )
    store_keys(keys, head_tiles, **kernel_args)
    return outputs


def inverse_rotate(
    positions: Tensor, cos_sin_cache: Tensor, layout: Layout, attn_output: Tensor
) -> None:
    """The values are the keys, so the result is rotated. This also clears the rows of padding."""
    num_tokens, num_heads, _ = attn_output.shape
    tile = min(num_heads, HEADS_IN_A_TILE)
    inverse_rotary_kernel[token_and_head_grid(num_tokens, num_heads // tile)](
        positions_ptr=positions,
        cos_sin_cache_ptr=cos_sin_cache,
        token_to_req_ptr=layout.token_to_req,
        attn_output_ptr=attn_output,
        num_tokens=num_tokens,
        NUM_HEADS=num_heads,
        TILE=tile,
    )
