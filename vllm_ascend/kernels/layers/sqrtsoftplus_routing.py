"""Routing by the square root of softplus, a score that the vendor's operator does not document."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vllm_ascend.kernels.layers.tiling import token_grid

SCORES_IN_A_TILE = 1024


@triton.jit(do_not_specialize=["is_padding_ptr", "num_tokens"])
def sqrtsoftplus_routing_kernel(
    logits_ptr,
    bias_ptr,
    hash_ids_ptr,
    is_padding_ptr,
    topk_weights_ptr,
    topk_ids_ptr,
    routed_scaling_factor,
    num_tokens,
    NUM_EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    PADDED_TOP_K: tl.constexpr,
    TILE: tl.constexpr,
):
    lanes = tl.arange(0, PADDED_EXPERTS)[None, :]
    picks = tl.arange(0, PADDED_TOP_K)[None, :]
    # Ids are held as floats, because the vector unit compares integers one at a time.
    expert_ids = lanes.to(tl.float32)
    ranks = picks.to(tl.float32)
    for start in range(tl.program_id(0) * TILE, num_tokens, tl.num_programs(0) * TILE):
        tokens = start + tl.arange(0, TILE)[:, None]
        topk_offsets = tokens * TOP_K + picks
        topk_mask = (tokens < num_tokens) & (picks < TOP_K)
        logits_mask = (tokens < num_tokens) & (lanes < NUM_EXPERTS)
        logits_ptrs = logits_ptr + tokens * NUM_EXPERTS + lanes
        logits = tl.load(logits_ptrs, mask=logits_mask, other=0.0).to(tl.float32)
        # There is no log1p, so a series serves where its argument is small.
        tail = tl.exp(-tl.abs(logits))
        tail = tl.where(tail < 0.01, tail * (1.0 - tail * (0.5 - tail / 3.0)), tl.log(1.0 + tail))
        scores = tl.sqrt(tl.maximum(logits, 0.0) + tail)
        biased = tl.where(expert_ids < NUM_EXPERTS, scores, -1e30)
        if bias_ptr is not None:
            biased += tl.load(bias_ptr + lanes, mask=lanes < NUM_EXPERTS, other=0.0)
        topk_ids = tl.zeros((TILE, PADDED_TOP_K), tl.float32)
        topk_weights = tl.zeros((TILE, PADDED_TOP_K), tl.float32)
        if hash_ids_ptr is not None:
            topk_ids = tl.load(hash_ids_ptr + topk_offsets, mask=topk_mask, other=0).to(tl.float32)
        for rank in range(TOP_K):
            is_rank = ranks == tl.cast(rank, tl.float32)
            if hash_ids_ptr is not None:
                best = tl.sum(tl.where(is_rank, topk_ids, 0.0), axis=1)[:, None]
            else:  # NaN equals nothing, and so takes the last expert.
                peak = tl.max(biased, axis=1)[:, None]
                candidates = tl.where(biased == peak, expert_ids, NUM_EXPERTS - 1.0)
                best = tl.min(candidates, axis=1)[:, None]
                biased = tl.where(expert_ids == best, -1e30, biased)
                topk_ids = tl.where(is_rank, best, topk_ids)
            weight = tl.sum(tl.where(expert_ids == best, scores, 0.0), axis=1)[:, None]
            topk_weights = tl.where(is_rank, weight, topk_weights)
        tl.store(
            topk_weights_ptr + topk_offsets,
            topk_weights * routed_scaling_factor / (tl.sum(topk_weights, axis=1)[:, None] + 1e-20),
            topk_mask,
        )
        if is_padding_ptr is not None:
            is_padding = tl.load(is_padding_ptr + tokens, mask=tokens < num_tokens, other=0)
            topk_ids = tl.maximum(topk_ids, is_padding.to(tl.float32) * NUM_EXPERTS)
        tl.store(topk_ids_ptr + topk_offsets, topk_ids.to(tl.int32), topk_mask)


def route_by_sqrtsoftplus(
    logits: Tensor,
    top_k: int,
    routed_scaling_factor: float,
    bias: Tensor | None,
    hash_ids: Tensor | None,
    is_padding: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Returns normalised weights, and the ids of the best experts or else `hash_ids`.

    A row of padding gets the id after the last expert's.
    """
    num_tokens, num_experts = logits.shape
    topk_weights = logits.new_empty(num_tokens, top_k)
    topk_ids = logits.new_empty(num_tokens, top_k, dtype=torch.int32)
    padded_experts = max(triton.next_power_of_2(num_experts), 8)
    padded_top_k = max(triton.next_power_of_2(top_k), 8)
    tile = min(SCORES_IN_A_TILE // padded_experts, 32)
    sqrtsoftplus_routing_kernel[token_grid(triton.cdiv(num_tokens, tile))](
        logits_ptr=logits.contiguous(),
        bias_ptr=bias,
        hash_ids_ptr=hash_ids,
        is_padding_ptr=None if is_padding is None else is_padding.view(torch.int8),
        topk_weights_ptr=topk_weights,
        topk_ids_ptr=topk_ids,
        routed_scaling_factor=routed_scaling_factor,
        num_tokens=num_tokens,
        NUM_EXPERTS=num_experts,
        TOP_K=top_k,
        PADDED_EXPERTS=padded_experts,
        PADDED_TOP_K=padded_top_k,
        TILE=tile,
    )
    return topk_weights, topk_ids
