"""Run as a module, this prints as JSON the work of kernels whose work is known, and of ours."""

import json

from tools.kernel_check import toolchain

toolchain.activate()  # Must precede every import of Triton.

import torch  # noqa: E402
import triton  # noqa: E402
import triton.language as tl  # noqa: E402

from tools.kernel_check import verification_work, work  # noqa: E402
from vllm_ascend.kernels.runner import overrides, verification  # noqa: E402

TILE = 1024


@triton.jit
def every_eighth_works(x, TILE: tl.constexpr):
    if tl.program_id(0) % 8 == 0:
        tile = x + tl.program_id(0) * TILE + tl.arange(0, TILE)
        tl.store(tile, tl.load(tile) + 1.0)


@triton.jit
def squares(x, num_tiles, TIMES: tl.constexpr, TILE: tl.constexpr):
    for index in range(tl.program_id(0), num_tiles, tl.num_programs(0)):
        tile = x + index * TILE + tl.arange(0, TILE)
        values = tl.load(tile)
        for _ in tl.static_range(TIMES):
            values *= values
        tl.store(tile, values)


def uneven(at_best):
    x = torch.zeros(160, TILE)

    def launch_twice():
        every_eighth_works[(160,)](x, TILE)
        every_eighth_works[(160,)](x, TILE)

    done, _ = work.measure(launch_twice, at_best)
    return {
        "sum": x.sum().item() / TILE,
        "total": done.total("elements") / TILE,
        "busiest": done.busiest("elements") / TILE,
        "cores": done.cores_used(),
    }


def times(squarings):
    done, _ = work.measure(lambda: squares[(40,)](torch.ones(130, TILE), 130, squarings, TILE))
    return done.time_as_run(), done.time_as_written()


def spread(name):
    sampling = verification_work.SAMPLING[name]
    done = verification_work.measure_batch(verification.rejection_sample, sampling, [3])
    return done.cores_used(), done.busiest("elements") / verification_work.VOCAB


if __name__ == "__main__":
    overrides.register()
    results = {
        "folded": uneven(at_best=False),
        "at best": uneven(at_best=True),
        "bound by transfers": times(1),
        "bound by arithmetic": times(20),
        "top-k 20": spread("top-k 20"),
        "temperature alone": spread("temperature alone"),
    }
    print(json.dumps(results))
