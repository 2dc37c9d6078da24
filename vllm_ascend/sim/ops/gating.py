"""Grouped and biased gating. Limits: op-plugin's page, and moe_gating_top_k_tiling.cpp."""

import math

import torch
from torch import Tensor

from vllm_ascend.sim.ops.registry import FLOATS, launch, require, vendor_op


@vendor_op(
    "npu_moe_gating_top_k(Tensor x, int k, *, Tensor? bias=None, Tensor? input_ids=None,"
    " Tensor? tid2eid=None, int k_group=1, int group_count=1, int group_select_mode=0,"
    " int renorm=0, int norm_type=0, bool out_flag=False, float routed_scaling_factor=1.0,"
    " float eps=1e-20) -> (Tensor, Tensor, Tensor)"
)
def gating_top_k(
    x: Tensor,
    k: int,
    *,
    bias: Tensor | None = None,
    k_group: int = 1,
    group_count: int = 1,
    group_select_mode: int = 0,
    renorm: int = 0,
    norm_type: int = 0,
    routed_scaling_factor: float = 1.0,
    eps: float = 1e-20,
) -> tuple[Tensor, ...]:
    require(x.dtype in FLOATS and x.dim() == 2 and len(x), "x is a float (tokens, experts)")
    require(1 <= k_group <= group_count, "k_group is 1 to group_count")
    group_size, remainder = divmod(x.shape[1], group_count)
    require(remainder == 0 and group_size > 2, "groups are equal, of 3 experts or more")
    padded_group_size = math.ceil(group_size / 32) * 32
    require(group_count * padded_group_size <= 2048, "groups rounded up to 32 hold at most 2048")
    require(1 <= k <= k_group * group_size, "the kept groups hold k experts")
    require(renorm == 0, "renorm is 0")
    require(norm_type in (0, 1) and group_select_mode in (0, 1), "both modes are 0 or 1")
    if bias is not None:
        require(bias.dtype == x.dtype, "bias has the type of x")
        require(bias.shape == x.shape[1:], "bias has one entry for each expert")

    def shapes(x: Tensor, bias: Tensor | None) -> tuple[Tensor, ...]:
        ids = x.new_empty(len(x), k, dtype=torch.int32)
        return x.new_empty(len(x), k), ids, x.new_empty(x.shape, dtype=torch.float32)

    def best(values: Tensor, count: int) -> Tensor:
        return values.argsort(dim=-1, descending=True, stable=True)[:, :count]

    def compute(x: Tensor, bias: Tensor | None) -> tuple[Tensor, ...]:
        scores = x.float().sigmoid() if norm_type else x.float().softmax(-1)
        biased_scores = scores if bias is None else scores + bias
        groups = biased_scores.unflatten(1, (group_count, group_size))
        # A group scores its best expert in mode 0, and the sum of its best two in mode 1.
        group_scores = groups.topk(2 if group_select_mode else 1).values.sum(-1)
        dropped = torch.ones_like(group_scores, dtype=torch.bool)
        dropped.scatter_(1, best(group_scores, k_group), False)
        ids = best(groups.masked_fill(dropped[..., None], -torch.inf).flatten(1), k)
        weights = scores.gather(1, ids)
        # moe_gating_top_k_generalized.h always renormalises a sigmoid, and never a softmax.
        if norm_type:
            weights = weights / (weights.sum(-1, keepdim=True) + eps)
        unwritten = torch.full_like(scores, torch.nan)
        return (weights * routed_scaling_factor).to(x.dtype), ids.int(), unwritten

    return launch("moe_gating_top_k", compute, x, bias, shapes=shapes)
