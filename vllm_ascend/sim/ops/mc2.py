"""MC2's dispatch and combine, with `fullmesh` on an A2 and the default algorithm on an A3.

The limits are from the tiling and the kernels of moe_distribute_dispatch_v2 and
moe_distribute_combine_v2 in ops-transformer, and from op-plugin's pages.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from vllm_ascend.sim import hccl, npu
from vllm_ascend.sim.launch import scratch
from vllm_ascend.sim.ops import int8
from vllm_ascend.sim.ops.attention import attention_dtypes
from vllm_ascend.sim.ops.registry import launch, require, vendor_op

MIB = 1 << 20
WORKSPACE_BYTES = 17 * MIB
A2_RANKS = (*range(2, 9), 16, 32, 64, 128, 192, 256, 384)


class Call(NamedTuple):
    """What must be the same on every rank. A mask needs equal rows, by op-plugin's page."""

    rows: int
    top_k: int
    hidden: int
    experts: int
    buffer_mib: int
    quant_mode: int = 0


def _aligned(size: int, unit: int) -> int:
    return (size + unit - 1) // unit * unit


def check_limits(
    ranks: int, experts: int, rows: int, top_k: int, hidden: int, comm_alg: str, buffer_mib: int
) -> None:
    require(0 < experts <= 1024 and experts % ranks == 0, "ranks share up to 1024 experts evenly")
    require(0 < top_k <= min(16, experts), "K is 1 to min(16, experts)")
    local = experts // ranks
    if npu.get_device_name().startswith("Ascend910B"):
        # With an empty comm_alg, HCCL's variables choose, and "hierarchy" takes no mask.
        require(comm_alg == "fullmesh", 'an A2 is given comm_alg "fullmesh"')
        require(ranks in A2_RANKS, f"an A2's ep_world_size is one of {A2_RANKS}")
        require(0 < rows <= 256, "an A2's BS is 1 to 256")
        require(0 < hidden <= 10240 and hidden % 32 == 0, "an A2's H is a multiple of 32, to 10240")
        needed = 2 * (rows * ranks * min(local, top_k) * hidden * 2 + 2 * MIB)
    else:
        require(comm_alg in ("", "fullmesh_v1"), 'an A3 is given comm_alg "" or "fullmesh_v1"')
        require(2 <= ranks <= 768, "an A3's ep_world_size is 2 to 768")
        require(0 < rows <= 512, "an A3's BS is 1 to 512")
        require(1024 <= hidden <= 8192, "an A3's H is 1024 to 8192")
        dispatched = rows * ranks * local * _aligned(_aligned(2 * hidden, 32) + 64, 512)
        combined = rows * (top_k + 1) * _aligned(2 * hidden, 512)
        needed = 2 * (dispatched + combined)
    # An A2 only logs a warning, and overwrites its neighbours' rows.
    require(needed <= buffer_mib * MIB, f"HCCL's buffer holds {needed} bytes, not {buffer_mib} MB")


def _checked_group(
    name: str,
    size: int,
    rank: int,
    experts: int,
    rows: Tensor,
    ids: Tensor,
    mask: Tensor | None,
    comm_alg: str,
) -> hccl.ProcessGroupHCCL:
    require(name in hccl.NAMED, "group_ep is a name from get_hccl_comm_name")
    group = hccl.NAMED[name]
    require((size, rank) == (group.size(), group.rank()), "the size and rank are the group's")
    require(rows.dim() == 2 and rows.dtype in attention_dtypes(), "rows are 2-D, in bf16 or fp16")
    require(ids.dim() == 2 and ids.dtype == torch.int32, "expert_ids is an int32 (BS, K)")
    if mask is not None:
        require(mask.dtype == torch.bool and mask.shape == ids.shape[:1], "the mask is a bool (BS)")
    num_rows, top_k = ids.shape
    check_limits(size, experts, num_rows, top_k, rows.shape[1], comm_alg, group.buffer_mib)
    # Older tiling reads the environment at each call.
    require(hccl.buffer_setting() == group.buffer_mib, "HCCL_BUFFSIZE is the communicator's size")
    group.use_for("MC2")
    return group


def _active_ids(ids: Tensor, mask: Tensor | None, experts: int) -> Tensor:
    """The kernels add the mask up, and read that many rows. Zero is as good as any number."""
    if mask is not None:
        ids = ids[: int(mask.sum())]
        require(mask[: len(ids)].all(), "the mask's true rows come first")
    require(((ids >= 0) & (ids < experts)).all(), "expert ids are below moe_expert_num")
    require((ids.sort().values.diff() != 0).all(), "a row's experts are distinct")
    return ids.flatten().long()


def _by_expert(counts: Tensor) -> Tensor:
    """The order that groups by expert the rows which came rank by rank. `counts` is (ranks, E)."""
    num_ranks, num_local = counts.shape
    experts = torch.arange(num_local).repeat(num_ranks)
    return experts.repeat_interleave(counts.flatten()).argsort(stable=True)


@vendor_op(
    "npu_moe_distribute_dispatch_v2(Tensor x, Tensor expert_ids, str group_ep, int ep_world_size,"
    " int ep_rank_id, int moe_expert_num, *, Tensor? scales=None, Tensor? x_active_mask=None,"
    " Tensor? expert_scales=None, Tensor? elastic_info=None, Tensor? performance_info=None,"
    ' str group_tp="", int tp_world_size=0, int tp_rank_id=0, int expert_shard_type=0,'
    " int shared_expert_num=1, int shared_expert_rank_num=0, int quant_mode=0, int global_bs=0,"
    ' int expert_token_nums_type=1, str comm_alg="", int zero_expert_num=0, int copy_expert_num=0,'
    " int const_expert_num=0, int? y_dtype=None, int? x_dtype=None, int? scales_dtype=None)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)"
)
def dispatch(
    x: Tensor,
    expert_ids: Tensor,
    group_ep: str,
    ep_world_size: int,
    ep_rank_id: int,
    moe_expert_num: int,
    *,
    x_active_mask: Tensor | None = None,
    quant_mode: int = 0,
    comm_alg: str = "",
) -> tuple[Tensor, ...]:
    group = _checked_group(
        group_ep, ep_world_size, ep_rank_id, moe_expert_num, x, expert_ids, x_active_mask, comm_alg
    )
    require(len(x) == len(expert_ids), "each row has its ids")
    require(quant_mode in (0, 2), "quant_mode is 0 or 2")
    num_rows, top_k = expert_ids.shape
    num_local = moe_expert_num // ep_world_size
    capacity = num_rows * ep_world_size * min(num_local, top_k)
    call = Call(num_rows, top_k, x.shape[1], moe_expert_num, group.buffer_mib, quant_mode)

    def shapes(x: Tensor, ids: Tensor, *_: Tensor | None) -> tuple[Tensor, ...]:
        return (
            x.new_empty(capacity, x.shape[1], dtype=torch.int8 if quant_mode else x.dtype),
            x.new_empty(capacity, dtype=torch.float32),
            ids.new_empty(capacity * 128),
            ids.new_empty(num_local, dtype=torch.int64),
            ids.new_empty(moe_expert_num),
            ids.new_empty(0),
            x.new_empty(capacity, dtype=torch.float32),
        )

    def compute(x: Tensor, ids: Tensor, mask: Tensor | None, _: Tensor) -> tuple[Tensor, ...]:
        group.meet("dispatch", call)
        expand_x, scales, assist_info, _, recv_counts, tp_counts, expand_scales = shapes(x, ids)
        active_ids = _active_ids(ids, mask, moe_expert_num)
        sent = active_ids.bincount(minlength=moe_expert_num).view(ep_world_size, num_local)
        received = group.swap(sent, [1] * ep_world_size, [1] * ep_world_size, is_payload=False)
        order = _by_expert(received)

        def deliver(rows: Tensor) -> Tensor:
            return group.swap(rows, sent.sum(1).tolist(), received.sum(1).tolist())[order]

        # What lies past the received rows is never written, so it holds poison here.
        scales.fill_(torch.nan)
        expand_scales.fill_(torch.nan)
        expand_x.fill_(127 if quant_mode else torch.nan)
        rows = x[active_ids.argsort(stable=True) // top_k]
        if quant_mode:
            rows, row_scales = int8.quantize_rows(rows)
            scales[: len(order)] = deliver(row_scales)
        expand_x[: len(order)] = deliver(rows)
        # Only `combine` may read these two.
        assist_info.fill_(-1)
        assist_info[: len(active_ids)] = active_ids
        recv_counts.copy_(received.T.flatten().cumsum(0))
        return expand_x, scales, assist_info, received.sum(0), recv_counts, tp_counts, expand_scales

    name = f"hccl {group.group_name} moe_distribute_dispatch_v2"
    workspace = scratch(WORKSPACE_BYTES)
    return launch(name, compute, x, expert_ids, x_active_mask, workspace, shapes=shapes)


@vendor_op(
    "npu_moe_distribute_combine_v2(Tensor expand_x, Tensor expert_ids,"
    " Tensor assist_info_for_combine, Tensor ep_send_counts, Tensor expert_scales, str group_ep,"
    " int ep_world_size, int ep_rank_id, int moe_expert_num, *, Tensor? tp_send_counts=None,"
    " Tensor? x_active_mask=None, Tensor? expand_scales=None, Tensor? shared_expert_x=None,"
    " Tensor? elastic_info=None, Tensor? ori_x=None, Tensor? const_expert_alpha_1=None,"
    " Tensor? const_expert_alpha_2=None, Tensor? const_expert_v=None,"
    ' Tensor? performance_info=None, str group_tp="", int tp_world_size=0, int tp_rank_id=0,'
    " int expert_shard_type=0, int shared_expert_num=1, int shared_expert_rank_num=0,"
    ' int global_bs=0, int comm_quant_mode=0, str comm_alg="", int zero_expert_num=0,'
    " int copy_expert_num=0, int const_expert_num=0) -> Tensor"
)
def combine(
    expand_x: Tensor,
    expert_ids: Tensor,
    assist_info_for_combine: Tensor,
    ep_send_counts: Tensor,
    expert_scales: Tensor,
    group_ep: str,
    ep_world_size: int,
    ep_rank_id: int,
    moe_expert_num: int,
    *,
    x_active_mask: Tensor | None = None,
    comm_alg: str = "",
) -> Tensor:
    group = _checked_group(
        name=group_ep,
        size=ep_world_size,
        rank=ep_rank_id,
        experts=moe_expert_num,
        rows=expand_x,
        ids=expert_ids,
        mask=x_active_mask,
        comm_alg=comm_alg,
    )
    num_rows, top_k = expert_ids.shape
    num_local = moe_expert_num // ep_world_size
    capacity = num_rows * ep_world_size * min(num_local, top_k)
    require(len(expand_x) >= capacity, "expand_x has as many rows as dispatch gave")
    require(expert_scales.dtype == torch.float32, "expert_scales is fp32")
    require(expert_scales.shape == expert_ids.shape, "each id has its weight")
    call = Call(num_rows, top_k, expand_x.shape[1], moe_expert_num, group.buffer_mib)

    def shapes(expand_x: Tensor, *_: Tensor | None) -> Tensor:
        return expand_x.new_empty(num_rows, expand_x.shape[1])

    def compute(
        expand_x: Tensor,
        ids: Tensor,
        assist_info: Tensor,
        recv_counts: Tensor,
        weights: Tensor,
        mask: Tensor | None,
        _: Tensor,
    ) -> Tensor:
        group.meet("combine", call)
        active_ids = _active_ids(ids, mask, moe_expert_num)
        dispatched_ids = assist_info[assist_info >= 0].long()
        require(torch.equal(active_ids, dispatched_ids), "the ids and mask are those of dispatch")
        sent = active_ids.bincount(minlength=moe_expert_num).view(ep_world_size, num_local)
        counts = recv_counts.long().diff(prepend=torch.zeros(1, dtype=torch.int64))
        received = counts.view(num_local, ep_world_size).T
        by_rank = expand_x[_by_expert(received).argsort()]
        results = group.swap(by_rank, received.sum(1).tolist(), sent.sum(1).tolist())
        results = results[active_ids.argsort(stable=True).argsort()].float()
        num_active = len(active_ids) // top_k
        results = results.view(num_active, top_k, expand_x.shape[1])
        output = shapes(expand_x).fill_(torch.nan)  # Neither chip writes a masked row.
        output[:num_active] = (results * weights[:num_active, :, None]).sum(1)
        return output

    return launch(
        f"hccl {group.group_name} moe_distribute_combine_v2",
        compute,
        expand_x,
        expert_ids,
        assist_info_for_combine,
        ep_send_counts,
        expert_scales,
        x_active_mask,
        scratch(WORKSPACE_BYTES),
        shapes=shapes,
    )
