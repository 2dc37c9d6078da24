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

COLUMNS, TOKENS = 1024, 64  # In a tile.


@triton.jit(do_not_specialize=["rows"])
def collapse_kernel(
    streams,
    mixes,
    scale,
    base,
    norms,
    output,
    rms_eps,
    eps,
    rows,
    STREAMS: tl.constexpr,
    HIDDEN: tl.constexpr,
    TILE: tl.constexpr,
):
    each, columns = tl.arange(0, STREAMS), tl.arange(0, TILE)
    for token in range(tl.program_id(0), rows, tl.num_programs(0)):
        row, squares = tl.cast(token, tl.int64), tl.zeros((STREAMS * TILE,), tl.float32)
        own = streams + row * STREAMS * HIDDEN
        for first in range(0, STREAMS * HIDDEN, STREAMS * TILE):
            values = tl.load(own + first + tl.arange(0, STREAMS * TILE)).to(tl.float32)
            squares += values * values
        norm = tl.rsqrt(tl.sum(squares, axis=0) * (1.0 / (STREAMS * HIDDEN)) + rms_eps)
        tl.store(norms + row, norm)
        logits = tl.load(mixes + token + each * rows) * (norm * tl.load(scale))
        gates = (tl.sigmoid(logits + tl.load(base + each)) + eps)[:, None]
        for first in range(0, HIDDEN, TILE):
            tile = tl.load(own + first + each[:, None] * HIDDEN + columns[None, :]).to(tl.float32)
            tl.store(output + row * HIDDEN + first + columns, tl.sum(tile * gates, axis=0))


@triton.jit(do_not_specialize=["rows"])
def sinkhorn_kernel(
    mixes,
    scale,
    base,
    norms,
    eps,
    gain,
    rows,
    STREAMS: tl.constexpr,
    ROUNDS: tl.constexpr,
    TILE: tl.constexpr,
):
    """Tokens lie along the lanes, since a matrix of 4 by 4 would leave a vector unit idle."""
    outs = STREAMS + tl.arange(0, STREAMS)[:, None]
    cells = 2 * STREAMS + tl.arange(0, STREAMS * STREAMS)[:, None]
    for first in range(tl.program_id(0) * TILE, rows, tl.num_programs(0) * TILE):
        tokens = first + tl.arange(0, TILE)[None, :]
        real = tokens < rows
        norm = tl.load(norms + tokens, mask=real, other=0.0)
        gates = tl.load(mixes + outs * rows + tokens, mask=real, other=0.0) * norm
        gates = gain * tl.sigmoid(gates * tl.load(scale + 1) + tl.load(base + outs))
        tl.store(mixes + outs * rows + tokens, gates, mask=real)
        logits = tl.load(mixes + cells * rows + tokens, mask=real, other=0.0) * norm
        logits = logits * tl.load(scale + 2) + tl.load(base + cells)
        matrix = tl.reshape(logits, (STREAMS, STREAMS, TILE))
        matrix = tl.exp(matrix - tl.max(matrix, axis=1)[:, None, :])
        matrix = matrix / tl.sum(matrix, axis=1)[:, None, :] + eps
        matrix /= tl.sum(matrix, axis=0)[None, :, :] + eps
        for _ in range(ROUNDS - 1):
            matrix /= tl.sum(matrix, axis=1)[:, None, :] + eps
            matrix /= tl.sum(matrix, axis=0)[None, :, :] + eps
        flat = tl.reshape(matrix, (STREAMS * STREAMS, TILE))
        tl.store(mixes + cells * rows + tokens, flat, mask=real)


@triton.jit(do_not_specialize=["rows"])
def expand_kernel(
    block,
    streams,
    mixes,
    output,
    wide,
    rows,
    STREAMS: tl.constexpr,
    HIDDEN: tl.constexpr,
    TILE: tl.constexpr,
):
    each, TILES = tl.arange(0, STREAMS), HIDDEN // TILE
    for item in range(tl.program_id(0), rows * TILES, tl.num_programs(0)):
        row, columns = (item // TILES).to(tl.int64), item % TILES * TILE + tl.arange(0, TILE)
        own = mixes + item // TILES + each * rows
        result = tl.load(block + row * HIDDEN + columns).to(tl.float32)[None, :]
        result = result * tl.load(own + STREAMS * rows)[:, None]
        for source in tl.static_range(STREAMS):
            stream = tl.load(streams + (row * STREAMS + source) * HIDDEN + columns).to(tl.float32)
            result += stream[None, :] * tl.load(own + (2 + source) * STREAMS * rows)[:, None]
        offsets = each[:, None] * HIDDEN + columns[None, :]
        tl.store(output + row * STREAMS * HIDDEN + offsets, result)
        if wide is not None:
            tl.store(wide + row * STREAMS * HIDDEN + offsets, result)


def _shape(streams: Tensor) -> dict[str, int]:
    _, count, hidden = streams.shape
    return dict(STREAMS=count, HIDDEN=hidden, TILE=math.gcd(hidden, COLUMNS))


def collapse(
    streams: Tensor,
    mixes: Tensor,
    scale: Tensor,
    base: Tensor,
    rms_eps: float,
    eps: float,
) -> tuple[Tensor, Tensor]:
    """A block's input, and the factor that would have normalised the streams before `mixes`."""
    rows, _, hidden = streams.shape
    output, norms = streams.new_empty(rows, hidden), mixes.new_empty(rows)
    collapse_kernel[token_grid(rows)](
        streams, mixes, scale, base, norms, output, rms_eps, eps, rows, **_shape(streams)
    )
    return output, norms


def balance(
    mixes: Tensor,
    scale: Tensor,
    base: Tensor,
    norms: Tensor,
    eps: float,
    gain: float,
    rounds: int,
) -> None:
    """In place: the gates out, and the matrix after its Sinkhorn rounds."""
    rows, streams = len(norms), math.isqrt(len(mixes) + 1) - 1
    sinkhorn_kernel[token_grid(triton.cdiv(rows, TOKENS))](
        mixes, scale, base, norms, eps, gain, rows, streams, rounds, TOKENS
    )


def expand(
    block: Tensor,
    streams: Tensor,
    mixes: Tensor,
    wide: Tensor | None = None,
) -> Tensor:
    """The streams after a block. `wide` gets them in fp32 too."""
    output, shape = torch.empty_like(streams), _shape(streams)
    expand_kernel[token_grid(block.numel() // shape["TILE"])](
        block.contiguous(), streams, mixes, output, wide, len(block), **shape
    )
    return output
