"""Which experts each row goes to. Padding rows go to none, so that they wake no weights."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import torch_npu
from torch import Tensor
from vllm import envs
from vllm.distributed import get_tp_group
from vllm.forward_context import ForwardContext, get_forward_context

from vllm_ascend.distributed.groups import dispatch_group
from vllm_ascend.graph.acl_graph import AclGraph
from vllm_ascend.kernels.layers.sqrtsoftplus_routing import route_by_sqrtsoftplus


class Routes(NamedTuple):
    weights: Tensor
    ids: Tensor  # A padding row's are all the number of experts.
    padding: Tensor | None


class Gating(NamedTuple):
    """How a layer chooses its experts. refusals/routing.py holds it to the operator's limits."""

    top_k: int
    renormalize: bool
    sigmoid: bool = False
    bias: Tensor | None = None  # It sways the choice, but not the weights.
    groups: int = 1
    kept_groups: int = 1
    scale: float = 1.0
    roots: bool = False  # Of softplus. It is the only score with which `fixed` experts are served.

    @classmethod
    def of(cls, layer: Any) -> "Gating":
        drops_groups = layer.use_grouped_topk and layer.topk_group < layer.num_expert_group
        return cls(
            layer.top_k,
            layer.renormalize,
            layer.scoring_func == "sigmoid",
            layer.e_score_correction_bias,
            layer.num_expert_group if drops_groups else 1,
            layer.topk_group if drops_groups else 1,
            layer.routed_scaling_factor,
            layer.scoring_func == "sqrtsoftplus",
        )

    @property
    def is_plain(self) -> bool:
        is_softmax = not (self.sigmoid or self.roots)
        return is_softmax and self.bias is None and self.groups == self.scale == 1

    def route(self, logits: Tensor, padding: Tensor | None, fixed: Tensor | None = None) -> Routes:
        if self.roots:
            chosen = route_by_sqrtsoftplus(
                logits, self.top_k, self.scale, self.bias, fixed, padding
            )
            return Routes(*chosen, padding)
        if self.is_plain:  # Its operator marks the padding itself.
            weights, ids, _ = torch_npu.npu_moe_gating_top_k_softmax_v2(
                logits, k=self.top_k, finished=padding, renorm=int(self.renormalize)
            )
            return Routes(weights, ids, padding)
        biased = self.bias is not None
        weights, ids, _ = torch_npu.npu_moe_gating_top_k(
            logits.float() if biased else logits,  # The bias shares their type, and needs fp32.
            self.top_k,
            bias=None if self.bias is None else self.bias.float(),
            k_group=self.kept_groups,
            group_count=self.groups,
            group_select_mode=int(biased),  # As vLLM: a group's best two with a bias, else one.
            norm_type=int(self.sigmoid),
            routed_scaling_factor=self.scale,
        )
        if self.renormalize and not self.sigmoid:  # The operator normalises only sigmoid scores.
            weights /= weights.sum(dim=1, keepdim=True) / self.scale
        if padding is not None:
            ids.masked_fill_(padding[:, None], logits.shape[1])
        return Routes(weights, ids, padding)


def route_for(layer: Any, logits: Tensor, tokens: Tensor | None = None) -> Routes:
    moe, fixed = layer.moe_config, None
    if (table := layer.hash_indices_table) is not None:
        fixed = table.index_select(0, _of_all_ranks(tokens, moe, filler=0))
    return Gating.of(layer).route(logits, padding_rows(moe), fixed)


def padding_rows(moe: Any) -> Tensor | None:
    """Marks the rows that reach the experts and belong to no request."""
    if moe.dp_size == 1 and AclGraph.capturing is None:
        return None  # Only a graph or another rank brings such rows.
    context = get_forward_context()
    if context.is_padding is None or not envs.VLLM_MOE_SKIP_PADDING:
        return None
    shared = context.additional_kwargs  # Every layer of a forward pass has the same rows.
    if __name__ not in shared:
        marks = _of_all_ranks(context.is_padding.view(torch.int8), moe, filler=1)
        shared[__name__] = marks.view(torch.bool)
    return shared[__name__]


def _of_all_ranks(marks: Any, moe: Any, filler: int) -> Tensor:
    """vLLM gathers the rows before routing, but not their marks or their token ids."""
    context: ForwardContext = get_forward_context()
    marks = marks[:, None]
    if moe.sp_size > 1:  # Sequence parallelism splits the rows evenly among a replica's ranks.
        marks = F.pad(marks, (0, 0, 0, -len(marks) % moe.sp_size), value=filler)
        marks = marks.chunk(moe.sp_size)[get_tp_group().rank_in_group]
    if moe.dp_size > 1:
        # The group that gathers the rows. Any other would cost buffers, and streams in each graph.
        group = dispatch_group(moe)
        marks = group.all_gatherv(marks, sizes=context.dp_metadata.get_chunk_sizes_across_dp_rank())
    return marks.flatten()
