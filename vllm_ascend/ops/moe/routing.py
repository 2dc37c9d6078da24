"""Which experts each row goes to. Padding rows go to none, so that they wake no weights."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import torch_npu
from vllm import envs
from vllm.distributed import get_dp_group
from vllm.forward_context import ForwardContext, get_forward_context
from vllm.utils.math_utils import round_up

from vllm_ascend.graph.acl_graph import AclGraph


class Routes(NamedTuple):
    weights: torch.Tensor
    ids: torch.Tensor  # A padding row's are all the number of experts.
    padding: torch.Tensor | None


def route_for(layer: Any, logits: torch.Tensor) -> Routes:
    return route(logits, layer.top_k, layer.renormalize, padding_rows(layer.moe_config))


def route(
    logits: torch.Tensor, top_k: int, renormalize: bool, padding: torch.Tensor | None
) -> Routes:
    weights, ids, _ = torch_npu.npu_moe_gating_top_k_softmax_v2(
        logits, k=top_k, finished=padding, renorm=int(renormalize)
    )
    return Routes(weights, ids, padding)


def padding_rows(moe: Any) -> torch.Tensor | None:
    """Marks the rows that reach the experts and belong to no request."""
    if moe.dp_size == 1 and AclGraph.capturing is None:
        return None  # Only a graph or another rank brings such rows.
    context = get_forward_context()
    if context.is_padding is None or not envs.VLLM_MOE_SKIP_PADDING:
        return None
    shared = context.additional_kwargs  # Every layer of a forward pass has the same rows.
    if __name__ not in shared:
        shared[__name__] = _of_all_ranks(context, moe)
    return shared[__name__]


def _of_all_ranks(context: ForwardContext, moe: Any) -> torch.Tensor:
    """vLLM gathers the rows before routing, but not their marks."""
    marks = context.is_padding.view(torch.int8)[:, None]
    if extra := -len(marks) % moe.sp_size:  # Sequence parallelism splits the rows evenly.
        marks = F.pad(marks, (0, 0, 0, extra), value=1)
    if moe.dp_size > 1:
        rows = context.dp_metadata.num_tokens_across_dp_cpu.tolist()
        marks = get_dp_group().all_gatherv(marks, sizes=[round_up(n, moe.sp_size) for n in rows])
    return marks.flatten().view(torch.bool)
