"""What happens to each row before attention and after it: norms, rotations and cache writes."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from vllm_ascend.attention.deepseek_v4.kernels.keys import PAGE, Layout, place_by_phase
from vllm_ascend.attention.latent import limits
from vllm_ascend.kernels.layers.head_math import load_angles, rotate_pairs
from vllm_ascend.kernels.layers.tiling import check_positions, token_grid

HEAD = tl.constexpr(limits.LATENT_SIZE)
ROPE = tl.constexpr(limits.ROPE_SIZE)
INDEX = tl.constexpr(limits.INDEX_SIZE)
NULL_BLOCK = tl.constexpr(PAGE.value * HEAD.value)  # Values. They stay zero: one key is the sink.
HEADS_IN_A_TILE = 4


@triton.jit
def store_key(target, key, end, weight, eps, cos, sin, SIZE: tl.constexpr):
    """Normalises an fp32 key, and rotates its `end`, which the compiler cannot slice off it."""
    columns = tl.arange(0, SIZE)
    last = SIZE - ROPE + tl.arange(0, ROPE)
    scale = tl.rsqrt(tl.sum(key * key, axis=0) * (1.0 / SIZE) + eps)
    key *= scale * tl.load(weight + columns).to(tl.float32)
    end *= scale * tl.load(weight + last).to(tl.float32)
    tl.store(target + columns, key, mask=columns < SIZE - ROPE)
    tl.store(target + last[None, :], rotate_pairs(end[None, :], cos, sin))


@triton.jit
def _sink_terms(sinks, dtype: tl.constexpr):
    """The operator has no sinks. These meet a key of ones, and two terms keep 16 bits."""
    logits = sinks * HEAD**0.5
    lanes = tl.arange(0, ROPE).to(tl.float32)[None, :]
    high = logits.to(dtype).to(tl.float32)
    return tl.where(lanes == 0.0, high, tl.where(lanes == 1.0, logits - high, 0.0))


@triton.jit
def _store_state(source, states, slot, WIDTH: tl.constexpr):
    if slot * WIDTH >= NULL_BLOCK:
        lanes = tl.arange(0, WIDTH)
        tl.store(states + slot * WIDTH + lanes, tl.load(source + lanes))


@triton.jit(
    do_not_specialize=["positions", "starts", "slots", "state_slots", "index_slots", "rows"]
)
def compressed_inputs_kernel(
    positions,
    table,
    kv,
    weight,
    eps,
    window,
    slots,
    rows,
    requests=None,
    starts=None,
    query=None,
    sinks=None,
    sink_query=None,
    scores=None,
    states=None,
    state_slots=None,
    index_states=None,
    index_slots=None,
    index_query=None,
    placed_query=None,
    placed_weights=None,
    KV_STRIDE: tl.constexpr = 0,
    HEADS: tl.constexpr = 0,
    TILE: tl.constexpr = 0,
    STATE: tl.constexpr = 0,
    INDEX_HEADS: tl.constexpr = 0,
):
    columns = tl.arange(0, HEAD)
    rope = tl.arange(0, ROPE)[None, :]
    for token in range(tl.program_id(0), rows, tl.num_programs(0)):
        row = tl.cast(token, tl.int64)
        request = tl.full((), 0, tl.int32)
        if requests is not None:
            request = tl.load(requests + row)
        if request >= 0:
            cos, sin = load_angles(table, tl.load(positions + row), ROPE // 2)
            if tl.load(slots + row) >= PAGE:
                key = tl.load(kv + row * KV_STRIDE + columns).to(tl.float32)
                end = tl.load(kv + row * KV_STRIDE + HEAD - ROPE + tl.arange(0, ROPE))
                target = window + tl.load(slots + row) * HEAD
                store_key(target, key, end.to(tl.float32), weight, eps, cos, sin, HEAD)
            if query is not None:
                for first in range(0, HEADS, TILE):
                    heads = first + tl.arange(0, TILE)[:, None]
                    own = query + row * HEADS * HEAD + heads * HEAD
                    whole = tl.load(own + columns[None, :]).to(tl.float32)
                    turned = rotate_pairs(tl.load(own + HEAD - ROPE + rope), cos, sin)
                    scale = tl.rsqrt(tl.sum(whole * whole, axis=1) * (1.0 / HEAD) + eps)[:, None]
                    tl.store(own + columns[None, :], whole * scale, columns[None, :] < HEAD - ROPE)
                    tl.store(own + HEAD - ROPE + rope, turned * scale)
                    terms = _sink_terms(tl.load(sinks + heads), sink_query.dtype.element_ty)
                    tl.store(sink_query + row * HEADS * ROPE + heads * ROPE + rope, terms)
            if scores is not None:
                source = scores + row * (STATE + (INDEX_HEADS > 0) * (4 * INDEX + INDEX_HEADS))
                _store_state(source, states, tl.load(state_slots + row), STATE)
                if index_query is not None:
                    slot = tl.load(index_slots + row)
                    _store_state(source + STATE, index_states, slot, 4 * INDEX)
                    place = place_by_phase(starts, request, token)
                    index_heads = tl.arange(0, INDEX_HEADS)
                    weights = tl.load(source + STATE + 4 * INDEX + index_heads)
                    tl.store(placed_weights + place * INDEX_HEADS + index_heads, weights)
                    for head in range(0, INDEX_HEADS, 2 * TILE):
                        halves = (head + tl.arange(0, 2 * TILE)[:, None]) * INDEX + rope
                        given = index_query + row * INDEX_HEADS * INDEX + halves
                        placed = placed_query + place * INDEX_HEADS * INDEX + halves
                        tl.store(placed, tl.load(given))
                        tl.store(placed + ROPE, rotate_pairs(tl.load(given + ROPE), cos, sin))


@triton.jit(do_not_specialize=["positions", "rows"])
def turn_back_kernel(
    positions, table, requests, mixed, rows, HEADS: tl.constexpr, TILE: tl.constexpr
):
    for token in range(tl.program_id(0), rows, tl.num_programs(0)):
        row = tl.cast(token, tl.int64)
        own = mixed + row * HEADS * HEAD
        if tl.load(requests + row) >= 0:
            cos, sin = load_angles(table, tl.load(positions + row), ROPE // 2)
            for first in range(0, HEADS, TILE):
                heads = first + tl.arange(0, TILE)[:, None]
                ends = own + heads * HEAD + HEAD - ROPE + tl.arange(0, ROPE)[None, :]
                tl.store(ends, rotate_pairs(tl.load(ends), cos, -sin))
        else:
            for first in range(0, HEADS, TILE):
                zeros = tl.zeros((TILE * HEAD,), mixed.dtype.element_ty)
                tl.store(own + first * HEAD + tl.arange(0, TILE * HEAD), zeros)


class Paged(NamedTuple):
    """One cache in one step."""

    cache: Tensor
    slots: Tensor
    block_table: Tensor


class Keys(NamedTuple):
    """A step's keys, with what norms and rotates them, and their slots in the window's cache."""

    positions: Tensor
    cos_sin_cache: Tensor
    kv: Tensor
    weight: Tensor
    eps: float
    window: Tensor
    slots: Tensor


def store_keys(keys: Keys, **kernel_args: Any) -> None:
    """Norms, rotates and stores the keys. Any `kernel_args` add work to the same launch."""
    kv = keys.kv
    check_positions(keys.positions, kv)
    compressed_inputs_kernel[token_grid(len(kv))](
        *keys, len(kv), KV_STRIDE=kv.stride(0), **kernel_args
    )


def prepare_rows(
    keys: Keys,
    layout: Layout,
    query: Tensor,
    sinks: Tensor,
    states: list[Paged],
    scores: Tensor | None = None,
    index_query: Tensor | None = None,
) -> list[Tensor]:
    """Does `store_keys(keys)`, finishes `query` in place, and stores `scores` in `states`.

    Returns the query for the sink, then any indexer's query and weights in the order of its phases.
    """
    rows, num_heads, _ = query.shape
    sink_query = query.new_empty(rows, num_heads, ROPE.value)
    outputs = [sink_query]
    kernel_args: dict[str, Any] = dict(
        requests=layout.requests,
        query=query,
        sinks=sinks,
        sink_query=sink_query,
        scores=scores,
        HEADS=num_heads,
        TILE=min(num_heads, HEADS_IN_A_TILE),
    )
    if states:
        kernel_args.update(
            states=states[0].cache, state_slots=states[0].slots, STATE=states[0].cache.shape[-1]
        )
    if index_query is not None:
        placed_query = torch.empty_like(index_query)
        placed_weights = query.new_empty(index_query.shape[:2])
        outputs += [placed_query, placed_weights]
        kernel_args.update(
            starts=layout.starts,
            index_states=states[1].cache,
            index_slots=states[1].slots,
            index_query=index_query,
            placed_query=placed_query,
            placed_weights=placed_weights,
            INDEX_HEADS=index_query.shape[1],
        )
    store_keys(keys, **kernel_args)
    return outputs


def turn_back(
    positions: Tensor, cos_sin_cache: Tensor, layout: Layout, attn_output: Tensor
) -> None:
    """The values are the keys, so the result is rotated. This also clears the rows of padding."""
    rows, num_heads, _ = attn_output.shape
    turn_back_kernel[token_grid(rows)](
        positions,
        cos_sin_cache,
        layout.requests,
        attn_output,
        rows,
        HEADS=num_heads,
        TILE=min(num_heads, HEADS_IN_A_TILE),
    )
