"""Mixture of experts on the vendor's routing and grouped-matmul operators."""

from typing import Any

import torch
import torch_npu
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)


@UnquantizedFusedMoEMethod.register_oot
class AscendMoEMethod(UnquantizedFusedMoEMethod):
    @property
    def is_monolithic(self) -> bool:
        return True  # Routing happens here too: vLLM's own top-k is a CUDA kernel.

    def create_weights(self, layer: Any, *args: Any, **kwargs: Any) -> None:
        unsupported = {
            "grouped top-k routing": layer.use_grouped_topk,
            "a custom routing function": layer.custom_routing_function is not None,
            f"{layer.scoring_func} scoring": layer.scoring_func != "softmax",
            "a routing bias": layer.e_score_correction_bias is not None,
            "a routed scaling factor": layer.routed_scaling_factor != 1.0,
            "router weights on the input": layer.apply_router_weight_on_input,
            f"the activation {layer.activation}": layer.activation != MoEActivation.SILU,
            "a clamped SwiGLU": layer.swiglu_limit is not None,
            "expert biases": self.moe.has_bias,
        }
        for feature, used in unsupported.items():
            if used:
                raise ValueError(f"This model's experts use {feature}; Ascend serves Qwen3-MoE's.")
        super().create_weights(layer, *args, **kwargs)

    def process_weights_after_loading(self, layer: Any) -> None:
        for weight in (layer.w13_weight, layer.w2_weight):
            weight.data = weight.data.transpose(1, 2).contiguous()  # The operator's (E, K, N).
        # Other ranks' experts share one more number, so that their rows are sorted last.
        local = layer.expert_map
        self._local_ids = local if local is None else local.where(local >= 0, len(layer.w2_weight))

    def apply_monolithic(
        self, layer: Any, x: torch.Tensor, router_logits: torch.Tensor, input_ids: Any = None
    ) -> torch.Tensor:
        weights, ids, _ = torch_npu.npu_moe_gating_top_k_softmax(router_logits, k=layer.top_k)
        if layer.renormalize:
            weights = weights / weights.sum(-1, keepdim=True)
        return run_experts(x, weights, ids, layer.w13_weight, layer.w2_weight, self._local_ids)


def run_experts(
    x: torch.Tensor,
    weights: torch.Tensor,
    ids: torch.Tensor,
    gate_up: torch.Tensor,
    down: torch.Tensor,
    local_ids: torch.Tensor | None,
) -> torch.Tensor:
    """This rank's share of the sum. No count reaches the host, so it can be captured."""
    num_experts = len(down)
    if local_ids is not None:
        ids = local_ids.index_select(0, ids.flatten()).view_as(ids)
    num_groups = num_experts + (local_ids is not None)
    rows, order, counts, _ = torch_npu.npu_moe_init_routing_v2(
        x,
        ids,
        active_num=ids.numel(),
        expert_num=num_groups,
        expert_tokens_num_type=1,
        expert_tokens_num_flag=True,
        active_expert_range=[0, num_groups],
    )
    counts = counts[:num_experts]
    grouping = {"group_list": counts, "group_list_type": 1, "split_item": 2, "group_type": 0}
    (rows,) = torch_npu.npu_grouped_matmul([rows], [gate_up], **grouping)
    (rows,) = torch_npu.npu_grouped_matmul([torch_npu.npu_swiglu(rows)], [down], **grouping)
    if local_ids is not None:
        # Rows past the last group were never written, and a zero weight would not cancel NaN.
        unwritten = torch.arange(len(rows), device=rows.device) >= counts.sum()
        rows.masked_fill_(unwritten[:, None], 0)
    return torch_npu.npu_moe_token_unpermute(rows, order, weights.to(rows.dtype))
