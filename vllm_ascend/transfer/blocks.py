"""The KV cache as Mooncake needs it: in aligned memory, and by the scheduler's blocks."""

import torch
from torch import Tensor
from vllm.v1.kv_cache_interface import KVCacheConfig

# Over HCCS, Mooncake's Ascend Direct transport takes only memory that starts on a page of 2 MiB.
ALIGNMENT = 2 << 20


def aligned_zeros(size: int, device: torch.device) -> Tensor:
    """Bytes whose storage starts at an aligned address, since that is what vLLM registers.

    A memory pool would not promise this. Under expandable segments its first block starts wherever
    aclrtReserveMemAddress does, which torch_npu asks for no alignment (NPUCachingAllocator.cpp).
    """
    room = torch.zeros(size + ALIGNMENT, dtype=torch.int8, device=device).untyped_storage()
    start = -room.data_ptr() % ALIGNMENT
    aligned = room[start : start + size]  # A slice keeps its storage alive.
    return torch.empty(0, dtype=torch.int8, device=device).set_(aligned)


def check_alignment(kv_caches: dict[str, Tensor]) -> None:
    """Mooncake's own complaint would come only with the first transfer, and only on a card."""
    for name, cache in kv_caches.items():
        address = cache.untyped_storage().data_ptr()
        if address % ALIGNMENT:
            raise RuntimeError(
                f"The KV cache of {name} starts at {address:#x}, and Mooncake needs a multiple of "
                "2 MiB. vLLM has allocated it past patches/aligned_cache.py."
            )


def whole_blocks(kv_caches: dict[str, Tensor], kv_cache_config: KVCacheConfig) -> dict[str, Tensor]:
    """Views of the same caches, in which row i is the scheduler's block i.

    vLLM splits a large block into the smaller ones that a layer's operator takes, by a ratio that
    differs from layer to layer.
    """
    check_alignment(kv_caches)
    return {name: _join(cache, kv_cache_config.num_blocks) for name, cache in kv_caches.items()}


def _join(cache: Tensor, num_blocks: int) -> Tensor:
    if len(cache) == num_blocks:
        return cache
    # vLLM splits only a page that is in one piece, and spreads any padding over the parts.
    page_size = len(cache) // num_blocks * cache.stride(0)
    return cache.as_strided((num_blocks, 1, 1, page_size), (page_size, page_size, page_size, 1))
