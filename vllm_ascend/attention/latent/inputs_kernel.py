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
    plain = tl.arange(0, triton.next_power_of_2(PLAIN))[None, :]
    rope, columns = tl.arange(0, ROPE)[None, :], tl.arange(0, LATENT)
    gain = tl.load(weight + columns).to(tl.float32)
    for token in range(tl.program_id(0), num_tokens, tl.num_programs(0)):
        row = tl.cast(token, tl.int64)
        cos, sin = load_angles(table, tl.load(positions + row), ROPE // 2)
        source = query + row * HEADS * (PLAIN + ROPE)
        plain_row = plain_out + row * PADDED_HEADS * PLAIN
        rope_row = rope_out + row * PADDED_HEADS * ROPE
        for start in range(0, PADDED_HEADS, TILE):
            heads = start + tl.arange(0, TILE)[:, None]
            offsets, real = heads * (PLAIN + ROPE), heads < HEADS
            kept = tl.load(source + offsets + plain, mask=real & (plain < PLAIN), other=0.0)
            tl.store(plain_row + heads * PLAIN + plain, kept, mask=plain < PLAIN)
            pairs = tl.load(source + PLAIN + offsets + rope, mask=real, other=0.0)
            tl.store(rope_row + heads * ROPE + rope, rotate_pairs(pairs, cos, sin))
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
    table: Tensor,
    query: Tensor,
    kv: Tensor,
    weight: Tensor,
    eps: float,
    slots: Tensor,
    planes: list[Tensor],
    index_key: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Writes `kv`'s normed latent, its rotated key and any `index_key` to their `planes`.

    Returns the plain and the rotated part of `query`, with zero heads up to a power of two.
    """
    tiling.check_positions(positions, query)
    (num_tokens, heads, size), latent, rope = query.shape, len(weight), table.shape[1]
    widths = [latent, rope, *([] if index_key is None else [index_key.shape[1]])]
    fits = all(p.is_contiguous() and p.shape[-1] == n for p, n in zip(planes, widths, strict=False))
    if not fits or len(planes) < len(widths) or kv.shape != (num_tokens, latent + rope):
        raise ValueError(f"kv {tuple(kv.shape)} and its cache are not contiguous rows of {widths}")
    padded, kv = triton.next_power_of_2(heads), tiling.dense_rows(kv)
    plain_out, rope_out = (query.new_empty(num_tokens, padded, n) for n in (size - rope, rope))
    index = (None, None) if index_key is None else (index_key.contiguous(), planes[2])
    latent_inputs_kernel[tiling.token_grid(num_tokens)](
        *(positions.contiguous(), table.contiguous(), query.contiguous(), kv, weight, slots),
        *(plain_out, rope_out, *planes[:2], *index, eps, num_tokens, len(slots), kv.stride(0)),
        HEADS=heads,
        PADDED_HEADS=padded,
        TILE=tiling.heads_per_tile(padded, 2 * rope),
        PLAIN=size - rope,
        ROPE=rope,
        LATENT=latent,
        INDEX=widths[-1],
    )
    return plain_out, rope_out
