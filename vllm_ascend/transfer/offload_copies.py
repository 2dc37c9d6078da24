"""Copies between the KV cache and pinned memory, for vLLM's offloading."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor
from typing_extensions import override
from vllm.v1.kv_offload.cpu.engines.base import CopyEngine
from vllm.v1.kv_offload.cpu.engines.torch import TorchCopyEngine, TorchEngineConfig
from vllm.v1.kv_offload.cpu.platforms.base import DeviceRuntime, RuntimeCapabilities

from vllm_ascend.device.addresses import bytes_at

# op-plugin builds a batch's arrays on the stack, at 72 bytes a copy (ForeachCopyKernelOpApi.cpp).
BATCH_SIZE = 4096
HOST = torch.device("cpu")


class AscendRuntime(DeviceRuntime):
    # Each rank pins memory of its own. vLLM's shared region would have to be registered with CANN,
    # which torch_npu itself does only from driver 26.0 (NPUAllocatorConfig.cpp).
    capabilities = RuntimeCapabilities(cpu_offload=True)

    @override
    def create_copy_engine(
        self, *, device_to_cpu: bool, host_memory_is_pinned: bool, page_sizes: Sequence[int]
    ) -> CopyEngine:
        # vLLM asks for a stream for each transfer in flight, and then chains them. torch_npu deals
        # out its 32 in turn, so a copy would soon share one with the graphs' task updates.
        stream = torch.npu.Stream()
        config = TorchEngineConfig(
            device_module=SimpleNamespace(Stream=lambda: stream, stream=torch.npu.stream),
            copy_fn=functools.partial(copy_pages, device_to_cpu=device_to_cpu),
        )
        return TorchCopyEngine(config, device_to_cpu=device_to_cpu)


def copy_pages(
    sources: Tensor,
    targets: Tensor,
    sizes: Tensor,
    *,
    device_to_cpu: bool,
    is_src_access_order_any: bool,
) -> None:
    """Takes addresses. op-plugin makes one aclrtMemcpyBatchAsync of each list of tensors."""
    card = torch.device("npu", torch.npu.current_device())
    source_device, target_device = (card, HOST) if device_to_cpu else (HOST, card)
    runs = _runs(sources.numpy(), targets.numpy(), sizes.numpy())
    for start in range(0, len(runs), BATCH_SIZE):
        run_sources, run_targets, run_sizes = runs[start : start + BATCH_SIZE].T
        torch._foreach_copy_(
            _views(run_targets, run_sizes, target_device),
            _views(run_sources, run_sizes, source_device),
            non_blocking=True,
        )


def _runs(sources: np.ndarray, targets: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Rows of (source, target, size), in which pages that are neighbours on both sides are one."""
    order = np.argsort(sources)
    sources, targets, sizes = sources[order], targets[order], sizes[order]
    continues = (np.diff(sources) == sizes[:-1]) & (np.diff(targets) == sizes[:-1])
    firsts = np.flatnonzero(np.concatenate(([True], ~continues)))
    return np.stack((sources[firsts], targets[firsts], np.add.reduceat(sizes, firsts)), axis=1)


def _views(addresses: np.ndarray, sizes: np.ndarray, device: torch.device) -> list[Tensor]:
    """A view costs the host less than a storage, so one storage spans them all, gaps included."""
    start = int(addresses.min())
    length = int((addresses + sizes).max()) - start
    span = bytes_at(start, length, device)
    offsets = (addresses - start).tolist()
    return [
        span.as_strided((size,), (1,), offset)
        for offset, size in zip(offsets, sizes.tolist(), strict=True)
    ]


@contextmanager
def pinning_exact_sizes() -> Iterator[None]:
    """PyTorch rounds pinned memory up to a power of two, which could take twice what was asked."""
    settings = torch._C._accelerator_getAllocatorSettings().strip().rstrip(",")

    def apply(*parts: str) -> None:
        # The last value of a key wins, and some keys that are left out go back to their defaults.
        torch._C._accelerator_setAllocatorSettings(",".join(filter(None, parts)))

    apply(settings, "pinned_max_round_threshold_mb:1")
    try:
        yield
    finally:
        apply(f"pinned_max_round_threshold_mb:{2**30}", settings)
