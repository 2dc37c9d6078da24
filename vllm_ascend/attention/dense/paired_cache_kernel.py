"""The cache write for pages that hold a block's keys and then its values, as a hybrid's do."""

import triton
import triton.language as tl
from torch import Tensor

from vllm_ascend.kernels.layers.tiling import dense_rows, token_grid


@triton.jit(do_not_specialize=["slot_mapping_ptr", "key_stride", "value_stride", "num_tokens"])
def paired_cache_kernel(
    key_ptr,
    value_ptr,
    kv_cache_ptr,
    slot_mapping_ptr,
    key_stride,
    value_stride,
    num_tokens,
    BLOCK_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
):
    lanes = tl.arange(0, TILE)
    for token in range(tl.program_id(0), num_tokens, tl.num_programs(0)):
        row = tl.cast(token, tl.int64)
        slot = tl.load(slot_mapping_ptr + row).to(tl.int64)
        if slot >= 0:
            key_cache_ptrs = kv_cache_ptr + (2 * slot - slot % BLOCK_SIZE) * WIDTH + lanes
            key = tl.load(key_ptr + row * key_stride + lanes, mask=lanes < WIDTH)
            value = tl.load(value_ptr + row * value_stride + lanes, mask=lanes < WIDTH)
            tl.store(key_cache_ptrs, key, mask=lanes < WIDTH)
            tl.store(key_cache_ptrs + BLOCK_SIZE * WIDTH, value, mask=lanes < WIDTH)


def write_pairs(key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor) -> None:
    """`kv_cache` is a contiguous (blocks, 2, block size, width). Negative slots are skipped."""
    key = dense_rows(key.flatten(1))
    value = dense_rows(value.flatten(1))
    _, _, block_size, width = kv_cache.shape
    paired_cache_kernel[token_grid(len(slot_mapping))](
        key_ptr=key,
        value_ptr=value,
        kv_cache_ptr=kv_cache,
        slot_mapping_ptr=slot_mapping,
        key_stride=key.stride(0),
        value_stride=value.stride(0),
        num_tokens=len(slot_mapping),
        BLOCK_SIZE=block_size,
        WIDTH=width,
        TILE=triton.next_power_of_2(width),
    )
