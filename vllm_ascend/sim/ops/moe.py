"""Expert routing and grouped matmul, unquantised. Limits are from op-plugin's pages for each."""

import torch
from torch import Tensor

from vllm_ascend.sim.ops.registry import FLOATS, launch, require, vendor_op


@vendor_op(
    "npu_moe_gating_top_k_softmax_v2(Tensor x, *, int k=1, Tensor? finished=None, int? renorm=0,"
    " bool? output_softmax=False) -> (Tensor, Tensor, Tensor)"
)
def gating_top_k_softmax(
    x: Tensor, *, k: int = 1, finished: Tensor | None = None, renorm: int = 0
) -> tuple[Tensor, ...]:
    require(x.dtype in FLOATS and x.dim() == 2, "x is a float (tokens, experts)")
    require(0 < k <= min(1024, x.shape[1]), "k is 1 to min(1024, experts)")
    require(renorm in (0, 1), "renorm is 0 or 1")
    if finished is not None:
        require(finished.dtype == torch.bool, "finished is bool")
        require(finished.shape == x.shape[:1], "finished has one entry for each row")

    def compute(x: Tensor, finished: Tensor | None) -> tuple[Tensor, ...]:
        weights, ids = (x.float() if renorm else x.float().softmax(-1)).topk(k)
        if finished is not None:  # ops-transformer's README for MoeGatingTopKSoftmaxV2.
            ids = ids.masked_fill(finished[:, None], x.shape[1])
        weights = weights.softmax(-1) if renorm else weights
        return weights.to(x.dtype), ids.int(), weights.new_empty(0)

    return launch("moe_gating_top_k_softmax_v2", compute, x, finished)


@vendor_op(
    "npu_moe_init_routing_v2(Tensor x, Tensor expert_idx, *, Tensor? scale=None,"
    " Tensor? offset=None, int active_num=-1, int expert_capacity=-1, int expert_num=-1,"
    " int drop_pad_mode=0, int expert_tokens_num_type=0, bool expert_tokens_num_flag=False,"
    " int quant_mode=-1, int[2] active_expert_range=[], int row_idx_type=0, int? x_dtype=None)"
    " -> (Tensor, Tensor, Tensor, Tensor)"
)
def init_routing(
    x: Tensor,
    expert_idx: Tensor,
    *,
    active_num: int = -1,
    expert_num: int = -1,
    expert_tokens_num_type: int = 0,
    expert_tokens_num_flag: bool = False,
    active_expert_range: list[int] | None = None,
) -> tuple[Tensor, ...]:
    first, end = active_expert_range or (0, expert_num)
    total, top_k = expert_idx.numel(), expert_idx.shape[-1]
    require(x.dim() == expert_idx.dim() == 2 and len(x) == len(expert_idx), "one row of ids each")
    require(expert_idx.dtype == torch.int32, "expert ids are int32")
    require(active_num in (-1, 0, total), "no row is dropped")
    require(expert_tokens_num_flag and expert_tokens_num_type in (0, 1), "counts are asked for")
    require(0 <= first < end <= expert_num, "the active range lies among the experts")

    def shapes(x: Tensor, ids: Tensor) -> tuple[Tensor, ...]:
        counts = ids.new_empty(end - first, dtype=torch.int64)
        scale = x.new_empty(total, dtype=torch.float32)
        return x.new_empty(total, x.shape[1]), ids.new_empty(total), counts, scale

    def compute(x: Tensor, ids: Tensor) -> tuple[Tensor, ...]:
        rows, destinations, _, scale = shapes(x, ids)
        ids = ids.flatten()
        require(((ids >= 0) & (ids < expert_num)).all(), "expert ids are below expert_num")
        active = ((ids >= first) & (ids < end)).nonzero().flatten()
        order = active[ids[active].argsort(stable=True)]
        rows.fill_(torch.nan)[: len(order)] = x[order // top_k]
        destinations.fill_(-1)[order] = torch.arange(len(order), dtype=torch.int32)
        counts = (ids[active] - first).bincount(minlength=end - first)
        counts = counts if expert_tokens_num_type else counts.cumsum(0)
        return rows, destinations, counts, scale.fill_(torch.nan)

    return launch("moe_init_routing_v2", compute, x, expert_idx, shapes=shapes)


def multiply_groups(rows: Tensor, experts: Tensor, ends: list[int]) -> Tensor:
    require(ends[-1] <= len(rows), "the groups fit the rows")
    result = rows.new_full((len(rows), experts.shape[2]), torch.nan)
    for start, end, matrix in zip([0, *ends], ends, experts, strict=False):
        result[start:end] = rows[start:end].float() @ matrix.float()
    return result


@vendor_op(
    "npu_grouped_matmul(Tensor[] x, Tensor[] weight, *, Tensor[]? bias=None, Tensor[]? scale=None,"
    " Tensor[]? offset=None, Tensor[]? antiquant_scale=None, Tensor[]? antiquant_offset=None,"
    " Tensor[]? per_token_scale=None, Tensor? group_list=None, Tensor[]? activation_input=None,"
    " Tensor[]? activation_quant_scale=None, Tensor[]? activation_quant_offset=None,"
    " int? split_item=0, int? group_type=None, int? group_list_type=0, int? act_type=0,"
    " int[]? tuning_config=None, int? output_dtype=None, int? x_dtype=None,"
    " int? weight_dtype=None, int? scale_dtype=None, int? per_token_scale_dtype=None) -> Tensor[]"
)
def grouped_matmul(
    x: list[Tensor],
    weight: list[Tensor],
    *,
    group_list: Tensor,
    split_item: int = 0,
    group_type: int | None = None,
    group_list_type: int = 0,
) -> list[Tensor]:
    (rows,), (experts,) = x, weight
    require(split_item == 2 and group_type == 0, "rows are grouped: split_item=2, group_type=0")
    require(rows.dtype == experts.dtype and rows.dtype in FLOATS, "x and weight are one float")
    require(experts.dim() == 3 and experts.shape[1] == rows.shape[1], "weight is (E, K, N)")
    require(experts.is_contiguous() or experts.mT.is_contiguous(), "weight is plain or transposed")
    require(len(experts) <= 1024 and max(experts.shape[1:]) < 65536, "E <= 1024, K and N < 65536")
    require(group_list.dtype == torch.int64, "group_list is int64")
    require(group_list.shape == experts.shape[:1], "group_list has one entry for each expert")

    def shapes(rows: Tensor, experts: Tensor, groups: Tensor) -> list[Tensor]:
        return [rows.new_empty(len(rows), experts.shape[2])]

    def compute(rows: Tensor, experts: Tensor, groups: Tensor) -> list[Tensor]:
        ends = (groups.cumsum(0) if group_list_type else groups).tolist()
        return [multiply_groups(rows, experts, ends)]

    return launch("grouped_matmul", compute, rows, experts, group_list, shapes=shapes)


@vendor_op(
    "npu_moe_token_unpermute(Tensor permuted_tokens, Tensor sorted_indices, Tensor? probs=None,"
    " bool padded_mode=False, int[]? restore_shape=None) -> Tensor"
)
def token_unpermute(permuted_tokens: Tensor, sorted_indices: Tensor, probs: Tensor) -> Tensor:
    require(sorted_indices.dtype == torch.int32, "indices are int32")
    require(probs.dim() == 2 and probs.shape[1] <= 512, "probs is (tokens, k <= 512)")
    require(sorted_indices.shape == (probs.numel(),), "each weight has one index")

    def compute(rows: Tensor, indices: Tensor, probs: Tensor) -> Tensor:
        require(len(indices.unique()) == len(indices), "indices are unique")
        require(((indices >= 0) & (indices < len(rows))).all(), "indices are in range")
        picked = rows[indices.long()].float().unflatten(0, probs.shape)
        return (picked * probs[..., None]).sum(1).to(rows.dtype)

    return launch(
        "moe_token_unpermute",
        compute,
        *(permuted_tokens, sorted_indices, probs),
        shapes=lambda rows, indices, probs: rows.new_empty(len(probs), rows.shape[1]),
    )
