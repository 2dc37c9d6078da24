"""HCCL between the first two devices, eagerly and in a graph."""

import multiprocessing
import pkgutil
import tempfile
from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist

from vllm_ascend.cli.check.probes.base import Pairs, Unavailable, npu, probe
from vllm_ascend.cli.check.start import run_on_device
from vllm_ascend.graph.acl_graph import AclGraph, capture

Exchange = Callable[[int, int], Pairs]  # It takes a rank, and how many there are.


def exchange(rank: int, size: int) -> Pairs:
    shares = (torch.arange(size * 512).view(size, 512) % 97).bfloat16()
    mine = npu(shares[rank])

    def collectives() -> list[torch.Tensor]:
        total = mine.clone()
        gathered = mine.repeat(size)
        part = mine.new_empty(512 // size)
        dist.all_reduce(total)
        dist.all_gather_single(gathered, mine)
        dist.reduce_scatter_single(part, mine)
        parcels = torch.empty_like(mine)
        dist.all_to_all_single(parcels, mine)
        return [total, gathered, part, parcels]

    def expected() -> list[torch.Tensor]:
        parcels = shares.chunk(size, dim=1)[rank].flatten()
        return [shares.sum(0), shares.flatten(), shares.sum(0).chunk(size)[rank], parcels]

    yield from zip(collectives(), expected(), strict=True)
    graph = AclGraph()
    with capture(graph):
        results = collectives()
    mine.copy_(shares.neg_()[rank])
    graph.replay()
    yield from zip(results, expected(), strict=True)
    torch.npu.synchronize()
    graph.reset()
    # Batch-sharded sampling sends uneven shares, and a rank may get no row.
    rows = 2 if rank == 0 else 0
    received = mine.new_empty(size * rows, 256)
    sent = [2, *[0] * (size - 1)]
    dist.all_to_all_single(received, mine.view(2, 256), [rows] * size, sent)
    yield received, shares.view(-1, 256)[: size * rows]


def as_a_rank(work: Exchange, rank: int, size: int, store: str) -> Pairs:
    torch.npu.set_device(rank)
    dist.init_process_group(
        "hccl", f"file://{store}", timeout=timedelta(minutes=5), world_size=size, rank=rank
    )
    try:
        yield from work(rank, size)
    finally:
        dist.destroy_process_group()


def second_rank(work: str, store: str) -> None:
    for result, _ in as_a_rank(pkgutil.resolve_name(work), 1, 2, store):
        result.cpu()


def on_two_devices(work: Exchange) -> Pairs:
    """Yields the first rank's pairs."""
    if torch.npu.device_count() < 2:
        raise Unavailable("It needs two visible devices.")
    with tempfile.TemporaryDirectory() as folder:
        store = f"{folder}/store"
        # The peer can import `work` only once its device is up, so it gets the name.
        args = (1, f"{__name__}:second_rank", f"{work.__module__}:{work.__name__}", store)
        peer = multiprocessing.get_context("spawn").Process(target=run_on_device, args=args)
        peer.start()
        try:
            yield from as_a_rank(work, 0, 2, store)
        finally:
            peer.kill()
            peer.join()


@probe("HCCL: collectives between two devices, eager and in a graph")
def two_devices() -> Pairs:
    yield from on_two_devices(exchange)
