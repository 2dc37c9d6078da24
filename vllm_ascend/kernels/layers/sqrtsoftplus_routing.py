"""Routing by the square root of softplus, a score that the vendor's operator does not document."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vllm_ascend.kernels.layers.tiling import token_grid

SCORES_IN_A_TILE = 1024


@triton.jit(do_not_specialize=["padding", "rows"])
def sqrtsoftplus_routing_kernel(
    logits,
    bias,
    fixed,
    padding,
    weights,
    ids,
    scale,
    rows,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    LANES: tl.constexpr,
    PICKS: tl.constexpr,
    TILE: tl.constexpr,
):
    lanes, picks = tl.arange(0, LANES)[None, :], tl.arange(0, PICKS)[None, :]
    numbers, turns = lanes.to(tl.float32), picks.to(tl.float32)  # Integers compare one at a time.
    for first in range(tl.program_id(0) * TILE, rows, tl.num_programs(0) * TILE):
        tokens = first + tl.arange(0, TILE)[:, None]
        own, kept = tokens * TOP_K + picks, (tokens < rows) & (picks < TOP_K)
        real = (tokens < rows) & (lanes < EXPERTS)
        x = tl.load(logits + tokens * EXPERTS + lanes, mask=real, other=0.0).to(tl.float32)
        tail = tl.exp(-tl.abs(x))  # There is no log1p, so a series serves where it is small.
        tail = tl.where(tail < 0.01, tail * (1.0 - tail * (0.5 - tail / 3.0)), tl.log(1.0 + tail))
        scores = tl.sqrt(tl.maximum(x, 0.0) + tail)
        merit = tl.where(numbers < EXPERTS, scores, -1e30)
        if bias is not None:
            merit += tl.load(bias + lanes, mask=lanes < EXPERTS, other=0.0)
        chosen, shares = tl.zeros((TILE, PICKS), tl.float32), tl.zeros((TILE, PICKS), tl.float32)
        if fixed is not None:
            chosen = tl.load(fixed + own, mask=kept, other=0).to(tl.float32)
        for turn in range(TOP_K):
            now = turns == tl.cast(turn, tl.float32)
            if fixed is not None:
                best = tl.sum(tl.where(now, chosen, 0.0), axis=1)[:, None]
            else:  # NaN equals nothing, and so takes the last expert.
                peak = tl.max(merit, axis=1)[:, None]
                best = tl.min(tl.where(merit == peak, numbers, EXPERTS - 1.0), axis=1)[:, None]
                merit, chosen = tl.where(numbers == best, -1e30, merit), tl.where(now, best, chosen)
            share = tl.sum(tl.where(numbers == best, scores, 0.0), axis=1)[:, None]
            shares = tl.where(now, share, shares)
        tl.store(weights + own, shares * scale / (tl.sum(shares, axis=1)[:, None] + 1e-20), kept)
        if padding is not None:
            marks = tl.load(padding + tokens, mask=tokens < rows, other=0).to(tl.float32)
            chosen = tl.maximum(chosen, marks * EXPERTS)
        tl.store(ids + own, chosen.to(tl.int32), kept)


def route_by_sqrtsoftplus(
    logits: Tensor,
    top_k: int,
    scale: float,
    bias: Tensor | None,
    fixed: Tensor | None,
    padding: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Normalised weights, and the best experts or the `fixed` ones. Padding gets one too many."""
    (rows, experts), marks = logits.shape, None if padding is None else padding.view(torch.int8)
    weights, ids = logits.new_empty(rows, top_k), logits.new_empty(rows, top_k, dtype=torch.int32)
    lanes, picks = (max(triton.next_power_of_2(count), 8) for count in (experts, top_k))
    tile = min(SCORES_IN_A_TILE // lanes, 32)
    sqrtsoftplus_routing_kernel[token_grid(triton.cdiv(rows, tile))](
        *(logits.contiguous(), bias, fixed, marks, weights, ids, scale, rows),
        *(experts, top_k, lanes, picks, tile),
    )
    return weights, ids
