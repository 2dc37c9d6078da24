"""Experts with int8 weights. Their inputs are always scaled by row."""

from typing import Any, NamedTuple

import torch
import torch_npu
from torch import Tensor
from typing_extensions import override
from vllm.model_executor.utils import refill_derived, set_weight_attrs

from vllm_ascend.ops.activation import swiglu
from vllm_ascend.ops.moe.experts import GROUPING, RoutingMethod, through_experts
from vllm_ascend.ops.moe.routing import Routes, route_for
from vllm_ascend.quantization.operators import Quantizer, fills_tiles, lay_out

WIDEST_FUSED = 10240  # op-plugin's page for npu_grouped_matmul_swiglu_quant_v2.


class Matrices(NamedTuple):
    weight: Tensor  # (E, K, N)
    scales: Tensor  # (E, N)

    def times(self, rows: Tensor, scales: Tensor, counts: Tensor, dtype: torch.dtype) -> Tensor:
        options = {"scale": [self.scales], "per_token_scale": [scales], "output_dtype": dtype}
        return torch_npu.npu_grouped_matmul(
            [rows], [self.weight], group_list=counts, **options, **GROUPING
        )[0]


def is_fused(gate_up: Tensor) -> bool:
    return fills_tiles(gate_up) and gate_up.shape[-1] <= WIDEST_FUSED


def scale_dtype(dtype: torch.dtype, fused: bool) -> torch.dtype:
    """A grouped product gives bf16 only from bf16 scales."""
    return dtype if dtype == torch.bfloat16 and not fused else torch.float32


def run_int8_experts(
    x: Tensor,
    routes: Routes,
    gate_up: Matrices,
    down: Matrices,
    local_ids: Tensor | None,
    limit: float | None = None,
) -> Tensor:
    def compute(rows: Tensor, scales: Tensor, counts: Tensor) -> Tensor:
        if limit is None and is_fused(gate_up.weight):  # Neither fused operator clamps.
            rows, scales = torch_npu.npu_grouped_matmul_swiglu_quant_v2(
                rows, [gate_up.weight], [gate_up.scales], scales, counts, group_list_type=1
            )
        else:
            halves, quantize = gate_up.times(rows, scales, counts, x.dtype), Quantizer()
            codes = quantize.swiglu(halves) if limit is None else quantize(swiglu(halves, limit))
            rows, scales = codes.data, codes.scale
        return down.times(rows, scales, counts, x.dtype)

    return through_experts(compute, x, routes, len(down.weight), local_ids, quantize=True)


class Int8MoEMethod(RoutingMethod):
    def __init__(self, moe: Any, by_channel: bool) -> None:
        super().__init__(moe)
        self.by_channel = by_channel

    @override
    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        *,
        weight_loader: Any,
        **options: Any,
    ) -> None:
        width, kind = intermediate_size_per_partition, "channel" if self.by_channel else "tensor"
        for name, rows, columns, parts in (
            ("w13_weight", 2 * width, hidden_size, (2,)),
            ("w2_weight", hidden_size, width, ()),
        ):
            weight = torch.empty(num_experts, rows, columns, dtype=torch.int8)
            shape = num_experts, *((rows, 1) if self.by_channel else parts)
            scale = torch.empty(shape, dtype=torch.float32)
            for key, data in ((name, weight), (f"{name}_scale", scale)):
                layer.register_parameter(key, held := torch.nn.Parameter(data, requires_grad=False))
                set_weight_attrs(held, {"weight_loader": weight_loader, "quant_method": kind})

    @override
    def get_fused_moe_quant_config(self, layer: Any) -> None:
        """Only vLLM's own kernels read one."""

    @override
    def process_weights_after_loading(self, layer: Any) -> None:
        super().process_weights_after_loading(layer)
        for name in ("w13", "w2"):
            lay_out(weight := getattr(layer, f"{name}_weight"))
            saved = getattr(layer, f"{name}_weight_scale").data.view(len(weight), -1, 1)
            scales = saved.expand(-1, -1, weight.shape[-1] // saved.shape[1]).flatten(1)
            fused = name == "w13" and is_fused(weight) and layer.swiglu_limit is None
            dtype = scale_dtype(layer.params_dtype, fused)
            refill_derived(layer, f"{name}_scales", scales.to(dtype).contiguous())

    @override
    def apply_monolithic(
        self, layer: Any, x: Tensor, router_logits: Tensor, input_ids: Any = None
    ) -> Tensor:
        gate_up = Matrices(layer.w13_weight, layer.w13_scales)
        down = Matrices(layer.w2_weight, layer.w2_scales)
        routes = route_for(layer, router_logits, input_ids)
        return run_int8_experts(x, routes, gate_up, down, self._local_ids, layer.swiglu_limit)
