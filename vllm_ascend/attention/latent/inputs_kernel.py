"""Latent attention's split, norm, rotary embedding and cache writes in one launch."""

import triton
import triton.language as tl
from torch import Tensor

from vllm_ascend.kernels.layers import tiling
from vllm_ascend.kernels.layers.head_math import load_angles, rotate_pairs


@triton.jit(do_not_specialize=["positions", "slots", "num_tokens", "num_slots", "kv_stride"])
def latent_inputs_kernel(
    positions,
    table,
    query,
    kv,
    weight,
    slots,
    plain_out,
    rope_out,
    latents,
    ropes,
    index_key,
    index_keys,
    eps,
    num_tokens,
    num_slots,
    kv_stride,
    HEADS: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    TILE: tl.constexpr,
    PLAIN: tl.constexpr,
    ROPE: tl.constexpr,
    LATENT: tl.constexpr,
    INDEX: tl.constexpr,
):
    nope = tl.arange(0, triton.next_power_of_2(PLAIN))[None, :]
    rope = tl.arange(0, ROPE)[None, :]
    columns = tl.arange(0, LATENT)
    gain = tl.load(weight + columns).to(tl.float32)
    for token in range(tl.program_id(0), num_tokens, tl.num_programs(0)):
        row = tl.cast(token, tl.int64)
        cos, sin = load_angles(table, tl.load(positions + row), ROPE // 2)
        source = query + row * HEADS * (PLAIN + ROPE)
        q_nope_row = plain_out + row * PADDED_HEADS * PLAIN
        q_pe_row = rope_out + row * PADDED_HEADS * ROPE
        for start in range(0, PADDED_HEADS, TILE):
            heads = start + tl.arange(0, TILE)[:, None]
            offsets = heads * (PLAIN + ROPE)
            real = heads < HEADS
            q_nope = tl.load(source + offsets + nope, mask=real & (nope < PLAIN), other=0.0)
            tl.store(q_nope_row + heads * PLAIN + nope, q_nope, mask=nope < PLAIN)
            q_pe = tl.load(source + PLAIN + offsets + rope, mask=real, other=0.0)
            tl.store(q_pe_row + heads * ROPE + rope, rotate_pairs(q_pe, cos, sin))
        if token < num_slots:
            slot = tl.load(slots + row).to(tl.int64)
            if slot >= 0:  # Padding has slot -1.
                latent = tl.load(kv + row * kv_stride + columns).to(tl.float32)
                scale = tl.rsqrt(tl.sum(latent * latent, axis=0) / LATENT + eps)
                tl.store(latents + slot * LATENT + columns, latent * scale * gain)
                key = tl.load(kv + row * kv_stride + LATENT + rope)
                tl.store(ropes + slot * ROPE + rope, rotate_pairs(key, cos, sin))
                if index_key is not None:
                    index = tl.arange(0, INDEX)
                    stored = tl.load(index_key + row * INDEX + index)
                    tl.store(index_keys + slot * INDEX + index, stored)


def store_and_rotate(
    positions: Tensor,
    cos_sin_cache: Tensor,
    query: Tensor,
    kv: Tensor,
    weight: Tensor,
    eps: float,
    slots: Tensor,
    planes: list[Tensor],
    index_key: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Writes `kv`'s normed latent, its rotated key and any `index_key` to their `planes`.

    Returns `query` as q_nope and a rotated q_pe, with heads of zeros up to a power of two.
    """
    tiling.check_positions(positions, query)
    num_tokens, num_heads, head_dim = query.shape
    latent_dim = len(weight)
    rope_dim = cos_sin_cache.shape[1]
    widths = [latent_dim, rope_dim]
    if index_key is not None:
        widths.append(index_key.shape[1])
    planes_fit = len(planes) >= len(widths) and all(
        plane.is_contiguous() and plane.shape[-1] == width
        for plane, width in zip(planes, widths, strict=False)
    )
    if not planes_fit or kv.shape != (num_tokens, latent_dim + rope_dim):
        raise ValueError(f"kv {tuple(kv.shape)} and its cache are not contiguous rows of {widths}")
    padded_heads = triton.next_power_of_2(num_heads)
    kv = tiling.dense_rows(kv)
    q_nope = query.new_empty(num_tokens, padded_heads, head_dim - rope_dim)
    q_pe = query.new_empty(num_tokens, padded_heads, rope_dim)
    index_cache = None
    if index_key is not None:
        index_key = index_key.contiguous()
        index_cache = planes[2]
    latent_inputs_kernel[tiling.token_grid(num_tokens)](
        positions.contiguous(),
        cos_sin_cache.contiguous(),
        query.contiguous(),
        kv,
        weight,
        slots,
        q_nope,
        q_pe,
        planes[0],
        planes[1],
        index_key,
        index_cache,
        eps,
        num_tokens,
        len(slots),
        kv.stride(0),
        HEADS=num_heads,
        PADDED_HEADS=padded_heads,
        TILE=tiling.heads_per_tile(padded_heads, 2 * rope_dim),
        PLAIN=head_dim - rope_dim,
        ROPE=rope_dim,
        LATENT=latent_dim,
        INDEX=widths[-1],
    )
    return q_nope, q_pe
