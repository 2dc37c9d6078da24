"""The balancer's tables and policy, at DeepSeek-V3's sizes. tests/e2e has the engines."""

from types import SimpleNamespace

import pytest
import torch
import torch_npu
from vllm.distributed.eplb.policy import DefaultEplbPolicy, EplbStats

from tests.support.balancing import busiest_over_mean
from vllm_ascend.distributed.balance_policy import SparingPolicy
from vllm_ascend.ops.moe.balance import LayerBalancer, ReplicaChoices
from vllm_ascend.ops.moe.balance_weights import movable
from vllm_ascend.ops.moe.routing import Routes
from vllm_ascend.quantization.operators import NZ, lay_out
from vllm_ascend.worker.balancer import BalancedLayers

EXPERTS = 256
TOP_K = 8


def balancer_of(placement, num_ranks, rank=0, tp_size=1, sp_size=1):
    sizes = SimpleNamespace(
        num_logical_experts=EXPERTS,
        num_experts=len(placement),
        max_num_tokens=8192,
        sp_size=sp_size,
        dp_size=num_ranks // tp_size,
        dp_rank=rank // tp_size,
        ep_rank=rank,
    )
    load = torch.zeros(len(placement) // num_ranks, dtype=torch.int32, device="npu")
    balancer = LayerBalancer(ReplicaChoices(sizes, load.device), load)
    balancer.place(placement)
    return balancer


def physical(balancer, ids):
    routes = Routes(None, ids.int().to("npu"), None)
    return balancer.to_physical(routes).topk_ids.cpu().long()


def first_placement(num_redundant):
    return torch.arange(EXPERTS + num_redundant) % EXPERTS


def stats_of(ids, num_physical, num_ranks, num_groups=BalancedLayers.num_expert_groups):
    load = ids.flatten().bincount(minlength=EXPERTS)[None]
    return EplbStats(
        global_expert_load_window=load,
        num_replicas=num_physical,
        num_groups=num_groups,
        num_nodes=num_ranks // 8,
        num_gpus=num_ranks,
    )


def skewed_rows():
    """Two samples of 8,192 rows. By Zipf's law, the nth likeliest expert weighs 1 / n."""
    weights = 1 / (1 + torch.randperm(EXPERTS))
    return weights.expand(2 * 8192, -1).multinomial(TOP_K).chunk(2)


def ratio_under(placement, ids, num_ranks):
    slots = physical(balancer_of(placement, num_ranks), ids)
    assert (placement[slots] == ids).all()
    ranks = slots.flatten() // (len(placement) // num_ranks)
    return busiest_over_mean(ranks.bincount(minlength=num_ranks).tolist())


def ratios_of_a_draw(num_ranks):
    counted, later = skewed_rows()
    first = first_placement(num_ranks)
    (ours,) = SparingPolicy().rebalance_experts(
        stats_of(counted, len(first), num_ranks), first[None]
    )
    (by_group,) = DefaultEplbPolicy().rebalance_experts(
        stats_of(counted, len(first), num_ranks, num_groups=8), first[None]
    )
    return [ratio_under(each, later, num_ranks) for each in (first, by_group, ours)]


@pytest.mark.parametrize("num_ranks", [16, 32, 64])
def test_one_redundant_expert_a_rank_evens_out_skewed_routing(num_ranks):
    first, by_group, ours = zip(*(ratios_of_a_draw(num_ranks) for _ in range(5)), strict=True)
    for name, ratios in {"At first": first, "Groups on nodes": by_group, "Ours": ours}.items():
        print(f"{name}: {min(ratios):.2f} to {max(ratios):.2f}")
    assert min(first) > 1.25 > max(ours)


def test_a_balanced_or_unused_layer_stays_as_it_is():
    counted, later = skewed_rows()
    policy = SparingPolicy()
    balanced = policy.rebalance_experts(stats_of(counted, 288, 32), first_placement(32)[None])
    stats = stats_of(later, 288, 32)
    assert not DefaultEplbPolicy().rebalance_experts(stats, balanced).equal(balanced)
    assert policy.rebalance_experts(stats, balanced).equal(balanced)
    assert policy.rebalance_experts(stats_of(later[:0], 288, 32), balanced).equal(balanced)


@pytest.mark.parametrize("num_redundant", [0, 16])
def test_padding_stays_beyond_the_last_expert(num_redundant):
    ids = torch.full((5, TOP_K), EXPERTS)
    slots = physical(balancer_of(first_placement(num_redundant), 16), ids)
    assert (slots == EXPERTS + num_redundant).all()


@pytest.mark.parametrize("sp_size", [1, 2])
def test_ranks_with_one_row_each_share_an_experts_replicas(sp_size):
    placement = torch.cat([torch.arange(EXPERTS), torch.arange(64) % 32])  # Three of each.
    row = torch.arange(TOP_K)[None]
    balancers = [balancer_of(placement, 64, rank, tp_size=2, sp_size=sp_size) for rank in range(64)]
    slots = torch.cat([physical(balancer, row) for balancer in balancers])
    # Without sequence parallelism, a replica's two ranks hold the same row.
    assert slots[::2].equal(slots[1::2]) == (sp_size == 1)
    counts = slots[:, 0].unique(return_counts=True)[1]
    assert len(counts) == 3 and counts.max() <= 1.25 * 64 / 3


def test_tiled_experts_move_as_plain_bytes():
    weight = torch.zeros(4, 64, 32, dtype=torch.int8, device="npu")
    lay_out(weight)
    rows = movable(weight)
    assert torch_npu.get_npu_format(weight) == NZ != torch_npu.get_npu_format(rows)
    rows[2].fill_(1)
    assert weight.cpu().sum(dim=(1, 2)).tolist() == [0, 0, 64 * 32, 0]
