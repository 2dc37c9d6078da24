"""Rows between real ranks: what `plan` says that they send, and what a gathered step holds."""

import random

import pytest
import torch
import torch.distributed as dist

from tests.support.ranks import on_ranks
from vllm_ascend.device.mc2 import Mc2Shape
from vllm_ascend.distributed.mc2 import Mc2Group, new_group
from vllm_ascend.ops.moe.dispatch import Mc2Dispatcher
from vllm_ascend.ops.moe.exchange import Exchange, LayerSizes
from vllm_ascend.ops.moe.gather import slices, through_all_ranks
from vllm_ascend.ops.moe.routing import Routes
from vllm_ascend.ops.moe.rows import Share

ROWS, TOP_K, HIDDEN = 16, 2, 1024


def test_slices_cover_every_row_once_within_their_bounds():
    chance = random.Random(0)
    for _ in range(300):
        sizes = tuple(chance.choice([1, 7, 900, 8192]) for _ in range(chance.choice([2, 5, 64])))
        top_k = chance.choice([1, 2, 8])
        taken = [0] * len(sizes)
        for start, slice_sizes in slices(sizes, 4096, top_k):
            assert 0 < sum(slice_sizes) <= 4096
            assert len(sizes) * max(slice_sizes) <= 4096 * max(top_k // 2, 1)
            for rank, size in enumerate(slice_sizes):
                assert size == 0 or taken[rank] == start
                taken[rank] += size
        assert tuple(taken) == sizes


def test_one_prompt_beside_decodes_is_not_sliced():
    assert len(slices((2048, 4, 4, 4, 4, 4, 4, 4), 4096, 8)) == 1


@pytest.mark.parametrize("num_rows", [1, 5, 6, 12])
def test_the_ranks_shares_add_up_to_the_rows(num_rows):
    x = torch.randn(num_rows, 4).to("npu")
    shares = [Share(rank * 3, 3) for rank in range(4)]
    assert all(len(share.of(x)) == 3 for share in shares)
    assert torch.equal(
        sum(share.put_back(share.of(x), num_rows) for share in shares).cpu(), x.cpu()
    )


def even_routes(size, num_rows):
    """Each of a rank's 2 * size experts gets as many of the rows."""
    ids = torch.arange(num_rows * TOP_K, dtype=torch.int32).view(-1, TOP_K) % (2 * size)
    return Routes(torch.rand(num_rows, TOP_K).to("npu"), ids.to("npu"), None)


def sent_by_mc2(size):
    device_group = new_group([list(range(size))], 200)
    group = Mc2Group.of(device_group)
    x = torch.randn(ROWS, HIDDEN).to("npu", torch.bfloat16)
    routes = even_routes(size, ROWS)
    sent = {}
    for name in ("bf16", "int8", "padding"):
        is_padding = torch.full((ROWS,), name == "padding", device="npu")
        dispatcher = Mc2Dispatcher(group, 2 * size, ~is_padding, is_padding)
        before = device_group.bytes_sent
        rows, _, group_list, handle = dispatcher.dispatch(x, routes, quantize=name == "int8")
        dispatcher.combine(rows.bfloat16(), routes, group_list, handle).cpu()
        sent[name] = device_group.bytes_sent - before
    return sent


def gathered(group, sizes, max_rows):
    """Returns the bytes sent, and the peak of memory beside this rank's own rows and result."""
    rank, size = group.rank_in_group, group.world_size
    x = torch.randn(sizes[rank], HIDDEN).to("npu", torch.bfloat16)
    routes = even_routes(size, len(x))

    def local_experts(rows, routes):
        is_local = routes.topk_ids // 2 == rank
        return rows * (routes.topk_weights * is_local).sum(1, keepdim=True).bfloat16()

    before = group.device_group.bytes_sent
    torch.npu.reset_peak_memory_stats()
    held = torch.npu.memory_allocated()
    output = through_all_ranks(group, sizes, max_rows, x, routes, local_experts)
    peak = torch.npu.max_memory_allocated() - held - 2 * output.nbytes
    expected = x.cpu().float() * routes.topk_weights.cpu().sum(1, keepdim=True)
    torch.testing.assert_close(output.cpu().float(), expected, rtol=0.03, atol=0.01)
    return group.device_group.bytes_sent - before, peak


@pytest.mark.software_npu
@pytest.mark.parametrize("size", [4, pytest.param(8, marks=pytest.mark.nightly)])
def test_real_ranks_send_what_the_plan_says_and_hold_one_slice(size):
    def rank_main(rank, store):
        from vllm.distributed import GroupCoordinator

        dist.init_process_group("hccl", init_method=store, rank=rank, world_size=size)
        group = GroupCoordinator([list(range(size))], rank, "hccl", use_device_communicator=True)
        sent = sent_by_mc2(size)
        sent["gathered"], _ = gathered(group, [ROWS] * size, max_rows=4096)
        peaks = [
            gathered(group, sizes, max_rows=128)[1]
            for sizes in ([256] * size, [256, 1, 77, 3] * (size // 4))
        ]
        return sent, max(peaks)

    def planned(mc2_rows, is_int8):
        shape = Mc2Shape(size, 2 * size, TOP_K, HIDDEN)
        layer = LayerSizes(shape, 0, takes_int8_rows=is_int8, is_sequence_parallel=False)
        return Exchange(frozenset([layer]), size, 1, 4096, mc2_rows).bytes_sent(ROWS)

    for sent, peak in on_ranks(size, rank_main):
        assert sent == {
            "bf16": planned(ROWS, is_int8=False),
            "int8": planned(ROWS, is_int8=True),
            "padding": 0,
            "gathered": planned(0, is_int8=False),
        }
        assert peak < 4 * 128 * HIDDEN * 2  # Unsliced, the rows alone would take twice as much.
