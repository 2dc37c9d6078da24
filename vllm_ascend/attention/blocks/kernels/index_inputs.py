"""Normalises and rotates the indexer's query and key, and stores the key."""

import triton
import triton.language as tl
from torch import Tensor

from vllm_ascend.kernels.layers import tiling
from vllm_ascend.kernels.layers.head_math import load_angles, load_row


@triton.jit
def _norm_rotate(head_ptr, weight_ptr, cos, sin, eps, SIZE: tl.constexpr, HALF: tl.constexpr):
    """The two halves that rotate, and the whole head as it is before the rotation."""
    head = load_row(head_ptr, SIZE)
    scale = tl.rsqrt(tl.sum(head * head, axis=1, keep_dims=True) / SIZE + eps)
    x1 = load_row(head_ptr, HALF) * scale * (1.0 + load_row(weight_ptr, HALF))
    x2 = load_row(head_ptr + HALF, HALF) * scale * (1.0 + load_row(weight_ptr + HALF, HALF))
    normed = head * scale * (1.0 + load_row(weight_ptr, SIZE))
    return x1 * cos - x2 * sin, x2 * cos + x1 * sin, normed


@triton.jit
def _store(head_ptrs, x1, x2, normed, SIZE: tl.constexpr, HALF: tl.constexpr):
    halves = tl.arange(0, triton.next_power_of_2(HALF))[None, :]
    columns = tl.arange(0, SIZE)[None, :]
    tl.store(head_ptrs + halves, x1, mask=halves < HALF)
    tl.store(head_ptrs + HALF + halves, x2, mask=halves < HALF)
    if 2 * HALF < SIZE:
        tl.store(head_ptrs + columns, normed, mask=columns >= 2 * HALF)


@triton.jit(do_not_specialize=["positions_ptr", "slot_mapping_ptr", "num_tokens", "num_slots"])
def index_inputs_kernel(
    positions_ptr,
    cos_sin_cache_ptr,
    query_ptr,
    key_ptr,
    row_stride,
    q_weight_ptr,
    k_weight_ptr,
    slot_mapping_ptr,
    key_cache_ptr,
    signed_query_ptr,
    eps,
    num_tokens,
    num_slots,
    SIZE: tl.constexpr,
    HALF: tl.constexpr,
):
    for token in range(tl.program_id(0), num_tokens, tl.num_programs(0)):
        row = tl.cast(token, tl.int64)
        cos, sin = load_angles(cos_sin_cache_ptr, tl.load(positions_ptr + row), HALF)
        q1, q2, query = _norm_rotate(
            query_ptr + row * row_stride, q_weight_ptr, cos, sin, eps, SIZE, HALF
        )
        _store(signed_query_ptr + row * 2 * SIZE, q1, q2, query, SIZE, HALF)
        _store(signed_query_ptr + (row * 2 + 1) * SIZE, -q1, -q2, -query, SIZE, HALF)
        if token < num_slots:
            slot = tl.load(slot_mapping_ptr + row).to(tl.int64)
            if slot >= 0:
                k1, k2, key = _norm_rotate(
                    key_ptr + row * row_stride, k_weight_ptr, cos, sin, eps, SIZE, HALF
                )
                _store(key_cache_ptr + slot * SIZE, k1, k2, key, SIZE, HALF)


def store_index_key(
    positions: Tensor,
    cos_sin_cache: Tensor,
    query: Tensor,
    key: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    eps: float,
    slot_mapping: Tensor,
    key_cache: Tensor,
) -> Tensor:
    """Returns the query and its negative as two heads. Both norms scale by one plus their weight.

    `query` and `key` are columns of one projection's result. Negative slots are skipped.
    """
    tiling.check_positions(positions, query)
    num_tokens, size = query.shape
    assert key.stride() == query.stride() and key.stride(1) == 1
    signed_query = query.new_empty(num_tokens, 2, size)
    index_inputs_kernel[tiling.token_grid(num_tokens)](
        positions_ptr=positions.contiguous(),
        cos_sin_cache_ptr=cos_sin_cache,
        query_ptr=query,
        key_ptr=key,
        row_stride=query.stride(0),
        q_weight_ptr=q_weight,
        k_weight_ptr=k_weight,
        slot_mapping_ptr=slot_mapping,
        key_cache_ptr=key_cache,
        signed_query_ptr=signed_query,
        eps=eps,
        num_tokens=num_tokens,
        num_slots=len(slot_mapping),
        SIZE=size,
        HALF=cos_sin_cache.shape[1] // 2,
    )
    return signed_query
