"""Device functions for the angles of a rotation, inlined into the kernels that rotate."""

import triton
import triton.language as tl


@triton.jit
def load_row(row_ptr, WIDTH: tl.constexpr):
    """Loads a row in fp32, padded with zeros up to a power of two, to broadcast over heads.

    One pointer gives (1, WIDTH), and a column of them gives (tokens, 1, WIDTH).
    """
    columns = tl.arange(0, triton.next_power_of_2(WIDTH))
    row = tl.load(row_ptr + columns, mask=columns < WIDTH, other=0.0).to(tl.float32)
    return tl.expand_dims(row, -2)


@triton.jit
def load_angles(cos_sin_cache_ptr, position, HALF: tl.constexpr):
    """The cosines and sines of a position, or of a column of them. HALF is half of `rotary_dim`."""
    row_ptr = cos_sin_cache_ptr + position * (2 * HALF)
    if position.numel <= 2:
        cos = load_row(row_ptr, HALF)
        sin = load_row(row_ptr + HALF, HALF)
    else:
        # Each position needs its own transfer. Parting the halves on chip saves it a second one.
        halves = tl.arange(0, 2)[None, :, None]
        columns = tl.arange(0, triton.next_power_of_2(HALF))[None, None, :]
        both_ptrs = row_ptr[:, :, None] + halves * HALF + columns
        both = tl.load(both_ptrs, mask=columns < HALF, other=0.0).to(tl.float32)
        is_sin = halves.to(tl.float32)
        cos = tl.sum(both * (1.0 - is_sin), axis=1, keep_dims=True)
        sin = tl.sum(both * is_sin, axis=1, keep_dims=True)
    return cos, sin


@triton.jit
def load_mrope_angles(
    cos_sin_cache_ptr,
    position_ptr,
    axes_ptr,
    axis_stride,
    NUM_AXES: tl.constexpr,
    HALF: tl.constexpr,
    mask=True,
):
    """`axes` says which of a token's positions each frequency follows."""
    cos, sin = load_angles(cos_sin_cache_ptr, tl.load(position_ptr, mask=mask, other=0), HALF)
    if NUM_AXES > 1:
        frequency_axes = load_row(axes_ptr, HALF)
        for axis in tl.static_range(1, NUM_AXES):
            position = tl.load(position_ptr + axis * axis_stride, mask=mask, other=0)
            axis_cos, axis_sin = load_angles(cos_sin_cache_ptr, position, HALF)
            cos = tl.where(frequency_axes == axis, axis_cos, cos)
            sin = tl.where(frequency_axes == axis, axis_sin, sin)
    return cos, sin


@triton.jit
def rotate_pairs(pairs, cos, sin):
    """Pairs are split on chip: a stride of two in memory would move one element at a time."""
    first, second = tl.split(tl.reshape(pairs.to(tl.float32), (pairs.shape[0], cos.shape[1], 2)))
    rotated = tl.join(first * cos - second * sin, second * cos + first * sin)
    return tl.reshape(rotated, (pairs.shape[0], pairs.shape[1]))
