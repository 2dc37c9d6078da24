"""Device functions over tiles of (tokens, heads, columns), inlined into the fused norm's kernels.

A vector operation has a fixed cost of about a thousand elements. So a tile takes as many tokens as
fill it, and queries, keys and values each have tiles of their own. One kernel makes several passes,
and `dealt` counts the tiles of those before, so that the next tile goes to the next program.
"""

import triton
import triton.language as tl

from vllm_ascend.kernels.layers.head_math import load_mrope_angles, load_row
from vllm_ascend.kernels.layers.tiling import first_item


@triton.jit
def _locate(tile, num_tokens, NUM_HEADS: tl.constexpr, TOKENS: tl.constexpr, HEADS: tl.constexpr):
    """A tile's first token and first head, and which of its (tokens, heads, 1) exist."""
    HEAD_TILES: tl.constexpr = triton.cdiv(NUM_HEADS, HEADS)
    first_token = tile // HEAD_TILES * TOKENS
    first_head = tile % HEAD_TILES * HEADS
    mask = tl.arange(0, TOKENS)[:, None, None] < num_tokens - first_token
    if NUM_HEADS % HEADS != 0:
        mask &= tl.arange(0, HEADS)[None, :, None] < NUM_HEADS - first_head
    return first_token.to(tl.int64), first_head, mask


@triton.jit
def _offsets(
    token_stride, head_stride, TOKENS: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr
):
    tokens = tl.arange(0, TOKENS)[:, None, None]
    heads = tl.arange(0, HEADS)[None, :, None]
    columns = tl.arange(0, triton.next_power_of_2(WIDTH))[None, None, :]
    return tokens * token_stride + heads * head_stride + columns


@triton.jit
def _narrowed(mask, WIDTH: tl.constexpr):
    """Also masks the columns that only pad WIDTH to a power of two."""
    if triton.next_power_of_2(WIDTH) > WIDTH:
        mask &= tl.arange(0, triton.next_power_of_2(WIDTH))[None, None, :] < WIDTH
    return mask


@triton.jit
def _load_weight(
    weight_ptr, WIDTH: tl.constexpr, HEAD_SIZE: tl.constexpr, ZERO_CENTRED: tl.constexpr
):
    """It is scaled so that the norm can use a sum of squares in place of their mean."""
    weight = load_row(weight_ptr, WIDTH)
    if ZERO_CENTRED:
        weight += 1.0
    return weight * HEAD_SIZE**0.5


@triton.jit
def copy_heads(
    source_ptr,
    source_stride,
    target_ptr,
    num_tokens,
    dealt,
    NUM_HEADS: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    TOKENS: tl.constexpr,
    HEADS: tl.constexpr,
    SIGMOID: tl.constexpr = False,
    TARGET_STRIDE: tl.constexpr = 0,
    TARGET_HEAD_STRIDE: tl.constexpr = 0,
):
    """Copies heads that lie HEAD_STRIDE apart to a target, by default a contiguous one.

    Returns the new `dealt`.
    """
    OUT_STRIDE: tl.constexpr = TARGET_STRIDE if TARGET_STRIDE else NUM_HEADS * HEAD_SIZE
    OUT_HEAD_STRIDE: tl.constexpr = TARGET_HEAD_STRIDE if TARGET_HEAD_STRIDE else HEAD_SIZE
    source_offsets = _offsets(source_stride, HEAD_STRIDE, TOKENS, HEADS, HEAD_SIZE)
    target_offsets = _offsets(OUT_STRIDE, OUT_HEAD_STRIDE, TOKENS, HEADS, HEAD_SIZE)
    num_tiles = tl.cdiv(num_tokens, TOKENS) * triton.cdiv(NUM_HEADS, HEADS)
    for tile in range(first_item(dealt), num_tiles, tl.num_programs(0)):
        token, head, mask = _locate(tile, num_tokens, NUM_HEADS, TOKENS, HEADS)
        mask = _narrowed(mask, HEAD_SIZE)
        in_ptr = source_ptr + token * source_stride + head * HEAD_STRIDE
        out_ptr = target_ptr + token * OUT_STRIDE + head * OUT_HEAD_STRIDE
        values = tl.load(in_ptr + source_offsets, mask=mask)
        if SIGMOID:
            values = tl.sigmoid(values.to(tl.float32))
        tl.store(out_ptr + target_offsets, values, mask=mask)
    return dealt + num_tiles


@triton.jit
def norm_rotate_heads(
    source_ptr,
    source_stride,
    target_ptr,
    weight_ptr,
    eps,
    cos_sin_cache_ptr,
    positions_ptr,
    num_tokens,
    dealt,
    NUM_HEADS: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
    TOKENS: tl.constexpr,
    HEADS: tl.constexpr,
    ZERO_CENTRED: tl.constexpr = False,
    axes_ptr=None,
    axis_stride=0,
    NUM_AXES: tl.constexpr = 1,
    TARGET_STRIDE: tl.constexpr = 0,
    TARGET_HEAD_STRIDE: tl.constexpr = 0,
):
    """As `copy_heads`, but it RMS-normalises each head and rotates its start in the neox style.

    A head is loaded in pieces, since Triton cannot slice a tile: the two halves that rotate, `x1`
    and `x2`, and any `x_pass` after them.
    """
    OUT_STRIDE: tl.constexpr = TARGET_STRIDE if TARGET_STRIDE else NUM_HEADS * HEAD_SIZE
    OUT_HEAD_STRIDE: tl.constexpr = TARGET_HEAD_STRIDE if TARGET_HEAD_STRIDE else HEAD_SIZE
    HALF: tl.constexpr = ROTARY_DIM // 2
    PASS_DIM: tl.constexpr = HEAD_SIZE - ROTARY_DIM
    w1 = _load_weight(weight_ptr, HALF, HEAD_SIZE, ZERO_CENTRED)
    w2 = _load_weight(weight_ptr + HALF, HALF, HEAD_SIZE, ZERO_CENTRED)
    source_offsets = _offsets(source_stride, HEAD_STRIDE, TOKENS, HEADS, HALF)
    target_offsets = _offsets(OUT_STRIDE, OUT_HEAD_STRIDE, TOKENS, HEADS, HALF)
    if PASS_DIM > 0:
        w_pass = _load_weight(weight_ptr + ROTARY_DIM, PASS_DIM, HEAD_SIZE, ZERO_CENTRED)
        pass_source_offsets = _offsets(source_stride, HEAD_STRIDE, TOKENS, HEADS, PASS_DIM)
        pass_target_offsets = _offsets(OUT_STRIDE, OUT_HEAD_STRIDE, TOKENS, HEADS, PASS_DIM)
    tokens = tl.arange(0, TOKENS)[:, None]
    num_tiles = tl.cdiv(num_tokens, TOKENS) * triton.cdiv(NUM_HEADS, HEADS)
    for tile in range(first_item(dealt), num_tiles, tl.num_programs(0)):
        token, head, mask = _locate(tile, num_tokens, NUM_HEADS, TOKENS, HEADS)
        cos, sin = load_mrope_angles(
            cos_sin_cache_ptr,
            positions_ptr + token + tokens,
            axes_ptr,
            axis_stride,
            NUM_AXES,
            HALF,
            mask=tokens < num_tokens - token.to(tl.int32),
        )
        in_ptr = source_ptr + token * source_stride + head * HEAD_STRIDE
        out_ptr = target_ptr + token * OUT_STRIDE + head * OUT_HEAD_STRIDE
        half_mask = _narrowed(mask, HALF)
        x1 = tl.load(in_ptr + source_offsets, mask=half_mask, other=0.0).to(tl.float32)
        x2 = tl.load(in_ptr + HALF + source_offsets, mask=half_mask, other=0.0).to(tl.float32)
        squares = tl.sum(x1 * x1 + x2 * x2, axis=2)
        if PASS_DIM > 0:
            pass_mask = _narrowed(mask, PASS_DIM)
            x_pass = tl.load(in_ptr + ROTARY_DIM + pass_source_offsets, mask=pass_mask, other=0.0)
            x_pass = x_pass.to(tl.float32)
            squares += tl.sum(x_pass * x_pass, axis=2)
        scale = tl.rsqrt(squares + eps * HEAD_SIZE)[:, :, None]
        if PASS_DIM > 0:
            out_pass = x_pass * scale * w_pass
            tl.store(out_ptr + ROTARY_DIM + pass_target_offsets, out_pass, mask=pass_mask)
        x1 *= scale
        x2 *= scale
        # Folding the weight into the angles multiplies one row by it instead of every head.
        out1 = x1 * (w1 * cos) - x2 * (w2 * sin)
        tl.store(out_ptr + target_offsets, out1, mask=half_mask)
        out2 = x2 * (w2 * cos) + x1 * (w1 * sin)
        tl.store(out_ptr + HALF + target_offsets, out2, mask=half_mask)
    return dealt + num_tiles
