"""The software NPU holds MC2's operators to each chip's tiling and kernels."""

import os
import random

import pytest
import torch
import torch.distributed as dist
import torch_npu

from tests.support.ranks import on_two_ranks
from vllm_ascend.device.chips import CHIPS
from vllm_ascend.device.mc2 import Mc2Shape, limits_of
from vllm_ascend.distributed.mc2 import Mc2Group, new_group
from vllm_ascend.sim import npu
from vllm_ascend.sim.ops.mc2 import check_limits

ALGORITHMS = {"a2": "fullmesh", "a3": ""}
DEEPSEEK = dict(ranks=16, experts=256, rows=64, top_k=8, hidden=7168, buffer_mib=10_000)


@pytest.mark.parametrize(
    ("chip", "most", "beyond", "rule"),
    [
        ("a2", dict(rows=256), dict(rows=257), "BS"),
        ("a3", dict(rows=512), dict(rows=513), "BS"),
        ("a2", dict(hidden=10240), dict(hidden=10272), "H is"),
        ("a2", dict(hidden=32), dict(hidden=48), "H is"),
        ("a3", dict(hidden=8192), dict(hidden=8224), "H is"),
        ("a3", dict(hidden=1024), dict(hidden=992), "H is"),
        ("a2", dict(ranks=6, experts=384), dict(ranks=12, experts=384), "ep_world_size"),
        ("a3", dict(ranks=768, experts=768), dict(ranks=1024, experts=1024), "ep_world_size"),
        ("a2", dict(top_k=16), dict(top_k=17), "K is"),
        ("a3", dict(experts=1024), dict(experts=1040), "1024 experts"),
        ("a2", dict(experts=272), dict(experts=264), "evenly"),
        ("a2", dict(buffer_mib=228), dict(buffer_mib=227), "buffer"),
        ("a3", dict(buffer_mib=480), dict(buffer_mib=479), "buffer"),
        ("a2", {}, dict(comm_alg=""), "fullmesh"),
        ("a3", {}, dict(comm_alg="fullmesh"), "fullmesh_v1"),
    ],
)
def test_each_limit(monkeypatch, chip, most, beyond, rule):
    monkeypatch.setattr(npu, "_model", npu._MODELS[chip])
    usual = DEEPSEEK | dict(comm_alg=ALGORITHMS[chip])
    check_limits(**usual | most)
    with pytest.raises(RuntimeError, match=rule):
        check_limits(**usual | beyond)


@pytest.mark.parametrize("chip", CHIPS)
def test_what_the_plugin_would_send_is_taken_with_no_mib_to_spare(monkeypatch, chip):
    monkeypatch.setattr(npu, "_model", npu._MODELS[chip])
    limits = limits_of(CHIPS[chip])
    choose = random.Random(0).choice
    taken = 0
    for _ in range(2000):
        shape = Mc2Shape(
            ranks=choose([2, 3, 8, 12, 16, 24, 64, 256, 1024]),
            experts=choose([96, 128, 160, 256, 288, 896, 1024, 2048]),
            top_k=choose([1, 6, 8, 16, 22]),
            hidden_size=choose([128, 1040, 2048, 3584, 7168, 8192, 12288]),
        )
        if limits.obstacle(shape):
            continue
        taken += 1
        rows = choose([1, 7, 64, limits.max_rows])
        call = shape.ranks, shape.experts, rows, shape.top_k, shape.hidden_size, limits.comm_alg
        check_limits(*call, limits.buffer_mib(shape, rows))
        with pytest.raises(RuntimeError, match="buffer"):
            check_limits(*call, limits.buffer_mib(shape, rows) - 1)
    assert taken > 100


def test_the_operators_rules_and_poison():
    def rank_main(rank, store):
        dist.init_process_group("hccl", init_method=store, rank=rank, world_size=2)

        def call(group, ids, mask):
            return dict(
                expert_ids=torch.tensor(ids, dtype=torch.int32, device="npu"),
                group_ep=group.name,
                ep_world_size=2,
                ep_rank_id=rank,
                moe_expert_num=4,
                x_active_mask=torch.tensor(mask, device="npu"),
                comm_alg=group.comm_alg,
            )

        def dispatch(group, ids=((0, 3), (9, 9)), mask=(True, False), dtype=torch.bfloat16):
            x = torch.full((len(ids), 1024), rank + 1, dtype=dtype, device="npu")
            return torch_npu.npu_moe_distribute_dispatch_v2(x, **call(group, ids, mask))

        def combine(group, dispatched, mask=(True, False)):
            rows, _, assist_info, _, counts, _, _ = dispatched
            return torch_npu.npu_moe_distribute_combine_v2(
                rows,
                assist_info_for_combine=assist_info,
                ep_send_counts=counts,
                expert_scales=torch.full((2, 2), 1.5, device="npu"),
                **call(group, ((0, 3), (1, 2)), mask),
            )

        def fresh(buffer_mib=200):
            return Mc2Group.of(new_group([[0, 1]], buffer_mib))

        device_group = new_group([[0, 1]], 200)
        group = Mc2Group.of(device_group)
        dispatched = dispatch(group)
        rows, counts = dispatched[0].cpu(), dispatched[3].tolist()
        assert rows[:2, 0].tolist() == [1, 2] and rows[2:].isnan().all()
        assert counts == [[2, 0], [0, 2]][rank]
        with pytest.raises(RuntimeError, match="alternate"):
            dispatch(group)
        output = combine(group, dispatched).cpu()
        assert (output[0] == 3 * (rank + 1)).all() and output[1].isnan().all()
        with pytest.raises(RuntimeError, match="nothing else"):
            dist.all_reduce(torch.ones(1, device="npu"), group=device_group)
        with pytest.raises(RuntimeError, match="those of dispatch"):
            combine(group, dispatch(group), mask=(True, True))

        faults = {
            "true rows come first": dict(mask=(False, True)),
            "below moe_expert_num": dict(mask=(True, True)),
            "distinct": dict(ids=((2, 2), (0, 1))),
            "bf16 or fp16": dict(dtype=torch.float32),
            "would hang": dict(ids=[(0, 1)] * (2 + rank), mask=[True] * (2 + rank)),
        }
        for rule, fault in faults.items():
            with pytest.raises(RuntimeError, match=rule):
                dispatch(fresh(), **fault)
        with pytest.raises(RuntimeError, match="HCCL's buffer"):
            dispatch(fresh(buffer_mib=0))
        larger = fresh(buffer_mib=256)
        os.putenv("HCCL_BUFFSIZE", "200")
        with pytest.raises(RuntimeError, match="HCCL_BUFFSIZE is the communicator's"):
            dispatch(larger)
        return True

    assert on_two_ranks(rank_main) == [True, True]
