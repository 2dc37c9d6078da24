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
    stream_ids, columns = tl.arange(0, STREAMS), tl.arange(0, TILE)
    for token in range(tl.program_id(0), rows, tl.num_programs(0)):
        row, squares = tl.cast(token, tl.int64), tl.zeros((STREAMS * TILE,), tl.float32)
        token_streams = streams + row * STREAMS * HIDDEN
        for start in range(0, STREAMS * HIDDEN, STREAMS * TILE):
            values = tl.load(token_streams + start + tl.arange(0, STREAMS * TILE)).to(tl.float32)
            squares += values * values
        norm = tl.rsqrt(tl.sum(squares, axis=0) * (1.0 / (STREAMS * HIDDEN)) + rms_eps)
        tl.store(norms + row, norm)
        logits = tl.load(mixes + token + stream_ids * rows) * (norm * tl.load(scale))
        gates = (tl.sigmoid(logits + tl.load(base + stream_ids)) + eps)[:, None]
        for start in range(0, HIDDEN, TILE):
            tile = tl.load(
                token_streams + start + stream_ids[:, None] * HIDDEN + columns[None, :]
            ).to(tl.float32)
            tl.store(output + row * HIDDEN + start + columns, tl.sum(tile * gates, axis=0))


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
    gate_rows = STREAMS + tl.arange(0, STREAMS)[:, None]
    matrix_rows = 2 * STREAMS + tl.arange(0, STREAMS * STREAMS)[:, None]
    for start in range(tl.program_id(0) * TILE, rows, tl.num_programs(0) * TILE):
        tokens = start + tl.arange(0, TILE)[None, :]
        token_mask = tokens < rows
        norm = tl.load(norms + tokens, mask=token_mask, other=0.0)
        gates = tl.load(mixes + gate_rows * rows + tokens, mask=token_mask, other=0.0) * norm
        gates = gain * tl.sigmoid(gates * tl.load(scale + 1) + tl.load(base + gate_rows))
        tl.store(mixes + gate_rows * rows + tokens, gates, mask=token_mask)
        logits = tl.load(mixes + matrix_rows * rows + tokens, mask=token_mask, other=0.0) * norm
        logits = logits * tl.load(scale + 2) + tl.load(base + matrix_rows)
        matrix = tl.reshape(logits, (STREAMS, STREAMS, TILE))
        matrix = tl.exp(matrix - tl.max(matrix, axis=1)[:, None, :])
        matrix = matrix / tl.sum(matrix, axis=1)[:, None, :] + eps
        matrix /= tl.sum(matrix, axis=0)[None, :, :] + eps
        for _ in range(ROUNDS - 1):
            matrix /= tl.sum(matrix, axis=1)[:, None, :] + eps
            matrix /= tl.sum(matrix, axis=0)[None, :, :] + eps
        flat = tl.reshape(matrix, (STREAMS * STREAMS, TILE))
        tl.store(mixes + matrix_rows * rows + tokens, flat, mask=token_mask)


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
    stream_ids, TILES = tl.arange(0, STREAMS), HIDDEN // TILE
    for tile_id in range(tl.program_id(0), rows * TILES, tl.num_programs(0)):
        row, columns = (tile_id // TILES).to(tl.int64), tile_id % TILES * TILE + tl.arange(0, TILE)
        token_mixes = mixes + tile_id // TILES + stream_ids * rows
        result = tl.load(block + row * HIDDEN + columns).to(tl.float32)[None, :]
        result = result * tl.load(token_mixes + STREAMS * rows)[:, None]
        for source in tl.static_range(STREAMS):
            stream = tl.load(streams + (row * STREAMS + source) * HIDDEN + columns).to(tl.float32)
            result += (
                stream[None, :] * tl.load(token_mixes + (2 + source) * STREAMS * rows)[:, None]
            )
        offsets = stream_ids[:, None] * HIDDEN + columns[None, :]
        tl.store(output + row * STREAMS * HIDDEN + offsets, result)
        if wide is not None:
            tl.store(wide + row * STREAMS * HIDDEN + offsets, result)


def _stream_constants(streams: Tensor) -> dict[str, int]:
    _, num_streams, hidden_size = streams.shape
    return dict(STREAMS=num_streams, HIDDEN=hidden_size, TILE=math.gcd(hidden_size, TILE_COLUMNS))


def collapse(
    streams: Tensor,
    mixes: Tensor,
    scale: Tensor,
    base: Tensor,
    rms_eps: float,
    eps: float,
) -> tuple[Tensor, Tensor]:
    """A block's input, and the factor that would have normalised the streams before `mixes`."""
    num_tokens, _, hidden_size = streams.shape
    output = streams.new_empty(num_tokens, hidden_size)
    norms = mixes.new_empty(num_tokens)
    collapse_kernel[token_grid(num_tokens)](
        streams=streams,
        mixes=mixes,
        scale=scale,
        base=base,
        norms=norms,
        output=output,
        rms_eps=rms_eps,
        eps=eps,
        rows=num_tokens,
        **_stream_constants(streams),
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
    """Turns `mixes`, in place, into the gates out and the matrix after its Sinkhorn rounds."""
    num_tokens = len(norms)
    # With n streams, `mixes` has 2n rows of gates and n * n of the matrix: (n + 1) ** 2 - 1.
    num_streams = math.isqrt(len(mixes) + 1) - 1
    sinkhorn_kernel[token_grid(triton.cdiv(num_tokens, TILE_TOKENS))](
        mixes=mixes,
        scale=scale,
        base=base,
        norms=norms,
        eps=eps,
        gain=gain,
        rows=num_tokens,
        STREAMS=num_streams,
        ROUNDS=rounds,
        TILE=TILE_TOKENS,
    )


def expand(
    block: Tensor,
    streams: Tensor,
    mixes: Tensor,
    wide: Tensor | None = None,
) -> Tensor:
    """The streams after a block. `wide` gets them in fp32 too."""
    output = torch.empty_like(streams)
    constants = _stream_constants(streams)
    expand_kernel[token_grid(block.numel() // constants["TILE"])](
        block=block.contiguous(),
        streams=streams,
        mixes=mixes,
        output=output,
        wide=wide,
        rows=len(block),
        **constants,
    )
    return output
