"""Device functions over one token's heads, inlined into the rotary kernels."""

import triton
import triton.language as tl


@triton.jit
def _load_row(row, WIDTH: tl.constexpr):
    """Loads a row in fp32, as (1, WIDTH), padded with zeros up to a power of two."""
    columns = tl.arange(0, triton.next_power_of_2(WIDTH))
    return tl.load(row + columns, mask=columns < WIDTH, other=0.0).to(tl.float32)[None, :]


@triton.jit
def load_angles(table, position, HALF: tl.constexpr):
    """The cosines and sines of a position. `table` is vLLM's `cos_sin_cache`."""
    row = table + position * 2 * HALF
    return _load_row(row, HALF), _load_row(row + HALF, HALF)


@triton.jit
def load_mrope_angles(table, positions, axes, axis_stride, AXES: tl.constexpr, HALF: tl.constexpr):
    """`axes` says which of a token's positions each frequency follows."""
    cos, sin = load_angles(table, tl.load(positions), HALF)
    if AXES > 1:
        frequency_axes = _load_row(axes, HALF)
        for axis in tl.static_range(1, AXES):
            axis_cos, axis_sin = load_angles(table, tl.load(positions + axis * axis_stride), HALF)
            cos = tl.where(frequency_axes == axis, axis_cos, cos)
            sin = tl.where(frequency_axes == axis, axis_sin, sin)
    return cos, sin


@triton.jit
def load_weight(weight, SIZE: tl.constexpr, HALF: tl.constexpr, ZERO_CENTRED: tl.constexpr):
    """A norm's weight: its two rotated halves, and the rest if there is any."""
    first, second = _load_row(weight, HALF), _load_row(weight + HALF, HALF)
    rest = first
    if SIZE > 2 * HALF:
        rest = _load_row(weight + 2 * HALF, SIZE - 2 * HALF)
    if ZERO_CENTRED:
        first, second, rest = first + 1.0, second + 1.0, rest + 1.0
    return first, second, rest


@triton.jit
def rotate_pairs(pairs, cos, sin):
    """Pairs are split on chip: a stride of two in memory would move one element at a time."""
    first, second = tl.split(tl.reshape(pairs.to(tl.float32), (pairs.shape[0], cos.shape[1], 2)))
    rotated = tl.join(first * cos - second * sin, second * cos + first * sin)
    return tl.reshape(rotated, (pairs.shape[0], pairs.shape[1]))


@triton.jit
def _tile(start, HEADS: tl.constexpr, TILE: tl.constexpr, WIDTH: tl.constexpr):
    """TILE heads from `start` on, their first WIDTH columns, and which of these exist."""
    heads = start + tl.arange(0, TILE)[:, None]
    columns = tl.arange(0, triton.next_power_of_2(WIDTH))[None, :]
    return heads, columns, (heads < HEADS) & (columns < WIDTH)


@triton.jit
def copy_heads(
    source,
    target,
    HEADS: tl.constexpr,
    TILE: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    GATES: tl.constexpr = False,
):
    """The first WIDTH elements of each head. GATES are every second head, and get a sigmoid."""
    for start in range(0, HEADS, TILE):
        heads, columns, mask = _tile(start, HEADS, TILE, WIDTH)
        values = tl.load(source + heads * (2 * SIZE if GATES else SIZE) + columns, mask=mask)
        if GATES:
            values = tl.sigmoid(values.to(tl.float32))
        tl.store(target + heads * SIZE + columns, values, mask=mask)


@triton.jit
def rotate_heads(
    source,
    target,
    cos,
    sin,
    HEADS: tl.constexpr,
    TILE: tl.constexpr,
    SIZE: tl.constexpr,
    HALF: tl.constexpr,
    NEOX: tl.constexpr,
):
    for start in range(0, HEADS, TILE):
        heads, columns, mask = _tile(start, HEADS, TILE, HALF if NEOX else 2 * HALF)
        offsets = heads * SIZE + columns
        first = tl.load(source + offsets, mask=mask).to(tl.float32)
        if NEOX:
            second = tl.load(source + HALF + offsets, mask=mask).to(tl.float32)
            tl.store(target + offsets, first * cos - second * sin, mask=mask)
            tl.store(target + HALF + offsets, second * cos + first * sin, mask=mask)
        else:
            tl.store(target + offsets, rotate_pairs(first, cos, sin), mask=mask)
    if SIZE > 2 * HALF:
        copy_heads(source + 2 * HALF, target + 2 * HALF, HEADS, TILE, SIZE, SIZE - 2 * HALF)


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
    SIZE: tl.constexpr,
    HALF: tl.constexpr,
):
    """RMS-normalise heads that lie STRIDE apart, then rotate each one's start in the neox style."""
    # Folding the weight into the angles multiplies one row by it instead of every head.
    first_cos, first_sin = first_weight * cos, first_weight * sin
    second_cos, second_sin = second_weight * cos, second_weight * sin
    for start in range(0, HEADS, TILE):
        heads, columns, mask = _tile(start, HEADS, TILE, HALF)
        inputs, offsets = heads * STRIDE + columns, heads * SIZE + columns
        first = tl.load(source + inputs, mask=mask, other=0.0).to(tl.float32)
        second = tl.load(source + HALF + inputs, mask=mask, other=0.0).to(tl.float32)
        squares = tl.sum(first * first + second * second, axis=1)
        if SIZE > 2 * HALF:
            _, rest_columns, rest_mask = _tile(start, HEADS, TILE, SIZE - 2 * HALF)
            rest = tl.load(
                source + 2 * HALF + heads * STRIDE + rest_columns, mask=rest_mask, other=0.0
            )
            rest = rest.to(tl.float32)
            squares += tl.sum(rest * rest, axis=1)
        scale = tl.rsqrt(squares * (1.0 / SIZE) + eps)[:, None]
        if SIZE > 2 * HALF:
            rest = rest * scale * rest_weight
            tl.store(target + 2 * HALF + heads * SIZE + rest_columns, rest, mask=rest_mask)
        first, second = first * scale, second * scale
        tl.store(target + offsets, first * first_cos - second * second_sin, mask=mask)
        tl.store(target + HALF + offsets, second * second_cos + first * first_sin, mask=mask)
