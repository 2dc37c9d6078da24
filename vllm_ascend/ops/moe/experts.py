"""Unquantised experts, and the way to and from any experts."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
import torch_npu
from torch import Tensor
from typing_extensions import override
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)

from vllm_ascend.ops.activation import swiglu
from vllm_ascend.ops.moe.routing import Routes, route_for

GROUPING = {"group_list_type": 1, "split_item": 2, "group_type": 0}


class RoutingMethod(FusedMoEMethodBase):
    _local_ids: Tensor | None = None

    @property
    @override
    def is_monolithic(self) -> bool:
        return True  # Routing happens here too: vLLM's own top-k is a CUDA kernel.

    @override
    def process_weights_after_loading(self, layer: Any) -> None:
        """It runs again at a reload, so it leaves alone whatever a graph may have captured."""
        if layer.expert_map is not None and self._local_ids is None:
            self._local_ids = number_locally(layer.expert_map, len(layer.w2_weight))


@UnquantizedFusedMoEMethod.register_oot
class AscendMoEMethod(RoutingMethod, UnquantizedFusedMoEMethod):
    @override
    def apply_monolithic(
        self, layer: Any, x: Tensor, router_logits: Tensor, input_ids: Any = None
    ) -> Tensor:
        routes = route_for(layer, router_logits, input_ids)
        # The operator takes (E, K, N), and reads a transposed view in place.
        weights = layer.w13_weight.mT, layer.w2_weight.mT
        return run_experts(x, routes, *weights, self._local_ids, layer.swiglu_limit)


def number_locally(expert_map: Tensor, num_local: int) -> Tensor:
    """Other ranks' experts, and padding, share one more number, so that their rows sort last."""
    return F.pad(expert_map.where(expert_map >= 0, num_local), (0, 1), value=num_local)


def run_experts(
    x: Tensor,
    routes: Routes,
    gate_up: Tensor,
    down: Tensor,
    local_ids: Tensor | None,
    limit: float | None = None,
) -> Tensor:
    def compute(rows: Tensor, _: Tensor, counts: Tensor) -> Tensor:
        (rows,) = torch_npu.npu_grouped_matmul([rows], [gate_up], group_list=counts, **GROUPING)
        rows = swiglu(rows, limit)
        return torch_npu.npu_grouped_matmul([rows], [down], group_list=counts, **GROUPING)[0]

    return through_experts(compute, x, routes, len(down), local_ids)


def through_experts(
    compute: Callable[[Tensor, Tensor, Tensor], Tensor],
    x: Tensor,
    routes: Routes,
    num_experts: int,
    local_ids: Tensor | None,
    quantize: bool = False,
) -> Tensor:
    """This rank's share of the sum. No count reaches the host, so it can be captured.

    `compute` gets the rows in their experts' order, their scales if int8, and each expert's count.
    """
    weights, ids, padding = routes
    if local_ids is not None:
        ids = local_ids.index_select(0, ids.flatten()).view_as(ids)
    rows, order, counts, scales = torch_npu.npu_moe_init_routing_v2(
        x,
        ids,
        active_num=ids.numel(),
        expert_num=num_experts + 1,
        expert_tokens_num_type=1,
        expert_tokens_num_flag=True,
        quant_mode=1 if quantize else -1,
        active_expert_range=[0, num_experts + 1],
    )
    counts = counts[:num_experts]
    rows = compute(rows, scales, counts)
    # Rows past the last group were never written, and a zero weight would not cancel NaN.
    if local_ids is not None:
        unwritten = torch.arange(len(rows), device=rows.device) >= counts.sum()
        rows.masked_fill_(unwritten[:, None], 0)
    result = torch_npu.npu_moe_token_unpermute(rows, order, weights.to(rows.dtype))
    if local_ids is None and padding is not None:
        result.masked_fill_(padding[:, None], 0)
    return result
