"""The cache write for pages that hold a block's keys and then its values, as a hybrid's do."""

import triton
import triton.language as tl
from torch import Tensor

from vllm_ascend.kernels.layers.tiling import dense_rows, token_grid


@triton.jit(do_not_specialize=["slots", "key_stride", "value_stride", "num_rows"])
def paired_cache_kernel(
    key,
    value,
    cache,
    slots,
    key_stride,
    value_stride,
    num_rows,
    BLOCK_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
):
    lanes = tl.arange(0, TILE)
    for token in range(tl.program_id(0), num_rows, tl.num_programs(0)):
        row = tl.cast(token, tl.int64)
        slot = tl.load(slots + row).to(tl.int64)
        if slot >= 0:
            place = cache + (2 * slot - slot % BLOCK_SIZE) * WIDTH + lanes
            keys = tl.load(key + row * key_stride + lanes, mask=lanes < WIDTH)
            values = tl.load(value + row * value_stride + lanes, mask=lanes < WIDTH)
            tl.store(place, keys, mask=lanes < WIDTH)
            tl.store(place + BLOCK_SIZE * WIDTH, values, mask=lanes < WIDTH)


def write_pairs(key: Tensor, value: Tensor, cache: Tensor, slots: Tensor) -> None:
    """`cache` is a contiguous (blocks, 2, block size, width). Negative slots are skipped."""
    key, value = dense_rows(key.flatten(1)), dense_rows(value.flatten(1))
    paired_cache_kernel[token_grid(len(slots))](
        key,
        value,
        cache,
        slots,
        key.stride(0),
        value.stride(0),
        len(slots),
        BLOCK_SIZE=cache.shape[2],
        WIDTH=cache.shape[3],
        TILE=triton.next_power_of_2(cache.shape[3]),
    )
