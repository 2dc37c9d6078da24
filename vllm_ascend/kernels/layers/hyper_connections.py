"""Hyper-connections: several residual streams, mixed into a block's input and with its output.

`mixes` has a column for each token. Its rows are the streams' gates in, their gates out, and the
matrix that mixes them with each other.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from vllm_ascend.kernels.layers.tiling import token_grid

TILE_COLUMNS = 1024
TILE_TOKENS = 64


@triton.jit(do_not_specialize=["num_tokens"])
def collapse_kernel(
    residual_ptr,
    mixes_ptr,
    hc_scale_ptr,
    hc_base_ptr,
    inv_rms_ptr,
    output_ptr,
    rms_eps,
    hc_eps,
    num_tokens,
    HC_MULT: tl.constexpr,
    HIDDEN_SIZE: tl.constexpr,
    TILE: tl.constexpr,
):
    stream_ids = tl.arange(0, HC_MULT)
    columns = tl.arange(0, TILE)
    for token in range(tl.program_id(0), num_tokens, tl.num_programs(0)):
        row = tl.cast(token, tl.int64)
        squares = tl.zeros((HC_MULT * TILE,), tl.float32)
        streams_ptr = residual_ptr + row * HC_MULT * HIDDEN_SIZE
        for start in range(0, HC_MULT * HIDDEN_SIZE, HC_MULT * TILE):
            values = tl.load(streams_ptr + start + tl.arange(0, HC_MULT * TILE)).to(tl.float32)
            squares += values * values
        inv_rms = tl.rsqrt(tl.sum(squares, axis=0) * (1.0 / (HC_MULT * HIDDEN_SIZE)) + rms_eps)
        tl.store(inv_rms_ptr + row, inv_rms)
        logits = tl.load(mixes_ptr + token + stream_ids * num_tokens)
        logits *= inv_rms * tl.load(hc_scale_ptr)
        gates = (tl.sigmoid(logits + tl.load(hc_base_ptr + stream_ids)) + hc_eps)[:, None]
        for start in range(0, HIDDEN_SIZE, TILE):
            tile_ptrs = streams_ptr + start + stream_ids[:, None] * HIDDEN_SIZE + columns[None, :]
            tile = tl.load(tile_ptrs).to(tl.float32)
            tl.store(output_ptr + row * HIDDEN_SIZE + start + columns, tl.sum(tile * gates, axis=0))


@triton.jit(do_not_specialize=["num_tokens"])
def sinkhorn_kernel(
    mixes_ptr,
    hc_scale_ptr,
    hc_base_ptr,
    inv_rms_ptr,
    hc_eps,
    post_mult,
    num_tokens,
    HC_MULT: tl.constexpr,
    SINKHORN_ITERS: tl.constexpr,
    TILE: tl.constexpr,
):
    """Tokens lie along the lanes, since a matrix of 4 by 4 would leave a vector unit idle."""
    gate_rows = HC_MULT + tl.arange(0, HC_MULT)[:, None]
    matrix_rows = 2 * HC_MULT + tl.arange(0, HC_MULT * HC_MULT)[:, None]
    for start in range(tl.program_id(0) * TILE, num_tokens, tl.num_programs(0) * TILE):
        tokens = start + tl.arange(0, TILE)[None, :]
        token_mask = tokens < num_tokens
        inv_rms = tl.load(inv_rms_ptr + tokens, mask=token_mask, other=0.0)
        gate_ptrs = mixes_ptr + gate_rows * num_tokens + tokens
        gates = tl.load(gate_ptrs, mask=token_mask, other=0.0) * inv_rms
        gates = gates * tl.load(hc_scale_ptr + 1) + tl.load(hc_base_ptr + gate_rows)
        tl.store(gate_ptrs, post_mult * tl.sigmoid(gates), mask=token_mask)
        matrix_ptrs = mixes_ptr + matrix_rows * num_tokens + tokens
        logits = tl.load(matrix_ptrs, mask=token_mask, other=0.0) * inv_rms
        logits = logits * tl.load(hc_scale_ptr + 2) + tl.load(hc_base_ptr + matrix_rows)
        matrix = tl.reshape(logits, (HC_MULT, HC_MULT, TILE))
        matrix = tl.exp(matrix - tl.max(matrix, axis=1)[:, None, :])
        matrix = matrix / tl.sum(matrix, axis=1)[:, None, :] + hc_eps
        matrix /= tl.sum(matrix, axis=0)[None, :, :] + hc_eps
        for _ in range(SINKHORN_ITERS - 1):
            matrix /= tl.sum(matrix, axis=1)[:, None, :] + hc_eps
            matrix /= tl.sum(matrix, axis=0)[None, :, :] + hc_eps
        flat = tl.reshape(matrix, (HC_MULT * HC_MULT, TILE))
        tl.store(matrix_ptrs, flat, mask=token_mask)


@triton.jit(do_not_specialize=["num_tokens"])
def expand_kernel(
    x_ptr,
    residual_ptr,
    mixes_ptr,
    output_ptr,
    output_fp32_ptr,
    num_tokens,
    HC_MULT: tl.constexpr,
    HIDDEN_SIZE: tl.constexpr,
    TILE: tl.constexpr,
):
    TILES: tl.constexpr = HIDDEN_SIZE // TILE
    stream_ids = tl.arange(0, HC_MULT)
    for tile_id in range(tl.program_id(0), num_tokens * TILES, tl.num_programs(0)):
        row = (tile_id // TILES).to(tl.int64)
        columns = tile_id % TILES * TILE + tl.arange(0, TILE)
        mixes_ptrs = mixes_ptr + tile_id // TILES + stream_ids * num_tokens
        result = tl.load(x_ptr + row * HIDDEN_SIZE + columns).to(tl.float32)[None, :]
        result = result * tl.load(mixes_ptrs + HC_MULT * num_tokens)[:, None]
        for source in tl.static_range(HC_MULT):
            stream_ptr = residual_ptr + (row * HC_MULT + source) * HIDDEN_SIZE
            stream = tl.load(stream_ptr + columns).to(tl.float32)[None, :]
            result += stream * tl.load(mixes_ptrs + (2 + source) * HC_MULT * num_tokens)[:, None]
        offsets = stream_ids[:, None] * HIDDEN_SIZE + columns[None, :]
        tl.store(output_ptr + row * HC_MULT * HIDDEN_SIZE + offsets, result)
        if output_fp32_ptr is not None:
            tl.store(output_fp32_ptr + row * HC_MULT * HIDDEN_SIZE + offsets, result)


def _stream_constants(residual: Tensor) -> dict[str, int]:
    _, hc_mult, hidden_size = residual.shape
    return dict(HC_MULT=hc_mult, HIDDEN_SIZE=hidden_size, TILE=math.gcd(hidden_size, TILE_COLUMNS))


def collapse(
    residual: Tensor,
    mixes: Tensor,
    hc_scale: Tensor,
    hc_base: Tensor,
    rms_eps: float,
    hc_eps: float,
) -> tuple[Tensor, Tensor]:
    """A block's input, and the factor that would have normalised the streams before `mixes`."""
    num_tokens, _, hidden_size = residual.shape
    output = residual.new_empty(num_tokens, hidden_size)
    inv_rms = mixes.new_empty(num_tokens)
    collapse_kernel[token_grid(num_tokens)](
        residual_ptr=residual,
        mixes_ptr=mixes,
        hc_scale_ptr=hc_scale,
        hc_base_ptr=hc_base,
        inv_rms_ptr=inv_rms,
        output_ptr=output,
        rms_eps=rms_eps,
        hc_eps=hc_eps,
        num_tokens=num_tokens,
        **_stream_constants(residual),
    )
    return output, inv_rms


def balance(
    mixes: Tensor,
    hc_scale: Tensor,
    hc_base: Tensor,
    inv_rms: Tensor,
    hc_eps: float,
    post_mult: float,
    sinkhorn_iters: int,
) -> None:
    """Turns `mixes`, in place, into the gates out and the matrix after its Sinkhorn rounds."""
    num_tokens = len(inv_rms)
    # With n streams, `mixes` has 2n rows of gates and n * n of the matrix: (n + 1) ** 2 - 1.
    hc_mult = math.isqrt(len(mixes) + 1) - 1
    sinkhorn_kernel[token_grid(triton.cdiv(num_tokens, TILE_TOKENS))](
        mixes_ptr=mixes,
        hc_scale_ptr=hc_scale,
        hc_base_ptr=hc_base,
        inv_rms_ptr=inv_rms,
        hc_eps=hc_eps,
        post_mult=post_mult,
        num_tokens=num_tokens,
        HC_MULT=hc_mult,
        SINKHORN_ITERS=sinkhorn_iters,
        TILE=TILE_TOKENS,
    )


def expand(
    x: Tensor,
    residual: Tensor,
    mixes: Tensor,
    output_fp32: Tensor | None = None,
) -> Tensor:
    """The streams after a block whose output is `x`. `output_fp32` gets them in fp32 too."""
    output = torch.empty_like(residual)
    constants = _stream_constants(residual)
    expand_kernel[token_grid(x.numel() // constants["TILE"])](
        x_ptr=x.contiguous(),
        residual_ptr=residual,
        mixes_ptr=mixes,
        output_ptr=output,
        output_fp32_ptr=output_fp32,
        num_tokens=len(x),
        **constants,
    )
    return output
