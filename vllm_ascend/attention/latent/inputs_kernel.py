"""Latent attention's split, norm, rotary embedding and cache writes in one launch."""

import triton
import triton.language as tl
from torch import Tensor

from vllm_ascend.kernels.layers import tiling
from vllm_ascend.kernels.layers.head_math import load_angles, rotate_pairs


@triton.jit(do_not_specialize=["positions", "slot_mapping", "num_tokens", "num_slots", "kv_stride"])
def latent_inputs_kernel(
    positions,
    cos_sin_cache,
    query,
    kv,
    weight,
    slot_mapping,
    q_nope_out,
    q_pe_out,
    kv_c_cache,
    k_pe_cache,
    index_key,
    index_key_cache,
    eps,
    num_tokens,
    num_slots,
    kv_stride,
    NUM_HEADS: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    HEADS_PER_TILE: tl.constexpr,
    NOPE_DIM: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    KV_LORA_RANK: tl.constexpr,
    INDEX_DIM: tl.constexpr,
):
    nope_dims = tl.arange(0, triton.next_power_of_2(NOPE_DIM))[None, :]
    rope_dims = tl.arange(0, ROPE_DIM)[None, :]
    latent_dims = tl.arange(0, KV_LORA_RANK)
    norm_weight = tl.load(weight + latent_dims).to(tl.float32)
    for token in range(tl.program_id(0), num_tokens, tl.num_programs(0)):
        row = tl.cast(token, tl.int64)
        cos, sin = load_angles(cos_sin_cache, tl.load(positions + row), ROPE_DIM // 2)
        query_row = query + row * NUM_HEADS * (NOPE_DIM + ROPE_DIM)
        q_nope_row = q_nope_out + row * PADDED_HEADS * NOPE_DIM
        q_pe_row = q_pe_out + row * PADDED_HEADS * ROPE_DIM
        for start in range(0, PADDED_HEADS, HEADS_PER_TILE):
            heads = start + tl.arange(0, HEADS_PER_TILE)[:, None]
            offsets = heads * (NOPE_DIM + ROPE_DIM)
            is_real = heads < NUM_HEADS
            q_nope = tl.load(
                query_row + offsets + nope_dims, mask=is_real & (nope_dims < NOPE_DIM), other=0.0
            )
            tl.store(q_nope_row + heads * NOPE_DIM + nope_dims, q_nope, mask=nope_dims < NOPE_DIM)
            q_pe = tl.load(query_row + NOPE_DIM + offsets + rope_dims, mask=is_real, other=0.0)
            tl.store(q_pe_row + heads * ROPE_DIM + rope_dims, rotate_pairs(q_pe, cos, sin))
        if token < num_slots:
            slot = tl.load(slot_mapping + row).to(tl.int64)
            if slot >= 0:  # Padding has slot -1.
                kv_c = tl.load(kv + row * kv_stride + latent_dims).to(tl.float32)
                inverse_rms = tl.rsqrt(tl.sum(kv_c * kv_c, axis=0) / KV_LORA_RANK + eps)
                kv_c = kv_c * inverse_rms * norm_weight
                tl.store(kv_c_cache + slot * KV_LORA_RANK + latent_dims, kv_c)
                k_pe = tl.load(kv + row * kv_stride + KV_LORA_RANK + rope_dims)
                tl.store(k_pe_cache + slot * ROPE_DIM + rope_dims, rotate_pairs(k_pe, cos, sin))
                if index_key is not None:
                    index_dims = tl.arange(0, INDEX_DIM)
                    key = tl.load(index_key + row * INDEX_DIM + index_dims)
                    tl.store(index_key_cache + slot * INDEX_DIM + index_dims, key)


def store_and_rotate(
    positions: Tensor,
    cos_sin_cache: Tensor,
    query: Tensor,
    kv: Tensor,
    weight: Tensor,
    eps: float,
    slot_mapping: Tensor,
    planes: list[Tensor],
    index_key: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Writes `kv`'s normed latent, its rotated key and any `index_key` to their `planes`.

    Returns `query` as q_nope and a rotated q_pe, with heads of zeros up to a power of two.
    """
    tiling.check_positions(positions, query)
    num_tokens, num_heads, head_dim = query.shape
    kv_lora_rank = len(weight)
    rope_dim = cos_sin_cache.shape[1]
    widths = [kv_lora_rank, rope_dim]
    if index_key is not None:
        widths.append(index_key.shape[1])
    planes_fit = len(planes) >= len(widths) and all(
        plane.is_contiguous() and plane.shape[-1] == width
        for plane, width in zip(planes, widths, strict=False)
    )
    if not planes_fit or kv.shape != (num_tokens, kv_lora_rank + rope_dim):
        raise ValueError(f"kv {tuple(kv.shape)} and its cache are not contiguous rows of {widths}")
    padded_heads = triton.next_power_of_2(num_heads)
    kv = tiling.dense_rows(kv)
    q_nope = query.new_empty(num_tokens, padded_heads, head_dim - rope_dim)
    q_pe = query.new_empty(num_tokens, padded_heads, rope_dim)
    index_key_cache = None
    if index_key is not None:
        index_key = index_key.contiguous()
        index_key_cache = planes[2]
    latent_inputs_kernel[tiling.token_grid(num_tokens)](
        positions.contiguous(),
        cos_sin_cache.contiguous(),
        query.contiguous(),
        kv,
        weight,
        slot_mapping,
        q_nope,
        q_pe,
        planes[0],
        planes[1],
        index_key,
        index_key_cache,
        eps,
        num_tokens,
        len(slot_mapping),
        kv.stride(0),
        NUM_HEADS=num_heads,
        PADDED_HEADS=padded_heads,
        HEADS_PER_TILE=tiling.heads_per_tile(padded_heads, 2 * rope_dim),
        NOPE_DIM=head_dim - rope_dim,
        ROPE_DIM=rope_dim,
        KV_LORA_RANK=kv_lora_rank,
        INDEX_DIM=widths[-1],
    )
    return q_nope, q_pe
