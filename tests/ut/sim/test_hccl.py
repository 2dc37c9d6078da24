import os
import time

import pytest
import torch
import torch.distributed as dist

from tests.support.ranks import on_two_ranks


def test_collectives_and_their_rules():
    def rank_main(rank, store):
        os.environ["VLLM_ASCEND_DRIVER_VERSION"] = "25.5.0"  # It has few streams.
        dist.init_process_group("hccl", init_method=store, rank=rank, world_size=2)
        x = torch.zeros(2, device="npu")
        graph = torch.npu.NPUGraph()
        with torch.npu.graph(graph):
            dist.all_reduce(x)
        x.fill_(rank + 1)
        graph.replay()
        with pytest.raises(RuntimeError, match="NPU tensors"):
            dist.all_reduce(torch.ones(2))
        with pytest.raises(RuntimeError, match="cannot reduce"):
            dist.all_reduce(torch.ones(2, dtype=torch.bool, device="npu"))
        with pytest.raises(RuntimeError, match="would hang"):
            dist.all_reduce(torch.ones(2 + rank, device="npu"))

        graphs = []
        with pytest.raises(RuntimeError, match="207008"):
            while True:
                graphs.append(torch.npu.NPUGraph())
                with torch.npu.graph(graphs[-1]):
                    dist.all_reduce(x)
        return x.tolist(), len(graphs)

    assert on_two_ranks(rank_main) == [([3, 3], 1984 // 3)] * 2


def test_only_the_first_collective_is_short_of_time():
    def rank_main(rank, store):
        dist.init_process_group("hccl", init_method=store, rank=rank, world_size=2)
        x = torch.ones(1, device="npu")
        unused = dist.new_group()
        dist.all_reduce(x)
        os.environ["HCCL_CONNECT_TIMEOUT"] = "1"
        time.sleep(2 * rank)
        dist.all_reduce(x)
        time.sleep(2 * rank)
        with pytest.raises(RuntimeError, match="apart to their first collective"):
            dist.all_reduce(x, group=unused)
        return x.item()

    assert on_two_ranks(rank_main) == [4, 4]


def exchanges(rank, skip):
    """What vLLM's pipeline does in a step, without the one precaution that `skip` names."""
    main = torch.npu.current_stream()
    side = torch.npu.Stream()
    states = torch.full((4,), float(rank), device="npu")
    work = dist.irecv(states, 0) if rank else dist.isend(states, 1)
    if skip != ("the receive" if rank else "the send"):
        work.wait()
    states += 1

    tokens = states * 2 if rank else None
    if skip != "the producer":
        side.wait_stream(main)
    with torch.npu.stream(side):
        tokens = tokens if rank else torch.empty(4, device="npu")
        dist.broadcast(tokens, 1)
    if skip != "the side stream":
        main.wait_stream(side)
    result = tokens + 1

    with torch.npu.stream(side):
        lent = torch.ones(4, device="npu")
    main.wait_stream(side)
    result += lent
    if skip != "record_stream":
        lent.record_stream(main)
    del lent
    with torch.npu.stream(side):
        torch.zeros(4, device="npu")

    side.wait_stream(main)
    with torch.npu.stream(side):
        on_host = result.to("cpu", non_blocking=True)
    if skip != "record_stream for a copy":
        result.record_stream(side)
    del result
    torch.zeros(4, device="npu")
    side.synchronize()
    return on_host.tolist()


# The precaution that is left out, the rank that leaves it out, and what that rank is told.
FAULTS = [
    (None, 0, "[4.0, 4.0, 4.0, 4.0]"),
    ("the receive", 1, "uses the result of a collective"),
    ("the send", 0, "overwrites what a collective may still be sending"),
    ("the producer", 1, "from a stream that its caller has not awaited"),
    ("the side stream", 0, "uses the result of a collective"),
    ("record_stream", 0, "freed without record_stream"),
    ("record_stream for a copy", 0, "[nan, nan, nan, nan]"),
]


@pytest.mark.software_npu
def test_a_missing_wait_shows():
    def outcome(rank, skip):
        try:
            return str(exchanges(rank, skip))
        except RuntimeError as error:
            if skip in ("the receive", "the send", "the producer"):  # The other rank still waits.
                dist.broadcast(torch.zeros(4, device="npu"), 1)
            return str(error)
        finally:
            torch.npu.synchronize()

    def rank_main(me, store):
        dist.init_process_group("hccl", init_method=store, rank=me, world_size=2)
        return [outcome(me, skip if me == rank else None) for skip, rank, _ in FAULTS]

    outcomes = zip(*on_two_ranks(rank_main), strict=True)
    for (_, rank, expected), of_ranks in zip(FAULTS, outcomes, strict=True):
        assert expected in of_ranks[rank] and "race" not in of_ranks[1 - rank]


@pytest.mark.software_npu
def test_a_sender_goes_on_and_a_capture_must_be_rejoined():
    def rank_main(rank, store):
        dist.init_process_group("hccl", init_method=store, rank=rank, world_size=2)
        x = torch.full((2,), float(rank), device="npu")
        if rank == 0:
            work = dist.broadcast(x, 0, async_op=True)
            assert not work.is_completed()
        dist.barrier()
        if rank == 1:
            dist.broadcast(x, 0)
        torch.npu.synchronize()
        with pytest.raises(RuntimeError, match="107025"), torch.npu.graph(torch.npu.NPUGraph()):
            dist.all_reduce(x, async_op=True)
        return x.tolist()

    assert on_two_ranks(rank_main) == [[0, 0]] * 2
