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
    # Ids are held as floats, because the vector unit compares integers one at a time.
    expert_ids, ranks = lanes.to(tl.float32), picks.to(tl.float32)
    for start in range(tl.program_id(0) * TILE, rows, tl.num_programs(0) * TILE):
        tokens = start + tl.arange(0, TILE)[:, None]
        topk_offsets, topk_mask = tokens * TOP_K + picks, (tokens < rows) & (picks < TOP_K)
        logits_mask = (tokens < rows) & (lanes < EXPERTS)
        x = tl.load(logits + tokens * EXPERTS + lanes, mask=logits_mask, other=0.0).to(tl.float32)
        tail = tl.exp(-tl.abs(x))  # There is no log1p, so a series serves where it is small.
        tail = tl.where(tail < 0.01, tail * (1.0 - tail * (0.5 - tail / 3.0)), tl.log(1.0 + tail))
        scores = tl.sqrt(tl.maximum(x, 0.0) + tail)
        biased = tl.where(expert_ids < EXPERTS, scores, -1e30)
        if bias is not None:
            biased += tl.load(bias + lanes, mask=lanes < EXPERTS, other=0.0)
        topk_ids, topk_weights = (
            tl.zeros((TILE, PICKS), tl.float32),
            tl.zeros((TILE, PICKS), tl.float32),
        )
        if fixed is not None:
            topk_ids = tl.load(fixed + topk_offsets, mask=topk_mask, other=0).to(tl.float32)
        for rank in range(TOP_K):
            is_rank = ranks == tl.cast(rank, tl.float32)
            if fixed is not None:
                best = tl.sum(tl.where(is_rank, topk_ids, 0.0), axis=1)[:, None]
            else:  # NaN equals nothing, and so takes the last expert.
                peak = tl.max(biased, axis=1)[:, None]
                best = tl.min(tl.where(biased == peak, expert_ids, EXPERTS - 1.0), axis=1)[:, None]
                biased, topk_ids = (
                    tl.where(expert_ids == best, -1e30, biased),
                    tl.where(is_rank, best, topk_ids),
                )
            weight = tl.sum(tl.where(expert_ids == best, scores, 0.0), axis=1)[:, None]
            topk_weights = tl.where(is_rank, weight, topk_weights)
        tl.store(
            weights + topk_offsets,
            topk_weights * scale / (tl.sum(topk_weights, axis=1)[:, None] + 1e-20),
            topk_mask,
        )
        if padding is not None:
            is_padding = tl.load(padding + tokens, mask=tokens < rows, other=0).to(tl.float32)
            topk_ids = tl.maximum(topk_ids, is_padding * EXPERTS)
        tl.store(ids + topk_offsets, topk_ids.to(tl.int32), topk_mask)


def route_by_sqrtsoftplus(
    logits: Tensor,
    top_k: int,
    scale: float,
    bias: Tensor | None,
    fixed: Tensor | None,
    padding: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Returns normalised weights, and the ids of the best experts or else the `fixed` ones.

    A row of padding gets the id after the last expert's.
    """
    num_tokens, num_experts = logits.shape
    weights = logits.new_empty(num_tokens, top_k)
    ids = logits.new_empty(num_tokens, top_k, dtype=torch.int32)
    padded_experts = max(triton.next_power_of_2(num_experts), 8)
    padded_top_k = max(triton.next_power_of_2(top_k), 8)
    tile = min(SCORES_IN_A_TILE // padded_experts, 32)
    sqrtsoftplus_routing_kernel[token_grid(triton.cdiv(num_tokens, tile))](
        logits=logits.contiguous(),
        bias=bias,
        fixed=fixed,
        padding=None if padding is None else padding.view(torch.int8),
        weights=weights,
        ids=ids,
        scale=scale,
        rows=num_tokens,
        EXPERTS=num_experts,
        TOP_K=top_k,
        LANES=padded_experts,
        PICKS=padded_top_k,
        TILE=tile,
    )
    return weights, ids
