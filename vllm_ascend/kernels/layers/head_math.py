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
def load_angles(
    table, positions, axes, axis_stride, AXES: tl.constexpr, HALF: tl.constexpr, BLOCK: tl.constexpr
):
    """One token's cos and sin. Under M-RoPE, `axes` says which position each frequency follows."""
    cos, sin = load_halves(table + tl.load(positions) * 2 * HALF, HALF, BLOCK)
    if AXES > 1:
        columns = tl.arange(0, BLOCK)
        followed = tl.load(axes + columns, mask=columns < HALF, other=0.0)[None, :]
        for axis in tl.static_range(1, AXES):
            position = tl.load(positions + axis * axis_stride)
            own_cos, own_sin = load_halves(table + position * 2 * HALF, HALF, BLOCK)
            cos = tl.where(followed == axis, own_cos, cos)
            sin = tl.where(followed == axis, own_sin, sin)
    return cos, sin


@triton.jit
def load_weight(
    weight,
    HEAD_SIZE: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK: tl.constexpr,
    PASS_BLOCK: tl.constexpr,
    ZERO_CENTRED: tl.constexpr,
):
    """A norm's weight: its two rotated halves, and the rest if there is any."""
    first, second = load_halves(weight, HALF, BLOCK)
    rest = first
    if HEAD_SIZE > 2 * HALF:
        columns = tl.arange(0, PASS_BLOCK)
        rest = tl.load(weight + 2 * HALF + columns, mask=columns < HEAD_SIZE - 2 * HALF, other=0.0)
        rest = rest.to(tl.float32)[None, :]
    if ZERO_CENTRED:
        first, second, rest = first + 1.0, second + 1.0, rest + 1.0
    return first, second, rest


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
    rest_weight,
    cos,
    sin,
    eps,
    HEADS: tl.constexpr,
    TILE: tl.constexpr,
    STRIDE: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """RMS-normalise heads that lie STRIDE apart, then rotate each one's start in the neox style."""
    # Folding the weight into the angles multiplies one row by it instead of every head.
    first_cos, first_sin = first_weight * cos, first_weight * sin
    second_cos, second_sin = second_weight * cos, second_weight * sin
    columns = tl.arange(0, BLOCK)[None, :]
    for start in range(0, HEADS, TILE):
        heads = start + tl.arange(0, TILE)[:, None]
        inputs, offsets = heads * STRIDE + columns, heads * HEAD_SIZE + columns
        mask = (heads < HEADS) & (columns < HALF)
        first = tl.load(source + inputs, mask=mask, other=0.0).to(tl.float32)
        second = tl.load(source + HALF + inputs, mask=mask, other=0.0).to(tl.float32)
        squares = tl.sum(first * first + second * second, axis=1)
        if HEAD_SIZE > 2 * HALF:
            later = tl.arange(0, rest_weight.shape[1])[None, :]
            passed = (heads < HEADS) & (later < HEAD_SIZE - 2 * HALF)
            rest = tl.load(source + 2 * HALF + heads * STRIDE + later, mask=passed, other=0.0)
            rest = rest.to(tl.float32)
            squares += tl.sum(rest * rest, axis=1)
        scale = tl.rsqrt(squares * (1.0 / HEAD_SIZE) + eps)[:, None]
        if HEAD_SIZE > 2 * HALF:
            rest = rest * scale * rest_weight
            tl.store(target + 2 * HALF + heads * HEAD_SIZE + later, rest, mask=passed)
        first, second = first * scale, second * scale
        tl.store(target + offsets, first * first_cos - second * second_sin, mask=mask)
        tl.store(target + HALF + offsets, second * second_cos + first * first_sin, mask=mask)
