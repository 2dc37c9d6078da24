"""A draft's context keys, normalised and rotated for all of its layers in one launch."""

# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl

from vllm_ascend.kernels.layers.head_math import (
    copy_heads,
    load_halves,
    load_weight,
    norm_rotate_heads,
)
from vllm_ascend.kernels.layers.tiling import (
    QUERY_TILE,
    check_positions,
    head_layout,
    heads_per_tile,
    normed_width,
    token_grid,
)


@triton.jit(do_not_specialize=["positions", "num_tokens"])
def context_norm_rotary_kernel(
    positions,
    cos_sin_cache,
    kv,
    k_weights,
    k_out,
    v_out,
    eps,
    num_tokens,
    LAYERS: tl.constexpr,
    HEADS: tl.constexpr,
    TILE: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK: tl.constexpr,
    PASS_BLOCK: tl.constexpr,
):
    WIDTH: tl.constexpr = HEADS * HEAD_SIZE
    for token in range(tl.program_id(0), num_tokens, tl.num_programs(0)):
        row = tl.cast(token, tl.int64)
        cos, sin = load_halves(cos_sin_cache + tl.load(positions + row) * 2 * HALF, HALF, BLOCK)
        for layer in range(LAYERS):
            weight = k_weights + layer * HEAD_SIZE
            first, second, rest = load_weight(weight, HEAD_SIZE, HALF, BLOCK, PASS_BLOCK, False)
            source = kv + (row * LAYERS + layer) * 2 * WIDTH
            offset = (layer * num_tokens + row) * WIDTH
            norm_rotate_heads(
                source, k_out + offset, first, second, rest, cos, sin, eps,
                HEADS, TILE, HEAD_SIZE, HEAD_SIZE, HALF, BLOCK,
            )  # fmt: skip
            source += WIDTH
            copy_heads(source, v_out + offset, HEADS, TILE, HEAD_SIZE, HEAD_SIZE, HEAD_BLOCK)


def norm_rotate_context(
    positions: torch.Tensor,
    kv: torch.Tensor,
    k_weights: torch.Tensor,
    eps: float,
    cos_sin_cache: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Turn (tokens, layers, 2, heads, head_size) into K and V, each with layers first."""
    check_positions(positions, kv, "kv")
    num_tokens, layers, planes, heads, head_size = kv.shape
    rotary_dim = cos_sin_cache.shape[1]
    if planes != 2 or k_weights.shape != (layers, head_size) or rotary_dim > head_size:
        raise ValueError(
            f"kv {tuple(kv.shape)} does not match weights {tuple(k_weights.shape)} "
            f"and rotary dimension {rotary_dim}"
        )

    k, v = (kv.new_empty(layers, num_tokens, heads, head_size) for _ in range(2))
    if num_tokens == 0:
        return k, v

    context_norm_rotary_kernel[token_grid(num_tokens)](
        positions.contiguous(),
        cos_sin_cache.contiguous(),
        kv.contiguous(),
        k_weights.contiguous(),
        k,
        v,
        eps,
        num_tokens,
        LAYERS=layers,
        HEADS=heads,
        TILE=heads_per_tile(heads, normed_width(head_size, rotary_dim), QUERY_TILE),
        HEAD_BLOCK=triton.next_power_of_2(head_size),
        **head_layout(head_size, rotary_dim),
    )
    return k, v
