"""Takes each row to its experts, and brings back the weighted sum of their results."""

from typing import Any, Protocol

import torch
import torch.nn.functional as F
import torch_npu
from torch import Tensor

from vllm_ascend.distributed.mc2 import Mc2Group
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


class AllGatherDispatcher:
    """Sorts rows that all ranks have, and returns this rank's share of the sum."""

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


class Mc2Dispatcher:
    """Sends each row to the ranks of its experts alone, and returns the whole sum.

    Every rank must have as many rows, the real ones first. Padding is neither read nor sent.
    """

    def __init__(
        self, group: Mc2Group, num_experts: int, is_real: Tensor, is_padding: Tensor
    ) -> None:
        self.is_padding = is_padding
        self.arguments = {
            "group_ep": group.name,
            "ep_world_size": group.size,
            "ep_rank_id": group.rank,
            "moe_expert_num": num_experts,
            "x_active_mask": is_real,
            "comm_alg": group.comm_alg,
        }

    def dispatch(
        self, x: Tensor, routes: Routes, quantize: bool
    ) -> tuple[Tensor, Tensor, Tensor, tuple[Tensor, Tensor]]:
        rows, scales, assist_info, group_list, recv_counts, _, _ = (
            torch_npu.npu_moe_distribute_dispatch_v2(
                x, routes.topk_ids, quant_mode=2 if quantize else 0, **self.arguments
            )
        )
        return rows, scales, group_list, (assist_info, recv_counts)

    def combine(
        self, rows: Tensor, routes: Routes, group_list: Tensor, handle: tuple[Tensor, Tensor]
    ) -> Tensor:
        assist_info, recv_counts = handle
        output = torch_npu.npu_moe_distribute_combine_v2(
            rows,
            routes.topk_ids,
            assist_info,
            recv_counts,
            routes.topk_weights.float(),
            **self.arguments,
        )
        # The operator leaves masked rows unwritten, and the next layers would compute on them.
        return output.masked_fill_(self.is_padding[:, None], 0)
