"""Device functions over one token's heads, inlined into the rotary kernels."""

# mypy: allow-untyped-defs

import triton
import triton.language as tl


@triton.jit
def load_halves(row, HALF: tl.constexpr, BLOCK: tl.constexpr):
    """The two halves of a row (cos and sin, or a norm weight), each fp32 (1, BLOCK)."""
    columns = tl.arange(0, BLOCK)
    first = tl.load(row + columns, mask=columns < HALF, other=0.0)
    second = tl.load(row + HALF + columns, mask=columns < HALF, other=0.0)
    return first.to(tl.float32)[None, :], second.to(tl.float32)[None, :]


@triton.jit
def copy_heads(
    source,
    target,
    HEADS: tl.constexpr,
    TILE: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Copy the first WIDTH elements of each head."""
    columns = tl.arange(0, BLOCK)[None, :]
    for start in range(0, HEADS, TILE):
        heads = start + tl.arange(0, TILE)[:, None]
        offsets = heads * HEAD_SIZE + columns
        mask = (heads < HEADS) & (columns < WIDTH)
        tl.store(target + offsets, tl.load(source + offsets, mask=mask), mask=mask)


@triton.jit
def norm_rotate_heads(
    source,
    target,
    first_weight,
    second_weight,
    cos,
    sin,
    eps,
    HEADS: tl.constexpr,
    TILE: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """RMS-normalise each head, then rotate it in the neox style."""
    # Folding the weight into the angles multiplies one row by it instead of every head.
    first_cos, first_sin = first_weight * cos, first_weight * sin
    second_cos, second_sin = second_weight * cos, second_weight * sin
    columns = tl.arange(0, BLOCK)[None, :]
    for start in range(0, HEADS, TILE):
        heads = start + tl.arange(0, TILE)[:, None]
        offsets = heads * (2 * HALF) + columns
        mask = (heads < HEADS) & (columns < HALF)
        first = tl.load(source + offsets, mask=mask, other=0.0).to(tl.float32)
        second = tl.load(source + HALF + offsets, mask=mask, other=0.0).to(tl.float32)
        squares = tl.sum(first * first + second * second, axis=1)
        scale = tl.rsqrt(squares * (0.5 / HALF) + eps)[:, None]
        first, second = first * scale, second * scale
        tl.store(target + offsets, first * first_cos - second * second_sin, mask=mask)
        tl.store(target + HALF + offsets, second * second_cos + first * first_sin, mask=mask)
