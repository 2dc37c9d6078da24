"""The KV cache's ways off a card: to the host, and through Mooncake to another card."""

import importlib.util
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection

import numpy as np
import torch
from torch import Tensor
from vllm.distributed.kv_transfer.kv_connector.v1.mooncake.transfer.backend import (
    MemoryRegion,
    TransferOp,
)
from vllm.distributed.kv_transfer.kv_connector.v1.mooncake.transfer.te import TransferEngineBackend

from vllm_ascend.cli.check import peers
from vllm_ascend.cli.check.probes.base import Pairs, Unavailable, npu, probe
from vllm_ascend.transfer.blocks import aligned_zeros
from vllm_ascend.transfer.mooncake.settings import prepare_worker
from vllm_ascend.transfer.offload_copies import BATCH_SIZE, AscendRuntime, pinning_exact_sizes

LOOPBACK = "127.0.0.1"
CACHE_SHAPE = (96, 32 << 10)  # Pages of one KV head. It ends in the middle of a huge page.


def random_bytes(*shape: int) -> Tensor:
    return torch.randint(-128, 128, shape, dtype=torch.int8)


def addresses(pages: Tensor, rows: Tensor) -> Tensor:
    return pages.data_ptr() + rows * pages.stride(0)


def offload_copy(source: Tensor, source_rows: Tensor, target: Tensor, target_rows: Tensor) -> None:
    """As vLLM's SingleDirectionOffloadingHandler submits a transfer, and then awaits it."""
    page_size = source.shape[1]
    engine = AscendRuntime().create_copy_engine(
        device_to_cpu=target.is_cpu, host_memory_is_pinned=True, page_sizes=[page_size]
    )
    batch = engine.new_batch(len(source_rows))
    batch.src_ptrs[:] = addresses(source, source_rows).numpy()
    batch.dst_ptrs[:] = addresses(target, target_rows).numpy()
    batch.sizes[:] = page_size
    stream = engine.new_stream()
    stream.wait_for_compute()
    stream.submit(batch, len(source_rows))
    stream.make_compute_wait()
    stream.synchronize()
    stream.elapsed_seconds()


@probe("Offloading: scattered pages go to pinned memory and back")
def offloading() -> Pairs:
    num_pages = BATCH_SIZE + 100
    page_size = 2048
    pages = random_bytes(num_pages, page_size)
    cache = aligned_zeros(pages.numel(), torch.device("npu")).view(pages.shape)
    cache.copy_(npu(pages))
    with pinning_exact_sizes():
        host = torch.zeros(pages.shape, dtype=torch.int8, pin_memory=True)
    rows = torch.arange(num_pages)
    host_rows = torch.randperm(num_pages)
    offload_copy(cache, rows, host, host_rows)
    yield host[host_rows], pages
    offload_copy(host, rows[1:], cache, rows[:-1])  # Neighbours on both sides make one copy.
    yield cache, torch.cat((host[1:], pages[-1:]))


def registered_cache(pages: Tensor) -> tuple[TransferEngineBackend, Tensor]:
    """As a worker with MooncakeConnector starts, on vLLM's defaults."""
    prepare_worker()
    from mooncake.engine import TransferEngine

    engine = TransferEngineBackend(
        engine_cls=TransferEngine, hostname=LOOPBACK, protocol="rdma", device_name=""
    )
    cache = aligned_zeros(pages.numel(), torch.device("npu")).view(pages.shape)
    engine.register_regions([MemoryRegion(cache.data_ptr(), cache.nbytes)])
    cache.copy_(npu(pages))
    torch.npu.synchronize()
    return engine, cache


def decode_side(pipe: Connection, rows: list[int]) -> None:
    engine, cache = registered_cache(torch.zeros(CACHE_SHAPE, dtype=torch.int8))
    pipe.send((engine.rpc_port, addresses(cache, torch.tensor(rows)).numpy()))
    pipe.recv()  # The blocks have been written.
    pipe.send(cache.cpu().numpy())


def prefill_side(pipe: Connection, pages: np.ndarray, rows: list[int]) -> None:
    """Writes page i into row `rows[i]` of the other card's cache, and sends back that cache."""
    with peers.on_device(1, f"{__name__}:decode_side", rows) as decode:
        engine, cache = registered_cache(torch.from_numpy(pages))
        port, targets = decode.receive()
        sources = addresses(cache, torch.arange(len(rows))).numpy()
        with ThreadPoolExecutor(1, initializer=torch.npu.set_device, initargs=(0,)) as sender:
            result = sender.submit(
                engine.transfer_sync_arrays,
                peer=f"{LOOPBACK}:{port}",
                op=TransferOp.WRITE,
                local_addrs=sources.astype(np.uint64),
                remote_addrs=targets.astype(np.uint64),
                lengths=np.full(len(rows), cache.stride(0), dtype=np.uint64),
            ).result()
        if result.error:
            raise RuntimeError(f"{result.error}. On a card it needs /etc/hccn.conf.")
        decode.pipe.send(None)
        received = decode.receive()
    # The other process is gone by now. This one waits to be ended too.
    pipe.send(received)
    pipe.recv()


@probe("Mooncake: blocks go from one device to another")
def mooncake() -> Pairs:
    if torch.npu.device_count() < 2:
        raise Unavailable("It needs two visible devices.")
    if importlib.util.find_spec("mooncake") is None:
        raise Unavailable(
            "Mooncake is not installed. Separate prefill and decode servers, and the store, need "
            "mooncake-transfer-engine-npu."
        )
    pages = random_bytes(*CACHE_SHAPE)
    rows = torch.randperm(len(pages))[:-10]  # The others must stay as they were.
    work = (f"{__name__}:prefill_side", pages.numpy(), rows.tolist())
    try:
        with peers.on_device(0, *work, private_network=True) as prefill:
            received = prefill.receive()
    except peers.NoPrivateNetwork:
        raise Unavailable(
            "Mooncake listens on every interface, so it runs only in a network namespace of its "
            "own, and none can be made here. Run this once as root, with CAP_SYS_ADMIN."
        ) from None
    expected = torch.zeros_like(pages)
    expected[rows] = pages[: len(rows)]
    yield torch.from_numpy(received), expected
