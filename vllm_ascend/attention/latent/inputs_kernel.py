"""Latent attention's split, norm, rotary embedding and cache writes in one launch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vllm_ascend.attention.latent import packed_rows
from vllm_ascend.kernels.layers import tiling
from vllm_ascend.kernels.layers.head_math import load_angles, rotate_pairs


@triton.jit
def store_quantized(codes_out, scales_out, kv_c, TILE_SIZE: tl.constexpr):
    """Each tile gets the scale that makes its largest magnitude 127."""
    NUM_TILES: tl.constexpr = kv_c.shape[0] // TILE_SIZE
    tiles = tl.reshape(kv_c, (NUM_TILES, TILE_SIZE))
    # The floor keeps a tile of zeros from dividing by zero.
    scales = tl.maximum(tl.max(tl.abs(tiles), axis=1), 1e-30) / 127
    codes = tl.floor(tiles / scales[:, None] + 0.5)  # The cast alone would round towards zero.
    codes = tl.reshape(codes, (kv_c.shape[0],)).to(tl.int8)
    tl.store(codes_out + tl.arange(0, kv_c.shape[0]), codes)
    tl.store(scales_out + tl.arange(0, NUM_TILES), scales)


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
    scale_cache,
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
    QUANT_TILE_SIZE: tl.constexpr,
    Q_NOPE_STRIDE: tl.constexpr,  # Between heads.
    Q_PE_STRIDE: tl.constexpr,
    KV_C_STRIDE: tl.constexpr,  # Between slots.
    K_PE_STRIDE: tl.constexpr,
    SCALE_STRIDE: tl.constexpr,
):
    nope_dims = tl.arange(0, triton.next_power_of_2(NOPE_DIM))[None, :]
    is_nope = nope_dims < NOPE_DIM
    rope_dims = tl.arange(0, ROPE_DIM)[None, :]
    latent_dims = tl.arange(0, KV_LORA_RANK)
    norm_weight = tl.load(weight + latent_dims).to(tl.float32)
    for token in range(tl.program_id(0), num_tokens, tl.num_programs(0)):
        row = tl.cast(token, tl.int64)
        if cos_sin_cache is not None:
            cos, sin = load_angles(cos_sin_cache, tl.load(positions + row), ROPE_DIM // 2)
        query_row = query + row * NUM_HEADS * (NOPE_DIM + ROPE_DIM)
        q_nope_row = q_nope_out + row * PADDED_HEADS * Q_NOPE_STRIDE
        q_pe_row = q_pe_out + row * PADDED_HEADS * Q_PE_STRIDE
        for start in range(0, PADDED_HEADS, HEADS_PER_TILE):
            heads = start + tl.arange(0, HEADS_PER_TILE)[:, None]
            offsets = heads * (NOPE_DIM + ROPE_DIM)
            is_real = heads < NUM_HEADS
            q_nope = tl.load(query_row + offsets + nope_dims, mask=is_real & is_nope, other=0.0)
            tl.store(q_nope_row + heads * Q_NOPE_STRIDE + nope_dims, q_nope, mask=is_nope)
            q_pe = tl.load(query_row + NOPE_DIM + offsets + rope_dims, mask=is_real, other=0.0)
            if cos_sin_cache is not None:
                q_pe = rotate_pairs(q_pe, cos, sin)
            tl.store(q_pe_row + heads * Q_PE_STRIDE + rope_dims, q_pe)
        if token < num_slots:
            slot = tl.load(slot_mapping + row).to(tl.int64)
            if slot >= 0:  # Padding has slot -1.
                kv_c = tl.load(kv + row * kv_stride + latent_dims).to(tl.float32)
                inverse_rms = tl.rsqrt(tl.sum(kv_c * kv_c, axis=0) / KV_LORA_RANK + eps)
                kv_c = kv_c * inverse_rms * norm_weight
                kv_c_out = kv_c_cache + slot * KV_C_STRIDE
                if scale_cache is None:
                    tl.store(kv_c_out + latent_dims, kv_c)
                else:
                    scales_out = scale_cache + slot * SCALE_STRIDE
                    store_quantized(kv_c_out, scales_out, kv_c, QUANT_TILE_SIZE)
                k_pe = tl.load(kv + row * kv_stride + KV_LORA_RANK + rope_dims)
                if cos_sin_cache is not None:
                    k_pe = rotate_pairs(k_pe, cos, sin)
                tl.store(k_pe_cache + slot * K_PE_STRIDE + rope_dims, k_pe)
                if index_key is not None:
                    index_dims = tl.arange(0, INDEX_DIM)
                    key = tl.load(index_key + row * INDEX_DIM + index_dims)
                    tl.store(index_key_cache + slot * INDEX_DIM + index_dims, key)


def store_and_rotate(
    positions: Tensor,
    cos_sin_cache: Tensor | None,
    query: Tensor,
    kv: Tensor,
    weight: Tensor,
    eps: float,
    slot_mapping: Tensor,
    planes: list[Tensor],
    index_key: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Writes `kv`'s normed latent, its rotated key and any `index_key` to their `planes`.

    Returns `query` as q_nope and a rotated q_pe, with heads of zeros up to a power of two. The
    int8 cache's operator wants them joined, so there each head of q_nope ends with its q_pe.
    Without a `cos_sin_cache`, nothing is rotated.
    """
    tiling.check_positions(positions, query)
    num_tokens, num_heads, head_dim = query.shape
    kv_lora_rank = len(weight)
    rope_dim = kv.shape[1] - kv_lora_rank if cos_sin_cache is None else cos_sin_cache.shape[1]
    nope_dim = head_dim - rope_dim
    padded_heads = triton.next_power_of_2(num_heads)
    if planes[0].dtype == torch.int8:
        kv_c_cache, k_pe_cache, scale_cache = packed_rows.split(planes[0], query.dtype)
        q_nope = query.new_empty(num_tokens, padded_heads, head_dim)
        q_pe = q_nope[..., nope_dim:]
    else:
        kv_c_cache, k_pe_cache, scale_cache = planes[0], planes[1], None
        q_nope = query.new_empty(num_tokens, padded_heads, nope_dim)
        q_pe = query.new_empty(num_tokens, padded_heads, rope_dim)

    widths = [kv_lora_rank, rope_dim]
    caches = [kv_c_cache, k_pe_cache]
    index_key_cache = None
    if index_key is not None:
        index_key = index_key.contiguous()
        index_key_cache = planes[-1]
        widths.append(index_key.shape[1])
        caches.append(index_key_cache)
    if (
        kv.shape != (num_tokens, kv_lora_rank + rope_dim)
        or [cache.shape[-1] for cache in caches] != widths
        or not all(plane.is_contiguous() for plane in planes)
    ):
        raise ValueError(f"kv {tuple(kv.shape)} and its cache are not contiguous rows of {widths}")

    kv = tiling.dense_rows(kv)
    latent_inputs_kernel[tiling.token_grid(num_tokens)](
        positions.contiguous(),
        None if cos_sin_cache is None else cos_sin_cache.contiguous(),
        query.contiguous(),
        kv,
        weight,
        slot_mapping,
        q_nope,
        q_pe,
        kv_c_cache,
        k_pe_cache,
        scale_cache,
        index_key,
        index_key_cache,
        eps,
        num_tokens,
        len(slot_mapping),
        kv.stride(0),
        NUM_HEADS=num_heads,
        PADDED_HEADS=padded_heads,
        HEADS_PER_TILE=tiling.heads_per_tile(padded_heads, 2 * rope_dim),
        NOPE_DIM=nope_dim,
        ROPE_DIM=rope_dim,
        KV_LORA_RANK=kv_lora_rank,
        INDEX_DIM=widths[-1],
        QUANT_TILE_SIZE=packed_rows.TILE_SIZE,
        Q_NOPE_STRIDE=q_nope.stride(1),
        Q_PE_STRIDE=q_pe.stride(1),
        KV_C_STRIDE=kv_c_cache.stride(-2),
        K_PE_STRIDE=k_pe_cache.stride(-2),
        SCALE_STRIDE=0 if scale_cache is None else scale_cache.stride(-2),
    )
    return q_nope, q_pe
