"""Takes each row to its experts, and brings back the weighted sum of their results."""

from typing import Any, Protocol

import torch
import torch.nn.functional as F
import torch_npu
from torch import Tensor
from vllm.model_executor.layers.fused_moe import RoutedExperts

from vllm_ascend.ops.moe.routing import Routes


class Dispatcher(Protocol):
    """No count may reach the host, so that a graph can capture both directions."""

    def dispatch(
        self, x: Tensor, routes: Routes, quantize: bool
    ) -> tuple[Tensor, Tensor, Tensor, Any]:
        """Returns the rows in their experts' order, their scales, each local expert's number of
        rows, and a handle for `combine`. With `quantize` the rows are int8, and without it the
        scales mean nothing."""

    def combine(self, rows: Tensor, routes: Routes, group_list: Tensor, handle: Any) -> Tensor:
        """Takes the experts' results in the order in which `dispatch` gave their inputs."""

    def row_width(self, layer: RoutedExperts, expert_width: int) -> int:
        """The most 16-bit values that the layer holds for each row of a step, given that one
        expert holds `expert_width` for each row of its own."""


class AllGatherDispatcher:
    """Sorts the rows that vLLM has gathered from all ranks, and returns this rank's share of the
    sum. vLLM then adds the ranks' shares up."""

    def __init__(self, num_local_experts: int, expert_map: Tensor | None) -> None:
        self.num_local_experts = num_local_experts
        self.local_ids: Tensor | None = None
        if expert_map is not None:
            # Other ranks' experts and padding share one more number, so their rows sort last.
            local_ids = expert_map.where(expert_map >= 0, num_local_experts)
            self.local_ids = F.pad(local_ids, (0, 1), value=num_local_experts)

    def dispatch(
        self, x: Tensor, routes: Routes, quantize: bool
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        topk_ids = routes.topk_ids
        if self.local_ids is not None:
            topk_ids = self.local_ids.index_select(0, topk_ids.flatten()).view_as(topk_ids)
        num_groups = self.num_local_experts + 1
        rows, expanded_row_idx, group_list, scales = torch_npu.npu_moe_init_routing_v2(
            x,
            topk_ids,
            active_num=topk_ids.numel(),
            expert_num=num_groups,
            expert_tokens_num_type=1,
            expert_tokens_num_flag=True,
            quant_mode=1 if quantize else -1,
            active_expert_range=[0, num_groups],
        )
        return rows, scales, group_list[: self.num_local_experts], expanded_row_idx

    def combine(self, rows: Tensor, routes: Routes, group_list: Tensor, handle: Tensor) -> Tensor:
        # Rows past the last group were never written, and a zero weight would not cancel NaN.
        if self.local_ids is not None:
            unwritten = torch.arange(len(rows), device=rows.device) >= group_list.sum()
            rows.masked_fill_(unwritten[:, None], 0)
        output = torch_npu.npu_moe_token_unpermute(rows, handle, routes.topk_weights.to(rows.dtype))
        if self.local_ids is None and routes.is_padding is not None:
            output.masked_fill_(routes.is_padding[:, None], 0)
        return output

    def row_width(self, layer: RoutedExperts, expert_width: int) -> int:
        # The gathered rows are held throughout. The result comes once the first copies are freed.
        return layer.moe_config.dp_size * (layer.top_k * expert_width + layer.hidden_size)
