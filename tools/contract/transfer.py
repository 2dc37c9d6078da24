"""What the wheel does with the memory and the copies of the KV cache's connectors."""

import torch

from tools.contract import vendor
from tools.contract.interface import Verdicts


def memory_and_copies() -> Verdicts:
    from vllm_ascend.cli.check.probes.transfer import offloading
    from vllm_ascend.transfer.blocks import ALIGNMENT, aligned_zeros
    from vllm_ascend.transfer.offload_copies import pinning_exact_sizes

    size = 3 << 20
    device = torch.device("npu")
    ordinary = [torch.empty(size, dtype=torch.int8, device=device) for _ in range(2)]
    is_needed = any(tensor.data_ptr() % ALIGNMENT for tensor in ordinary)
    yield "ordinary memory", None if is_needed else "it is aligned already"
    before = torch.npu.memory_allocated()
    storage = aligned_zeros(size, device).untyped_storage()
    is_aligned = storage.data_ptr() % ALIGNMENT == 0 and storage.nbytes() == size
    yield "aligned memory", None if is_aligned else f"it starts at {storage.data_ptr():#x}"
    is_held = torch.npu.memory_allocated() > before + size
    yield "its allocation", None if is_held else "it was freed under the cache"
    del storage
    yield "its release", None if torch.npu.memory_allocated() == before else "it was never freed"

    held = []

    def pinned_bytes() -> int:
        before = torch.npu.host_memory_stats().get("allocated_bytes.current", 0)
        held.append(torch.zeros(size, dtype=torch.int8, pin_memory=True))
        return torch.npu.host_memory_stats()["allocated_bytes.current"] - before

    with pinning_exact_sizes():
        exact = pinned_bytes()
    yield "exact pinning", None if exact == size else f"{size} bytes took {exact}"
    rounded = pinned_bytes()
    yield "later pinning", None if rounded == 4 << 20 else f"{size} bytes took {rounded}"

    vendor.take_cann_calls()
    list(offloading())
    calls = vendor.take_cann_calls()
    num_batches = calls.count("aclrtMemcpyBatchAsync")
    yield "batches", None if num_batches == 3 else f"there were {num_batches}, not 2 out and 1 in"
