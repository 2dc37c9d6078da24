"""The method that joins the three steps, and the experts that are not quantised."""

import functools
from abc import abstractmethod
from typing import NamedTuple

import torch
import torch_npu
from torch import Tensor
from typing_extensions import override
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)

from vllm_ascend.distributed.groups import dispatch_group
from vllm_ascend.distributed.mc2 import Mc2Group
from vllm_ascend.ops.activation import activate
from vllm_ascend.ops.moe.balance import LayerBalancer
from vllm_ascend.ops.moe.dispatch import AllGatherDispatcher, Dispatcher, Mc2Dispatcher
from vllm_ascend.ops.moe.gather import through_all_ranks
from vllm_ascend.ops.moe.routing import Routes, route_for
from vllm_ascend.ops.moe.rows import (
    Share,
    for_the_layer,
    mc2_masks,
    mc2_share,
    padding_rows,
    rows_by_rank,
)

# A grouped product's groups are runs of rows, given by their lengths, and its result is one tensor.
GROUPING = {"group_list_type": 1, "split_item": 2, "group_type": 0}


class Links(NamedTuple):
    """What a layer needs to reach the other ranks. exchange.py chooses it, alike on all of them."""

    slice_rows: int
    mc2_rows: int
    mc2_group: Mc2Group | None


class AscendMoEMethodBase(FusedMoEMethodBase):
    """A format adds its weights and `compute`, and works with any dispatcher."""

    takes_int8_rows = False
    dispatcher: Dispatcher  # For rows that this rank already has.
    links: Links | None = None
    balancer: LayerBalancer | None = None  # worker/balancer.py sets it.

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

    @property
    @override
    def is_monolithic(self) -> bool:
        return True  # Routing happens here too, because vLLM's own top-k is a CUDA kernel.

    @property
    @override
    def supports_internal_mk(self) -> bool:
        return True  # Otherwise vLLM would gather every rank's rows before calling us.

    @property
    @override
    def supports_eplb(self) -> bool:
        return True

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
        moe = layer.moe_config
        if layer.hash_indices_table is None:
            input_ids = None
        elif input_ids is not None:
            input_ids = for_the_layer(input_ids, moe)
        if (share := self.share_for_mc2()) is not None:
            return self._by_mc2(layer, share, x, router_logits, input_ids)
        routes = self._route(layer, router_logits, input_ids, padding_rows(moe))
        if moe.dp_size == moe.sp_size == 1:
            return self._run(self.dispatcher, layer, x, routes)
        return self._by_gathering(layer, x, routes)

    def share_for_mc2(self) -> Share | None:
        """None if this step does not use MC2. That depends only on what all ranks know."""
        if self.links is None or self.links.mc2_group is None:
            return None
        share = mc2_share(self.moe)
        return share if share.size <= self.links.mc2_rows else None

    def _by_mc2(
        self,
        layer: RoutedExperts,
        share: Share,
        x: Tensor,
        router_logits: Tensor,
        input_ids: Tensor | None,
    ) -> Tensor:
        assert self.links is not None and self.links.mc2_group is not None
        if input_ids is not None:
            input_ids = share.of(input_ids)
        # The operator's mask keeps the padding back, so its ids need no marks.
        routes = self._route(layer, share.of(router_logits), input_ids, is_padding=None)
        is_real, is_padding = mc2_masks(layer.moe_config, x)
        dispatcher = Mc2Dispatcher(
            self.links.mc2_group, layer.global_num_experts, is_real, is_padding
        )
        # If the replica's other ranks have these rows too, vLLM adds up the ranks' results.
        return share.put_back(self._run(dispatcher, layer, share.of(x), routes), len(x))

    def _by_gathering(self, layer: RoutedExperts, x: Tensor, routes: Routes) -> Tensor:
        assert self.links is not None
        moe = layer.moe_config
        output = through_all_ranks(
            group=dispatch_group(moe),
            sizes=rows_by_rank(moe, x),
            max_rows=self.links.slice_rows,
            x=x,
            routes=routes,
            local_experts=functools.partial(self._run, self.dispatcher, layer),
        )
        if layer.expert_map is None and routes.is_padding is not None:
            output.masked_fill_(routes.is_padding[:, None], 0)  # No expert has written them.
        return output

    def _route(
        self,
        layer: RoutedExperts,
        router_logits: Tensor,
        input_ids: Tensor | None,
        is_padding: Tensor | None,
    ) -> Routes:
        routes = route_for(layer, router_logits, input_ids, is_padding)
        return routes if self.balancer is None else self.balancer.to_physical(routes)

    def _run(
        self, dispatcher: Dispatcher, layer: RoutedExperts, x: Tensor, routes: Routes
    ) -> Tensor:
        rows, scales, group_list, handle = dispatcher.dispatch(x, routes, self.takes_int8_rows)
        if self.balancer is not None:
            self.balancer.record(group_list)
        rows = self.compute(layer, rows, scales, group_list, x.dtype)
        return dispatcher.combine(rows, routes, group_list, handle)


@UnquantizedFusedMoEMethod.register_oot
class AscendMoEMethod(AscendMoEMethodBase, UnquantizedFusedMoEMethod):
    @staticmethod
    def compute(
        layer: RoutedExperts, rows: Tensor, scales: Tensor, group_list: Tensor, dtype: torch.dtype
    ) -> Tensor:
        # The operator takes weights of (E, K, N), and reads a transposed view in place.
        w13, w2 = layer.w13_weight.mT, layer.w2_weight.mT
        (rows,) = torch_npu.npu_grouped_matmul([rows], [w13], group_list=group_list, **GROUPING)
        rows = activate(layer, rows, group_list)
        (rows,) = torch_npu.npu_grouped_matmul([rows], [w2], group_list=group_list, **GROUPING)
        return rows
