"""The KV cache's ways off a card: to the host, and through Mooncake to another card."""

import torch
from torch import Tensor

from vllm_ascend.cli.check.probes.base import Pairs, npu, probe
from vllm_ascend.transfer.blocks import aligned_zeros
from vllm_ascend.transfer.offload_copies import BATCH_SIZE, AscendRuntime, pinning_exact_sizes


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
