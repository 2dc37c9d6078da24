"""Kernels that break one rule of the kernel check each, and near misses that break none.

Run as a module, with a trace folder as its argument, this prints each one's failures as JSON.
"""

import json
import sys
from pathlib import Path

from tools.kernel_check import toolchain

toolchain.activate()  # Must precede every import of Triton.

import torch  # noqa: E402
import triton  # noqa: E402
import triton.language as tl  # noqa: E402

from tools.kernel_check import check, launches, step  # noqa: E402
from vllm_ascend.kernels.runner.adapters import Respelled  # noqa: E402


@triton.jit
def chained_condition(x):
    value = tl.load(x)
    if value > 0 and value < 9 and value != 4:
        tl.store(x, 0)


@triton.jit
def doubles(x):
    tile = x + tl.arange(0, 64)
    tl.store(tile, tl.exp(tl.load(tile).to(tl.float64)).to(tl.int32))


@triton.jit
def increment(x, SIZE: tl.constexpr):
    tile = x + tl.program_id(0) * SIZE + tl.arange(0, SIZE)
    tl.store(tile, tl.load(tile) + 1)


@triton.jit
def too_large(x):
    increment(x, 65_536)


@triton.jit
def nearly_full(x):
    increment(x, 22_528)


@triton.jit
def half_full(x):
    increment(x, 8192)


@triton.jit
def unsigned_shift(x):
    tile = x + tl.arange(0, 64)
    tl.store(tile, tl.load(tile).to(tl.uint32) >> 3)


@triton.jit
def unsigned_shift_of_31_bits(x):
    tile = x + tl.arange(0, 64)
    tl.store(tile, (tl.load(tile) & 0x7FFFFFFF).to(tl.uint32) >> 3)


@triton.jit
def division(x):
    tile = x + tl.arange(0, 64)
    tl.store(tile, tl.load(tile) // 3)


@triton.jit
def division_just_out_of_range(x):
    lanes = tl.arange(0, 64)
    tl.store(x + lanes, (lanes * 2**18 + 2**18 + 1) // 3)


@triton.jit
def division_in_range(x):
    lanes = tl.arange(0, 64)
    tl.store(x + lanes, (lanes * 2**18 + 2**18) // 3)


@triton.jit
def division_of_token_ids(all_token_ids_ptr):
    tile = all_token_ids_ptr + tl.arange(0, 64)
    tl.store(tile, tl.load(tile) // 3)


@triton.jit
def scattered_mask(x):
    tile = x + tl.arange(0, 64)
    tl.store(tile, 0, mask=tl.load(tile) > 0)


@triton.jit
def gather(x):
    tile = x + tl.arange(0, 64)
    tl.store(tile, tl.load(x + tl.load(tile)))


@triton.jit
def argmax(x):
    tl.store(x, tl.argmax(tl.load(x + tl.arange(0, 64)).to(tl.float32), axis=0))


@triton.jit
def max_with_index(x):
    _, lane = tl.max(tl.load(x + tl.arange(0, 64)).to(tl.float32), axis=0, return_indices=True)
    tl.store(x, lane)


@triton.jit
def masked_scalar(x):
    state = tl.load(x)
    tl.store(x, tl.load(x + state, mask=state >= 0, other=7))


@triton.jit
def scalar_zeroed_by_another_mask(x):
    state = tl.load(x)
    tl.store(x, tl.load(x + tl.where(state < 9, state, 0), mask=state >= 0, other=7))


@triton.jit
def load_under_a_scattered_mask(x):
    tile = x + tl.arange(0, 64)
    tl.store(tile, tl.load(tile + 64, mask=tl.load(tile) > 0, other=0))


@triton.jit
def range_repeated_in_a_branch(x):
    lanes, count = tl.arange(0, 64), tl.load(x)
    block = tl.arange(0, 64)
    if count > 3:
        block = tl.arange(0, 64)
        tl.store(x + lanes, 0)
    tl.store(x + lanes, tl.load(x + block, mask=block < count, other=0))


@triton.jit
def breaks_on_a_flag(x, FLAG: tl.constexpr = False):
    if FLAG:
        unsigned_shift(x)
    else:
        half_full(x)


if __name__ == "__main__":
    kernels = [each for each in globals().values() if isinstance(each, triton.JITFunction)]
    breaks_on_a_flag.fn.__module__ = "vllm_ascend.example"  # Traces are read for our names only.
    with launches.intercepted() as made:
        for kernel in kernels:
            if kernel is not increment:
                kernel[(1,)](step.tensor(torch.int32, 1))
    rows = check.check(made, Path(sys.argv[1]))
    failures = {name.rpartition(".")[2]: row.failures for name, row in rows.items()}
    for kernel in (argmax, max_with_index, masked_scalar, range_repeated_in_a_branch):
        with launches.intercepted() as made:
            Respelled(kernel)[(1,)](step.tensor(torch.int32, 1))
        (row,) = check.check(made).values()
        failures[f"respelled_{kernel.__name__}"] = row.failures
    print(json.dumps(failures))
