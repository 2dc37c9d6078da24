"""The gating operator, at published sizes. The vendor has a kernel for each kind of grouping."""

import torch

from vllm_ascend.check.probes.base import Pairs, npu, probe
from vllm_ascend.ops.moe.routing import Gating

ROWS, PADDED = 67, 5


def shares(gating: Gating, logits: torch.Tensor) -> torch.Tensor:
    """The weight of every expert for each row."""
    scores = logits.sigmoid() if gating.sigmoid else logits.softmax(dim=1)
    ranked = scores if gating.bias is None else scores + gating.bias
    groups = ranked.view(len(logits), gating.groups, -1)
    merit = groups.amax(dim=2) if gating.bias is None else groups.topk(2).values.sum(dim=2)
    kept = merit >= merit.topk(gating.kept_groups).values[:, -1:]
    ranked = groups.where(kept[..., None], -torch.inf).flatten(1)
    weights = scores * (ranked >= ranked.topk(gating.top_k).values[:, -1:])
    return gating.scale * weights / (weights.sum(dim=1, keepdim=True) if gating.renormalize else 1)


@probe("Routing: softmax in groups, as DeepSeek-V2", experts=160, groups=(8, 3), sigmoid=False)
@probe("Routing: sigmoid and bias, as GLM-4.5", experts=160)
@probe("Routing: sigmoid and bias, as Kimi-K2", experts=384)
@probe("Routing: sigmoid and bias in groups, as DeepSeek-V3", experts=256, groups=(8, 4))
def gating(experts: int, groups: tuple[int, int] = (1, 1), sigmoid: bool = True) -> Pairs:
    # Distinct in bf16, since a tie may fall either way.
    logits = (torch.rand(ROWS, experts).argsort(dim=1) - experts // 2).bfloat16() / 64
    bias = torch.randn(experts) / 4 if sigmoid else None
    rule = Gating(8, sigmoid, sigmoid, bias, *groups, scale=2.5)
    on_device = rule._replace(bias=None if bias is None else npu(bias))
    weights, ids, _ = on_device.route(npu(logits), npu(torch.arange(ROWS) >= ROWS - PADDED))
    yield ids[-PADDED:], torch.full((PADDED, rule.top_k), experts)
    weights, ids, logits = weights[:-PADDED].cpu(), ids[:-PADDED].cpu(), logits[:-PADDED]
    spread = ((ids[..., None] == torch.arange(experts)) * weights[..., None]).sum(dim=1)
    yield spread, shares(rule, logits.float())
