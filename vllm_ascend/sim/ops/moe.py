"""Expert routing and grouped matmul. Limits are from op-plugin's pages for each."""

import torch
from torch import Tensor

from vllm_ascend.sim.launch import scratch
from vllm_ascend.sim.layout import NZ, layout_of
from vllm_ascend.sim.ops import int4, int8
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
        if renorm:
            logits, ids = x.float().topk(k)
            weights = logits.softmax(-1)
        else:
            weights, ids = x.float().softmax(-1).topk(k)
        if finished is not None:  # See ops-transformer's README for MoeGatingTopKSoftmaxV2.
            ids = ids.masked_fill(finished[:, None], x.shape[1])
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
    quant_mode: int = -1,
    active_expert_range: list[int] | None = None,
) -> tuple[Tensor, ...]:
    first, end = active_expert_range or (0, expert_num)
    total = expert_idx.numel()
    top_k = expert_idx.shape[-1]
    require(x.dim() == expert_idx.dim() == 2 and len(x) == len(expert_idx), "one row of ids each")
    require(expert_idx.dtype == torch.int32, "expert ids are int32")
    require(active_num in (-1, 0, total), "no row is dropped")
    require(expert_tokens_num_flag and expert_tokens_num_type in (0, 1), "counts are asked for")
    require(0 <= first < end <= expert_num, "the active range lies among the experts")
    require(quant_mode in (-1, 1) and x.dtype in FLOATS, "floats are copied, or quantised by row")

    def shapes(x: Tensor, ids: Tensor) -> tuple[Tensor, ...]:
        counts = ids.new_empty(end - first, dtype=torch.int64)
        scale = x.new_empty(total, dtype=torch.float32)
        rows = x.new_empty(total, x.shape[1], dtype=torch.int8 if quant_mode == 1 else x.dtype)
        return rows, ids.new_empty(total), counts, scale

    def compute(x: Tensor, ids: Tensor) -> tuple[Tensor, ...]:
        rows, destinations, _, scale = shapes(x, ids)
        ids = ids.flatten()
        require(((ids >= 0) & (ids < expert_num)).all(), "expert ids are below expert_num")
        active = ((ids >= first) & (ids < end)).nonzero().flatten()
        order = active[ids[active].argsort(stable=True)]
        picked = x[order // top_k]
        num_active = len(order)
        # The operator writes only the active experts' rows, so the others hold poison here.
        scale.fill_(torch.nan)
        if quant_mode == 1:
            rows.fill_(127)
            rows[:num_active], scale[:num_active] = int8.quantize_rows(picked)
        else:
            rows.fill_(torch.nan)
            rows[:num_active] = picked
        destinations.fill_(-1)
        destinations[order] = torch.arange(num_active, dtype=torch.int32)
        counts = (ids[active] - first).bincount(minlength=end - first)
        if expert_tokens_num_type == 0:
            counts = counts.cumsum(0)
        return rows, destinations, counts, scale

    return launch("moe_init_routing_v2", compute, x, expert_idx, shapes=shapes)


def multiply_groups(rows: Tensor, experts: Tensor, ends: list[int]) -> Tensor:
    require(ends[-1] <= len(rows), "the groups fit the rows")
    result = rows.new_full((len(rows), experts.shape[2]), torch.nan)
    for start, end, matrix in zip([0, *ends], ends, experts, strict=False):
        if end > start:
            result[start:end] = rows[start:end].float() @ matrix.float()
    return result


def _multiply_int8_groups(
    rows: Tensor, row_scales: Tensor, experts: Tensor, scales: Tensor, ends: list[int]
) -> Tensor:
    require(ends[-1] <= len(rows), "the groups fit the rows")
    result = row_scales.new_full((len(rows), experts.shape[2]), torch.nan)
    for start, end, matrix, scale in zip([0, *ends], ends, experts, scales, strict=False):
        if end > start:
            result[start:end] = int8.product(rows[start:end], matrix).float() * scale
    return result * row_scales[:, None]


def _check_groups(rows: Tensor, experts: Tensor, group_list: Tensor) -> None:
    require(experts.dim() == 3 and experts.shape[1] == rows.shape[1], "weight is (E, K, N)")
    require(experts.is_contiguous() or experts.mT.is_contiguous(), "weight is plain or transposed")
    require(len(experts) <= 1024 and max(experts.shape[1:]) < 65536, "E <= 1024, K and N < 65536")
    require(group_list.dtype == torch.int64, "group_list is int64")
    require(group_list.shape == experts.shape[:1], "group_list has one entry for each expert")


def _check_int8_groups(rows: Tensor, row_scales: Tensor, experts: Tensor, scales: Tensor) -> None:
    int8.check_weight(experts)
    require(
        rows.dtype == torch.int8 and row_scales.dtype == torch.float32, "int8 rows, fp32 scales"
    )
    require(row_scales.shape == rows.shape[:1], "each row has one scale")
    require(scales.shape == experts.shape[::2], "the weight's scale is (E, N)")


def _ends(groups: Tensor, are_counts: int) -> list[int]:
    return (groups.cumsum(0) if are_counts else groups).tolist()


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
    bias: list[Tensor] | None = None,
    scale: list[Tensor] | None = None,
    antiquant_scale: list[Tensor] | None = None,
    per_token_scale: list[Tensor] | None = None,
    group_list: Tensor,
    split_item: int = 0,
    group_type: int | None = None,
    group_list_type: int = 0,
    output_dtype: int = -1,
) -> list[Tensor]:
    (rows,), (experts,) = x, weight
    require(split_item == 2 and group_type == 0, "rows are grouped: split_item=2, group_type=0")
    _check_groups(rows, experts, group_list)
    scales = [*(per_token_scale or ()), *(scale or ())]
    dtype = int8.SCALAR_TYPES.get(output_dtype, rows.dtype)
    if experts.dtype == torch.int32:
        if group_list_type != 1:
            raise NotImplementedError("The software NPU's int4 groups are given by their lengths.")
        if rows.dtype == torch.int8:
            require(not antiquant_scale, "int8 rows take no antiquant_scale")
            return int4.with_int8_rows(rows, experts, group_list, dtype, [*scales, *(bias or ())])
        require(
            not scales and dtype == rows.dtype, "float rows take no scale, and keep their dtype"
        )
        if not bias:
            return int4.with_float_rows(rows, experts, group_list, antiquant_scale or [])
    if bias or antiquant_scale:
        raise NotImplementedError("The software NPU has no such bias or antiquant_scale.")
    if scales:
        require(len(scales) == 2, "int8 has a scale and a per_token_scale")
        row_scales, weight_scales = scales
        _check_int8_groups(rows, row_scales, experts, weight_scales)
        wanted = {torch.bfloat16: torch.bfloat16, torch.float16: torch.float32}.get(dtype)
        require(
            weight_scales.dtype == wanted, "bf16 output takes a bf16 scale, and fp16 an fp32 one"
        )
    else:
        require(rows.dtype == experts.dtype == dtype in FLOATS, "x and weight are one float")

    def shapes(rows: Tensor, experts: Tensor, *_: Tensor) -> list[Tensor]:
        return [rows.new_empty(len(rows), experts.shape[2], dtype=dtype)]

    def compute(rows: Tensor, experts: Tensor, groups: Tensor, *scales: Tensor) -> list[Tensor]:
        ends = _ends(groups, group_list_type)
        if scales:
            row_scales, weight_scales = scales
            return [_multiply_int8_groups(rows, row_scales, experts, weight_scales, ends).to(dtype)]
        return [multiply_groups(rows, experts, ends)]

    return launch("grouped_matmul", compute, rows, experts, group_list, *scales, shapes=shapes)


@vendor_op(
    "npu_grouped_matmul_swiglu_quant_v2(Tensor x, Tensor[] weight, Tensor[] weight_scale,"
    " Tensor x_scale, Tensor group_list, *, Tensor? smooth_scale=None,"
    " Tensor[]? weight_assist_matrix=None, Tensor? bias=None, int? dequant_mode=0,"
    " int? dequant_dtype=6, int? quant_mode=0, int? quant_dtype=1, int? group_list_type=0,"
    " int[]? tuning_config=None, int? x_dtype=None, int? weight_dtype=None,"
    " int? weight_scale_dtype=None, int? x_scale_dtype=None) -> (Tensor, Tensor)"
)
def grouped_matmul_swiglu_quant(
    x: Tensor,
    weight: list[Tensor],
    weight_scale: list[Tensor],
    x_scale: Tensor,
    group_list: Tensor,
    *,
    group_list_type: int = 0,
) -> tuple[Tensor, Tensor]:
    (experts,), (scales,) = weight, weight_scale
    _check_groups(x, experts, group_list)
    _check_int8_groups(x, x_scale, experts, scales)
    _, depth, width = experts.shape
    require(layout_of(experts) == NZ and depth % 16 == width % 32 == 0, "weight is whole NZ tiles")
    require(width <= 10240 and scales.dtype in FLOATS, "N <= 10240, and its scale is float")

    def shapes(x: Tensor, x_scale: Tensor, *_: Tensor) -> tuple[Tensor, Tensor]:
        return x.new_empty(len(x), width // 2), torch.empty_like(x_scale)

    def compute(
        x: Tensor,
        x_scale: Tensor,
        experts: Tensor,
        scales: Tensor,
        groups: Tensor,
        _workspace: Tensor,
    ) -> tuple[Tensor, Tensor]:
        gate_up = _multiply_int8_groups(x, x_scale, experts, scales, _ends(groups, group_list_type))
        return int8.quantize_rows(int8.swiglu_of(gate_up))

    # Every row's product waits in int32 (grouped_matmul_swiglu_quant_v2_fusion_tiling.cpp).
    workspace = scratch(len(x) * width * 4 + (20 << 20))
    return launch(
        "grouped_matmul_swiglu_quant",
        compute,
        x,
        x_scale,
        experts,
        scales,
        group_list,
        workspace,
        shapes=shapes,
    )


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
        permuted_tokens,
        sorted_indices,
        probs,
        shapes=lambda rows, indices, probs: rows.new_empty(len(probs), rows.shape[1]),
    )
