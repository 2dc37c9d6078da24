"""Which experts each row goes to. Padding rows go to none, so that they wake no weights."""

from typing import NamedTuple

import torch_npu
from torch import Tensor
from vllm.model_executor.layers.fused_moe import RoutedExperts

from vllm_ascend.kernels.layers.sqrtsoftplus_routing import route_by_sqrtsoftplus


class Routes(NamedTuple):
    topk_weights: Tensor
    topk_ids: Tensor  # In a padding row, each of them is the number of experts.
    is_padding: Tensor | None


class Gating(NamedTuple):
    """How a layer chooses its experts.

    deployment/refusals/routing.py holds it to the operator's limits.
    """

    top_k: int
    renormalize: bool
    scoring_func: str = "softmax"
    bias: Tensor | None = None  # It sways the choice, but not the weights.
    num_expert_group: int = 1
    topk_group: int = 1
    routed_scaling_factor: float = 1.0

    @classmethod
    def of(cls, layer: RoutedExperts) -> "Gating":
        num_expert_group, topk_group = 1, 1
        if layer.use_grouped_topk:
            assert layer.num_expert_group is not None and layer.topk_group is not None
            if layer.topk_group < layer.num_expert_group:  # Otherwise no group is dropped.
                num_expert_group, topk_group = layer.num_expert_group, layer.topk_group
        return cls(
            top_k=layer.top_k,
            renormalize=layer.renormalize,
            scoring_func=layer.scoring_func,
            bias=layer.e_score_correction_bias,
            num_expert_group=num_expert_group,
            topk_group=topk_group,
            routed_scaling_factor=layer.routed_scaling_factor,
        )

    @property
    def is_softmax_alone(self) -> bool:
        return (
            self.scoring_func not in ("sigmoid", "sqrtsoftplus")
            and self.bias is None
            and self.num_expert_group == 1
            and self.routed_scaling_factor == 1
        )

    def route(
        self, router_logits: Tensor, is_padding: Tensor | None, hash_ids: Tensor | None = None
    ) -> Routes:
        """`hash_ids` fixes each row's experts, which is served only with sqrtsoftplus scores."""
        if self.scoring_func == "sqrtsoftplus":
            topk_weights, topk_ids = route_by_sqrtsoftplus(
                router_logits,
                self.top_k,
                self.routed_scaling_factor,
                self.bias,
                hash_ids,
                is_padding,
            )
            return Routes(topk_weights, topk_ids, is_padding)
        if self.is_softmax_alone:  # This operator marks the padding itself.
            topk_weights, topk_ids, _ = torch_npu.npu_moe_gating_top_k_softmax_v2(
                router_logits, k=self.top_k, finished=is_padding, renorm=int(self.renormalize)
            )
            return Routes(topk_weights, topk_ids, is_padding)

        is_sigmoid = self.scoring_func == "sigmoid"
        bias = self.bias
        if bias is not None:  # The bias needs fp32, and the logits must share its type.
            router_logits, bias = router_logits.float(), bias.float()
        topk_weights, topk_ids, _ = torch_npu.npu_moe_gating_top_k(
            router_logits,
            self.top_k,
            bias=bias,
            k_group=self.topk_group,
            group_count=self.num_expert_group,
            # As in vLLM, a group is ranked by its best expert, or with a bias by its best two.
            group_select_mode=0 if bias is None else 1,
            norm_type=1 if is_sigmoid else 0,
            routed_scaling_factor=self.routed_scaling_factor,
        )
        if self.renormalize and not is_sigmoid:  # The operator normalises only sigmoid scores.
            topk_weights /= topk_weights.sum(dim=1, keepdim=True) / self.routed_scaling_factor
        if is_padding is not None:
            topk_ids.masked_fill_(is_padding[:, None], router_logits.shape[1])
        return Routes(topk_weights, topk_ids, is_padding)


def route_for(
    layer: RoutedExperts, router_logits: Tensor, input_ids: Tensor | None, is_padding: Tensor | None
) -> Routes:
    """Each of the tensors has an entry for each row."""
    hash_ids = None
    if (hash_indices_table := layer.hash_indices_table) is not None:
        assert input_ids is not None
        hash_ids = hash_indices_table.index_select(0, input_ids)
    return Gating.of(layer).route(router_logits, is_padding, hash_ids)
