"""Routing and experts, at published sizes. The vendor has a kernel for each kind of grouping."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_ascend.cli.check.probes.base import ROWS, Pairs, captured, noise, npu, probe
from vllm_ascend.cli.check.probes.int8 import codes, laid_out
from vllm_ascend.cli.check.probes.reference import swiglu
from vllm_ascend.kernels.layers.sqrtsoftplus_routing import route_by_sqrtsoftplus
from vllm_ascend.ops.moe.experts import number_locally, run_experts
from vllm_ascend.ops.moe.routing import Gating
from vllm_ascend.quantization import experts as int8

PADDED = 5


def shares(gating: Gating, logits: Tensor) -> Tensor:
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


@probe("Kernel: DeepSeek-V4's routing, by score and by token")
def sqrtsoftplus_routing() -> Pairs:
    logits, bias = torch.randn(ROWS, 256) * 4 - 4, torch.randn(256)
    scores, fixed = F.softplus(logits).sqrt(), torch.rand(ROWS, 256).topk(6).indices
    best = (scores + bias).topk(6).indices
    for ids, offsets, table in ((best, npu(bias), None), (fixed, None, npu(fixed.int()))):
        weights, chosen = route_by_sqrtsoftplus(npu(logits), 6, 1.5, offsets, table, None)
        yield chosen, ids
        yield weights, 1.5 * F.normalize(scores.gather(1, ids), p=1)


@dataclass
class Experts:
    """Eight experts, of which this rank holds the first `local`."""

    local: int = 8
    hidden: int = 256
    width: int = 128
    padded: int = PADDED
    renormalize: bool = True
    dtype: torch.dtype = torch.bfloat16

    def __post_init__(self) -> None:
        self.gating = Gating(2, self.renormalize)
        self.gate_up, first = self._matrices(2 * self.width, self.hidden, is_first=True)
        self.down, second = self._matrices(self.hidden, self.width, is_first=False)
        numbers = npu([*range(self.local), *[-1] * (8 - self.local)], torch.int32)
        local_ids = number_locally(numbers, self.local) if self.local < 8 else None
        self.on_device = first, second, local_ids

    def _matrices(self, rows: int, columns: int, is_first: bool) -> tuple[Tensor, Any]:
        """In fp32 on the host, and as the operator takes them."""
        weight = noise(self.local, rows, columns, dtype=self.dtype) / 16
        return weight.float(), npu(weight).mT

    def _rounded(self, rows: Tensor) -> Tensor:
        return rows

    def inputs(self) -> tuple[Tensor, ...]:
        """Rows, router logits without ties, and which rows are padding. Expert 1 gets no row."""
        logits = torch.rand(ROWS, 8).argsort(dim=1).bfloat16()
        logits[:, 1] = -1
        padding = torch.arange(ROWS) >= ROWS - self.padded
        return noise(ROWS, self.hidden, dtype=self.dtype), logits, padding

    def run(self, x: Tensor, logits: Tensor, padding: Tensor) -> Tensor:
        return run_experts(x, self.gating.route(logits, padding), *self.on_device)

    def reference(self, x: Tensor, logits: Tensor, padding: Tensor) -> Tensor:
        outputs = self._rounded(swiglu(self._rounded(x.float()) @ self.gate_up.mT)) @ self.down.mT
        weights = shares(self.gating, logits.float())[:, : self.local] * ~padding[:, None]
        return (weights.T[..., None] * outputs).sum(dim=0)


@dataclass
class Int8Experts(Experts):
    hidden: int = 2048  # As Qwen3-30B-A3B's.
    width: int = 768

    def _matrices(self, rows: int, columns: int, is_first: bool) -> tuple[Tensor, Any]:
        weight, scales = codes(self.local, rows, columns), (1 + torch.rand(self.local, rows)) / 100
        scales, on_device = scales * columns**-0.5, laid_out(weight)
        scales = scales.to(int8.scale_dtype(self.dtype, is_first and int8.is_fused(on_device)))
        return weight * scales.float()[..., None], int8.Matrices(on_device, npu(scales))

    def _rounded(self, rows: Tensor) -> Tensor:
        step = rows.abs().amax(dim=-1, keepdim=True) / 127
        return (rows / step).round() * step

    def run(self, x: Tensor, logits: Tensor, padding: Tensor) -> Tensor:
        """In bf16, whose tolerance covers values that round to the next step between products."""
        routes = self.gating.route(logits, padding)
        return int8.run_int8_experts(x, routes, *self.on_device).bfloat16()


@probe("W8A8 experts: too wide to fuse", Int8Experts, hidden=128, width=5184)
@probe("W8A8 experts: only padding", Int8Experts, hidden=256, width=128, padded=ROWS)
@probe("W8A8 experts: half of them on another rank, fp16", Int8Experts, local=4, dtype=torch.half)
@probe("W8A8 experts", Int8Experts)
@probe("Experts: only padding, as on an idle rank", padded=ROWS)
@probe("Experts: half of them on another rank", local=4, renormalize=False)
@probe("Experts: routing and grouped matmul")
def experts(kind: type = Experts, **shape: Any) -> Pairs:
    inputs = (layer := kind(**shape)).inputs()
    yield layer.run(*map(npu, inputs)), layer.reference(*inputs)


@probe("Graph: experts are routed anew at each replay")
def experts_replay() -> Pairs:
    buffers = [*map(npu, (layer := Experts(local=4)).inputs())]
    graph, result = captured(lambda: layer.run(*buffers))
    for buffer, values in zip(buffers, inputs := layer.inputs(), strict=True):
        buffer.copy_(values)
    graph.replay()
    yield result, layer.reference(*inputs)
