"""Kernels that break one rule of the kernel check each, and near misses that break none.

Run as a module, with a trace folder as its argument, this prints each one's failures as JSON, and
what the compiled code gives for the constructs that the check trusts.
"""

import json
import sys
from pathlib import Path

from tools.kernel_check import toolchain

toolchain.activate()  # Must precede every import of Triton.

import torch  # noqa: E402
import triton  # noqa: E402
import triton.language as tl  # noqa: E402

from tools.kernel_check import check, launches, step, work  # noqa: E402
from vllm_ascend.kernels.runner.adapters import Respelled  # noqa: E402


@triton.jit
def doubles(x):
    tile = x + tl.arange(0, 64)
    tl.store(tile, tl.exp(tl.load(tile).to(tl.float64)).to(tl.int32))


@triton.jit
def clamp(x, SIZE: tl.constexpr):
    tile = x + tl.program_id(0) * SIZE + tl.arange(0, SIZE)
    tl.store(tile, tl.maximum(tl.load(tile), 1))


@triton.jit
def too_large(x):
    clamp(x, 65_536)


@triton.jit
def nearly_full(x):
    clamp(x, 22_528)


@triton.jit
def half_full(x):
    clamp(x, 8192)


@triton.jit
def loops_that_can_share_memory(x):
    for loop in tl.static_range(3):
        for turn in range(tl.num_programs(0)):
            tile = x + (3 * turn + loop) * 7680 + tl.arange(0, 7680)
            tl.store(tile, tl.maximum(tl.load(tile), 1))


@triton.jit
def unsigned_shift(x):
    tile = x + tl.arange(0, 64)
    tl.store(tile, tl.load(tile).to(tl.uint32) >> 3)


@triton.jit
def division(x):
    tile = x + tl.arange(0, 64)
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
def square_matrix(x, SIZE: tl.constexpr, GATHERS: tl.constexpr = False):
    tile = x + tl.arange(0, SIZE)[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    matrix = tl.load(tile)
    if GATHERS:
        matrix = tl.load(x + matrix)
    matrix = matrix.to(tl.float32)
    tl.store(tile, tl.dot(matrix, matrix).to(tl.int32))


@triton.jit
def matrix_product(x):
    square_matrix(x, 32)


@triton.jit
def too_large_a_product(x):
    square_matrix(x, 256)


@triton.jit
def gather_before_a_product(x):
    square_matrix(x, 32, GATHERS=True)


@triton.jit
def copy_rows(x, WIDTH: tl.constexpr):
    rows = tl.arange(0, 16)[:, None]
    columns = tl.arange(0, WIDTH)[None, :]
    sources = x + tl.load(x + rows).to(tl.int64) * WIDTH + columns
    tl.store(x + rows * WIDTH + columns, tl.load(sources))


@triton.jit
def gather_of_rows(x):
    copy_rows(x, 64)


@triton.jit
def gather_of_pairs(x):
    copy_rows(x, 2)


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
def load_under_a_scattered_mask(x):
    tile = x + tl.arange(0, 64)
    tl.store(tile, tl.load(tile + 64, mask=tl.load(tile) > 0, other=0))


@triton.jit
def load_under_a_mixed_mask(x):
    lanes = tl.arange(0, 64)
    tl.store(x + lanes, tl.load(x + 64 + lanes, mask=(lanes < 9) & (tl.load(x + lanes) > 0)))


@triton.jit
def gather_under_a_scattered_mask(x):
    tile = x + tl.arange(0, 64)
    indices = tl.load(tile)
    tl.store(tile, tl.load(x + indices, mask=indices >= 0, other=0))


@triton.jit
def gather_under_a_range(x):
    lanes = tl.arange(0, 64)
    tl.store(x + lanes, tl.load(x + tl.load(x + lanes), mask=lanes < tl.load(x + 64), other=0))


@triton.jit
def scattered_or(x):
    tl.atomic_or(x + tl.load(x + tl.arange(0, 64)), 1)


@triton.jit
def scattered_sum(x):
    tl.atomic_add(x + tl.load(x + tl.arange(0, 64)), 1)


@triton.jit
def one_lock_on_a_branch(x):
    if tl.load(x) < 0:
        tl.atomic_or(x + tl.arange(0, 64), 1)


@triton.jit
def counts_programs(x):
    tl.atomic_add(x, 1)


@triton.jit
def rows_in_int32(x, stride):
    tl.store(x + tl.program_id(0) * stride, 0)


@triton.jit
def rows_in_int64(x, stride):
    tl.store(x + tl.program_id(0).to(tl.int64) * stride, 0)


@triton.jit
def widened_too_late(x, stride):
    tl.store(x + (tl.program_id(0) * stride).to(tl.int64), 0)


@triton.jit
def narrowed(x, stride):
    tl.store(x + (tl.program_id(0).to(tl.int64) * stride).to(tl.int32), 0)


@triton.jit
def rows_in_a_loop(x, stride):
    for row in range(tl.num_programs(0)):
        tl.store(x + row * stride, 0)


@triton.jit
def rows_by_a_running_sum(x, stride):
    offset = 0
    for _ in range(tl.num_programs(0)):
        tl.store(x + offset, 0)
        offset += stride


@triton.jit
def rows_by_a_counter(x, stride):
    row = 0
    for index in range(tl.num_programs(0) // 2):
        tl.store(x + row * stride, 0)
        row += (tl.load(x + index) > 0).to(tl.int32)


@triton.jit
def rows_by_a_faster_counter(x, stride):
    row = 0
    for index in range(tl.num_programs(0) // 2):
        tl.store(x + row * stride, 0)
        if tl.load(x + index) > 0:
            row += 3


@triton.jit
def rows_by_a_moving_pointer(x, stride):
    for _ in range(tl.num_programs(0)):
        tl.store(x, 0)
        x += stride


@triton.jit
def rows_in_a_while_loop(x, stride):
    offset = 0
    while tl.load(x + offset) > 0:
        offset += stride
    tl.store(x + offset, 0)


@triton.jit
def rows_from_one_branch(x, stride):
    if tl.load(x) < 0:
        return
    row = 0
    if tl.load(x + 1) > 0:
        tl.store(x, 1)
        row = tl.program_id(0)
    tl.store(x + row * stride, 0)


@triton.jit
def rows_by_a_reduction(x, stride):
    row = tl.sum(tl.load(x + tl.arange(0, 64)) & 255)
    tl.store(x + row * stride, 0)


@triton.jit
def blocks_from_a_table(block_table):
    tl.store(block_table + tl.load(block_table) * (128 * 1024), 0)


@triton.jit
def slot_stored_from_int32(block_table):
    tl.store(block_table, tl.load(block_table) * 1024)


@triton.jit
def requests_from_a_table(idx_mapping):
    tl.store(idx_mapping + tl.load(idx_mapping) * (128 * 1024), 0)


@triton.jit
def unlisted_table(x):
    tl.store(x + tl.load(x) * 2, 0)


@triton.jit
def hash_that_wraps(x):
    tl.store(x, (tl.load(x) * 0x1B873593).to(tl.float32).to(tl.int32, bitcast=True))


@triton.jit
def breaks_on_a_flag(x, stride, FLAG: tl.constexpr = False):
    if FLAG:
        rows_in_int32(x, stride)
    else:
        rows_in_int64(x, stride)


# The last of these rows starts at 2**31.
ROWS, STRIDE = 2**13 + 1, 2**18


def failures_of(kernel, programs=1, *arguments, **options):
    with launches.intercepted() as made:
        kernel[(programs,)](step.tensor(torch.int32, 1), *arguments, **options)
    (row,) = check.check(made).values()
    return row.failures


def run_compiled(kernel, values):
    """Runs the compiler's last IR on the host, where a read outside the tensor raises."""
    x = torch.tensor(values, dtype=torch.int32)
    work.measure(lambda: kernel[(1,)](x))
    return x.tolist()


if __name__ == "__main__":
    kernels = [each for each in globals().values() if isinstance(each, triton.JITFunction)]
    breaks_on_a_flag.fn.__module__ = "vllm_ascend.example"  # Traces are read for our names only.
    with launches.intercepted() as made:
        for kernel in kernels:
            if "stride" in kernel.arg_names:
                kernel[(ROWS,)](step.tensor(torch.int32, 1), STRIDE)
            elif kernel not in (clamp, copy_rows, square_matrix):
                kernel[(1,)](step.tensor(torch.int32, 1))
    rows = check.check(made, Path(sys.argv[1]))
    failures = {name.rpartition(".")[2]: row.failures for name, row in rows.items()} | {
        "one_row_fewer": failures_of(rows_in_int32, ROWS - 1, STRIDE),
        "too_many_unfolded": failures_of(counts_programs, 65_536),
        "as_many_folded": failures_of(half_full, 65_536),
        "unknown_keyword": failures_of(half_full, launch_pdl=False),
        "respelled_argmax": failures_of(Respelled(argmax)),
        "respelled_max_with_index": failures_of(Respelled(max_with_index)),
    }
    results = {
        "unsigned_shift": run_compiled(unsigned_shift, [-8] * 64),
        "division": run_compiled(division, list(range(2**31 - 64, 2**31))),
        "masked_scalar": run_compiled(masked_scalar, [-5]),
        "gather_under_a_range": run_compiled(gather_under_a_range, [64, 0] + [999] * 62 + [2]),
    }
    print(json.dumps([failures, results]))
