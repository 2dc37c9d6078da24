"""The method that joins the three steps, and the experts that are not quantised."""

from abc import abstractmethod

import torch
import torch_npu
from torch import Tensor
from typing_extensions import override
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)

from vllm_ascend.ops.activation import activate
from vllm_ascend.ops.moe.dispatch import AllGatherDispatcher, Dispatcher
from vllm_ascend.ops.moe.routing import route_for

# A grouped product's groups are runs of rows, given by their lengths, and its result is one tensor.
GROUPING = {"group_list_type": 1, "split_item": 2, "group_type": 0}


class AscendMoEMethodBase(FusedMoEMethodBase):
    """A format adds its weights and `compute`, and works with any dispatcher."""

    takes_int8_rows = False
    dispatcher: Dispatcher

    @staticmethod
    @abstractmethod
    def compute(
        layer: RoutedExperts, rows: Tensor, scales: Tensor, group_list: Tensor, dtype: torch.dtype
    ) -> Tensor:
        """Runs this rank's experts on what the dispatcher gave. The result is in `dtype`."""

    def expert_width(self, layer: RoutedExperts) -> int:
        """The most 16-bit values that `compute` holds at once for a row, its input included.

        For float rows, those are the inputs of the two products and the larger of their results.
        """
        hidden_size, intermediate_size = layer.hidden_size, layer.intermediate_size_per_partition
        return hidden_size + intermediate_size + max(2 * intermediate_size, hidden_size)

    def workspace_bytes(self, layer: RoutedExperts) -> int:
        """What an operator of `compute` takes on top of those, however few the rows."""
        return 0

    def row_width(self, layer: RoutedExperts) -> int:
        return self.dispatcher.row_width(layer, self.expert_width(layer))

    @property
    @override
    def is_monolithic(self) -> bool:
        return True  # Routing happens here too, because vLLM's own top-k is a CUDA kernel.

    @override
    def process_weights_after_loading(self, layer: RoutedExperts) -> None:
        # This runs again at a reload, when a graph may have captured the dispatcher's tensors.
        if not hasattr(self, "dispatcher"):
            self.dispatcher = AllGatherDispatcher(layer.local_num_experts, layer.expert_map)

    @override
    def apply_monolithic(
        self,
        layer: RoutedExperts,
        x: Tensor,
        router_logits: Tensor,
        input_ids: Tensor | None = None,
    ) -> Tensor:
        routes = route_for(layer, router_logits, input_ids)
        rows, scales, group_list, handle = self.dispatcher.dispatch(x, routes, self.takes_int8_rows)
        rows = self.compute(layer, rows, scales, group_list, x.dtype)
        return self.dispatcher.combine(rows, routes, group_list, handle)


@UnquantizedFusedMoEMethod.register_oot
class AscendMoEMethod(AscendMoEMethodBase, UnquantizedFusedMoEMethod):
    @staticmethod
    def compute(
        layer: RoutedExperts, rows: Tensor, scales: Tensor, group_list: Tensor, dtype: torch.dtype
    ) -> Tensor:
        # The operator takes weights of (E, K, N), and reads a transposed view in place.
        w13, w2 = layer.w13_weight.mT, layer.w2_weight.mT
        (rows,) = torch_npu.npu_grouped_matmul([rows], [w13], group_list=group_list, **GROUPING)
        rows = activate(layer, rows)
        (rows,) = torch_npu.npu_grouped_matmul([rows], [w2], group_list=group_list, **GROUPING)
        return rows
