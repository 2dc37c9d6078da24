"""The cache's memory, as Mooncake gets it."""

import gc

import pytest
import torch
from vllm.v1.kv_cache_interface import (
    KVCacheConfig,
    KVCacheLayout,
    KVCacheTensor,
    MLAAttentionSpec,
    create_kv_cache_views,
)

from vllm_ascend.patches import aligned_cache
from vllm_ascend.transfer.blocks import ALIGNMENT, aligned_zeros, whole_blocks

NPU = torch.device("npu")
NUM_BLOCKS = 5


@pytest.mark.parametrize("size", [1000, 3 << 20])
def test_aligned_memory_lives_as_long_as_its_tensor(size):
    gc.collect()
    before = torch.npu.memory_allocated()
    memory = aligned_zeros(size, NPU)
    storage = memory.untyped_storage()
    assert (storage.data_ptr() % ALIGNMENT, storage.nbytes()) == (0, size)
    assert torch.npu.memory_allocated() > before + size
    assert memory.add_(1).sum(dtype=torch.int64).item() == size
    del memory, storage
    assert torch.npu.memory_allocated() == before


@pytest.mark.software_npu
def test_without_a_connector_the_cache_is_an_ordinary_allocation():
    before = torch.npu.memory_allocated()
    memory = aligned_cache._allocate_kv_cache_buffer(4 << 20, NPU)
    assert torch.npu.memory_allocated() == before + (4 << 20)
    with pytest.raises(RuntimeError, match="multiple of 2 MiB"):
        whole_blocks({"layer": memory.view(4, -1)}, KVCacheConfig(4, [], []))


@pytest.mark.parametrize("padding", [0, 3 * 1024])
@pytest.mark.parametrize("kernel_block_size", [128, 384])
def test_a_row_holds_its_own_block_and_no_other(kernel_block_size, padding):
    keys_bytes = 384 * 64 * torch.bfloat16.itemsize
    spec = MLAAttentionSpec(
        block_size=384,
        num_kv_heads=1,
        head_size=64,
        dtype=torch.bfloat16,
        page_size_padded=keys_bytes + padding,
    )
    page = spec.page_size_bytes
    placement = KVCacheTensor(2 * NUM_BLOCKS * page, ["first", "last"], NUM_BLOCKS * page, page)
    memory = aligned_zeros(placement.size, NPU)
    first, last = create_kv_cache_views(
        memory, spec, NUM_BLOCKS, KVCacheLayout.LBHNC, placement, kernel_block_size
    )
    rows = whole_blocks({"last": last}, KVCacheConfig(NUM_BLOCKS, [placement], []))["last"]
    assert len(rows) == NUM_BLOCKS and rows[0].is_contiguous()
    for block, row in enumerate(rows):
        row.fill_(block + 1)
    expected = torch.arange(1, NUM_BLOCKS + 1).repeat_interleave(384 // kernel_block_size)
    assert (last.cpu().flatten(1) == expected[:, None]).all()
    assert not first.cpu().any()
