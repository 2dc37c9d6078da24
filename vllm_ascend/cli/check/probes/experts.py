"""Routing and experts, at published sizes. The vendor has a kernel for each kind of grouping."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, ClassVar, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.activation import MoEActivation

from vllm_ascend.cli.check.probes.base import ROWS, Pairs, captured, noise, npu, probe
from vllm_ascend.cli.check.probes.int8 import codes, laid_out
from vllm_ascend.cli.check.probes.reference import swiglu
from vllm_ascend.kernels.layers.sqrtsoftplus_routing import route_by_sqrtsoftplus
from vllm_ascend.ops.moe.dispatch import AllGatherDispatcher
from vllm_ascend.ops.moe.experts import AscendMoEMethod, AscendMoEMethodBase
from vllm_ascend.ops.moe.routing import Gating
from vllm_ascend.quantization import w4a8, w4a16, w8a8

PADDED = 5
NUM_EXPERTS = 8


def shares(gating: Gating, logits: Tensor) -> Tensor:
    """The weight of every expert for each row."""
    scores = logits.sigmoid() if gating.scoring_func == "sigmoid" else logits.softmax(dim=1)
    biased = scores if gating.bias is None else scores + gating.bias
    groups = biased.view(len(logits), gating.num_expert_group, -1)
    group_scores = groups.amax(dim=2) if gating.bias is None else groups.topk(2).values.sum(dim=2)
    is_kept = group_scores >= group_scores.topk(gating.topk_group).values[:, -1:]
    candidates = groups.where(is_kept[..., None], -torch.inf).flatten(1)
    weights = scores.where(candidates >= candidates.topk(gating.top_k).values[:, -1:], 0)
    total = weights.sum(dim=1, keepdim=True) if gating.renormalize else 1
    return gating.routed_scaling_factor * weights / total


@probe("Routing: softmax in groups, as DeepSeek-V2", experts=160, groups=(8, 3), sigmoid=False)
@probe("Routing: sigmoid and bias, as GLM-4.5", experts=160)
@probe("Routing: sigmoid and bias, as Kimi-K2", experts=384)
@probe("Routing: sigmoid and bias in groups, as DeepSeek-V3", experts=256, groups=(8, 4))
def gating(experts: int, groups: tuple[int, int] = (1, 1), sigmoid: bool = True) -> Pairs:
    # Distinct in bf16, since a tie may fall either way.
    logits = (torch.rand(ROWS, experts).argsort(dim=1) - experts // 2).bfloat16() / 64
    bias = torch.randn(experts) / 4 if sigmoid else None
    num_expert_group, topk_group = groups
    rule = Gating(
        top_k=8,
        renormalize=sigmoid,
        scoring_func="sigmoid" if sigmoid else "softmax",
        bias=bias,
        num_expert_group=num_expert_group,
        topk_group=topk_group,
        routed_scaling_factor=2.5,
    )
    on_device = rule._replace(bias=None if bias is None else npu(bias))
    is_padding = torch.arange(ROWS) >= ROWS - PADDED
    topk_weights, topk_ids, _ = on_device.route(npu(logits), npu(is_padding))
    yield topk_ids[-PADDED:], torch.full((PADDED, rule.top_k), experts)
    is_chosen = topk_ids[:-PADDED].cpu()[..., None] == torch.arange(experts)
    by_expert = torch.where(is_chosen, topk_weights[:-PADDED].cpu()[..., None], 0).sum(dim=1)
    yield by_expert, shares(rule, logits[:-PADDED].float())


@probe("Kernel: DeepSeek-V4's routing, by score and by token")
def sqrtsoftplus_routing() -> Pairs:
    logits = torch.randn(ROWS, 256) * 4 - 4
    bias = torch.randn(256)
    scores = F.softplus(logits).sqrt()
    hash_ids = torch.rand(ROWS, 256).topk(6).indices
    best_ids = (scores + bias).topk(6).indices
    by_score = route_by_sqrtsoftplus(npu(logits), 6, 1.5, npu(bias), None, None)
    by_token = route_by_sqrtsoftplus(npu(logits), 6, 1.5, None, npu(hash_ids.int()), None)
    for (topk_weights, topk_ids), expected_ids in ((by_score, best_ids), (by_token, hash_ids)):
        yield topk_ids, expected_ids
        yield topk_weights, 1.5 * F.normalize(scores.gather(1, expected_ids), p=1)


@dataclass
class Experts:
    """Eight experts, of which this rank holds the first `local`."""

    method: ClassVar[type[AscendMoEMethodBase]] = AscendMoEMethod
    local: int = NUM_EXPERTS
    hidden: int = 256
    width: int = 128
    padded: int = PADDED
    renormalize: bool = True
    dtype: torch.dtype = torch.bfloat16

    def __post_init__(self) -> None:
        self.gating = Gating(top_k=2, renormalize=self.renormalize)
        # A method reads only its weights and its activation from vLLM's layer.
        layer = SimpleNamespace(activation=MoEActivation.SILU, swiglu_limit=None)
        self.layer = cast(RoutedExperts, layer)
        self.gate_up = self._add_weight("w13", 2 * self.width, self.hidden)
        self.down = self._add_weight("w2", self.hidden, self.width)
        expert_map = None
        if self.local < NUM_EXPERTS:
            local_ids = [index if index < self.local else -1 for index in range(NUM_EXPERTS)]
            expert_map = npu(local_ids, torch.int32)
        self.dispatcher = AllGatherDispatcher(self.local, expert_map)

    def _add_weight(self, name: str, output_size: int, input_size: int) -> Tensor:
        """Gives the layer a weight as its method wants it, and returns it in fp32 on the host."""
        weight = noise(self.local, output_size, input_size, dtype=self.dtype) / 16
        setattr(self.layer, f"{name}_weight", npu(weight))
        return weight.float()

    def _rounded(self, rows: Tensor) -> Tensor:
        return rows

    def inputs(self) -> tuple[Tensor, ...]:
        """Rows, router logits without ties, and which rows are padding. Expert 1 gets no row."""
        logits = torch.rand(ROWS, NUM_EXPERTS).argsort(dim=1).bfloat16()
        logits[:, 1] = -1
        is_padding = torch.arange(ROWS) >= ROWS - self.padded
        return noise(ROWS, self.hidden, dtype=self.dtype), logits, is_padding

    def run(self, x: Tensor, logits: Tensor, is_padding: Tensor) -> Tensor:
        routes = self.gating.route(logits, is_padding)
        quantize = self.method.takes_int8_rows
        rows, scales, group_list, handle = self.dispatcher.dispatch(x, routes, quantize)
        rows = self.method.compute(self.layer, rows, scales, group_list, x.dtype)
        return self.dispatcher.combine(rows, routes, group_list, handle)

    def reference(self, x: Tensor, logits: Tensor, is_padding: Tensor) -> Tensor:
        activated = swiglu(self._rounded(x.float()) @ self.gate_up.mT)
        outputs = self._rounded(activated) @ self.down.mT
        weights = shares(self.gating, logits.float())[:, : self.local]
        weights = weights.masked_fill(is_padding[:, None], 0)
        return (weights.T[..., None] * outputs).sum(dim=0)


@dataclass
class Int8Experts(Experts):
    """By default they have the sizes of Qwen3-30B-A3B's."""

    method: ClassVar[type[AscendMoEMethodBase]] = w8a8.Int8MoEMethod
    hidden: int = 2048
    width: int = 768

    def _add_weight(self, name: str, output_size: int, input_size: int) -> Tensor:
        weight = codes(self.local, output_size, input_size)
        scales = (1 + torch.rand(self.local, output_size)) / 100 * input_size**-0.5
        on_device = laid_out(weight)
        fused = name == "w13" and w8a8.fuses_swiglu(on_device, is_plain_swiglu=True)
        scales = scales.to(w8a8.scale_dtype(self.dtype, fused))
        setattr(self.layer, f"{name}_weight", on_device)
        setattr(self.layer, f"{name}_scales", npu(scales))
        return weight * scales.float()[..., None]

    def _rounded(self, rows: Tensor) -> Tensor:
        step = rows.abs().amax(dim=-1, keepdim=True) / 127
        return (rows / step).round() * step

    def run(self, x: Tensor, logits: Tensor, is_padding: Tensor) -> Tensor:
        """bf16's tolerance covers the values that round to the next step between the products."""
        return super().run(x, logits, is_padding).bfloat16()


def _nibbles(values: Tensor, dim: int) -> Tensor:
    """Packs neighbours along `dim` into a byte, the first one low."""
    low, high = values.unflatten(dim, (-1, 2)).unbind(dim + 1)
    return (low & 0x0F) | (high << 4)


@dataclass
class W4A8Experts(Int8Experts):
    """CANN's page has only groups of 256, but its tiling also takes a scale for each channel."""

    method = w4a8.W4A8MoEMethod

    def _add_weight(self, name: str, output_size: int, input_size: int) -> Tensor:
        values = torch.randint(-8, 8, (self.local, output_size, input_size), dtype=torch.int8)
        scales = (1 + torch.rand(self.local, output_size, 1)) / 8 * input_size**-0.5
        weight, weight_scale = npu(_nibbles(values, dim=1)), npu(scales)
        setattr(self.layer, f"{name}_correction", w4a8.convert(weight, weight_scale))
        setattr(self.layer, f"{name}_weight", weight)
        setattr(self.layer, f"{name}_weight_scale", weight_scale)
        return values * scales


@dataclass
class W4A16Experts(Experts):
    """By default they are Kimi-K2.5's, on one rank of 16."""

    method = w4a16.W4A16MoEMethod
    hidden: int = 7168
    group_size: int = 32

    def _add_weight(self, name: str, output_size: int, input_size: int) -> Tensor:
        values = torch.randint(-8, 8, (self.local, output_size, input_size), dtype=torch.int8)
        scales = 1 + torch.rand(self.local, output_size, input_size // self.group_size)
        scales = (scales / 8 * input_size**-0.5).to(self.dtype)
        weight = npu(_nibbles(values + 8, dim=2).view(torch.int32))
        weight_scale = npu(scales)
        w4a16.convert(weight, weight_scale)
        setattr(self.layer, f"{name}_weight_packed", weight)
        setattr(self.layer, f"{name}_weight_scale", weight_scale)
        return values * scales.float().repeat_interleave(self.group_size, dim=2)


@probe("W4A16 experts: only padding", W4A16Experts, hidden=256, padded=ROWS)
@probe(
    "W4A16 experts: large ones in groups of 128, fp16",
    W4A16Experts,
    local=3,
    hidden=1024,
    width=1152,
    group_size=128,
    dtype=torch.half,
)
@probe("W4A16 experts", W4A16Experts)
@probe("W4A8 experts: only padding", W4A8Experts, hidden=256, width=64, padded=ROWS)
@probe("W4A8 experts: half of them on another rank, fp16", W4A8Experts, local=4, dtype=torch.half)
@probe("W4A8 experts: as DeepSeek-V3 on one rank of 16", W4A8Experts, hidden=7168, width=128)
@probe("W8A8 experts: too wide to fuse", Int8Experts, hidden=128, width=5184)
@probe("W8A8 experts: only padding", Int8Experts, hidden=256, width=128, padded=ROWS)
@probe("W8A8 experts: half of them on another rank, fp16", Int8Experts, local=4, dtype=torch.half)
@probe("W8A8 experts", Int8Experts)
@probe("Experts: only padding, as on an idle rank", padded=ROWS)
@probe("Experts: half of them on another rank", local=4, renormalize=False)
@probe("Experts: routing and grouped matmul")
def experts(kind: type[Experts] = Experts, **shape: Any) -> Pairs:
    layer = kind(**shape)
    inputs = layer.inputs()
    yield layer.run(*map(npu, inputs)), layer.reference(*inputs)


@probe("Graph: W4A16 experts", W4A16Experts, hidden=256)
@probe("Graph: W4A8 experts", W4A8Experts, hidden=256)
@probe("Graph: experts are routed anew at each replay")
def experts_replay(kind: type[Experts] = Experts, **shape: Any) -> Pairs:
    layer = kind(local=4, **shape)
    buffers = [npu(values) for values in layer.inputs()]
    graph, result = captured(lambda: layer.run(*buffers))
    inputs = layer.inputs()
    for buffer, values in zip(buffers, inputs, strict=True):
        buffer.copy_(values)
    graph.replay()
    yield result, layer.reference(*inputs)
