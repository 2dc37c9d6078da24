"""triton-ascend builds its launcher against torch and the wheel, and launches kernels with it."""

import os
import tempfile
from pathlib import Path
from unittest import mock

import torch
import triton
import triton.language as tl

from tools.contract import vendor
from tools.contract.interface import Verdicts
from vllm_ascend import patches

LAUNCH = "aclrtLaunchKernelWithHostArgs"


@triton.jit
def _mark(flags):
    tl.store(flags + tl.program_id(0), 1)


@triton.jit
def _mark_under_a_lock(flags):
    """Its launcher asks the kernel's host library for the lock's size, and torch_npu for room."""
    tl.atomic_or(flags + tl.arange(0, 8), 1)


def _needs_cxx20() -> str | None:
    from triton.backends.ascend.driver import NPUUtils

    with tempfile.TemporaryDirectory() as folder:
        impatient = Path(folder, "c++")
        impatient.write_text('#!/bin/sh\nexec c++ -Wfatal-errors "$@"\n')
        impatient.chmod(0o755)
        with mock.patch.dict(os.environ, CC=str(impatient)):
            try:
                NPUUtils()
            except RuntimeError as error:
                return None if "C++20" in str(error) else str(error)[:2000]
    return "it builds, so remove launcher_cxx20.py"


def _launches(kernel: triton.JITFunction, programs: int, expected: int) -> str | None:
    flags = torch.empty(8, dtype=torch.int32, device="npu")
    vendor.take_cann_calls()
    kernel[(programs,)](flags)
    count = vendor.take_cann_calls().count(LAUNCH)
    return None if count == expected else f"CANN saw {count} launches, not {expected}"


def _refuses_unknown_keywords() -> str | None:
    try:
        _mark[(1,)](torch.empty(8, dtype=torch.int32, device="npu"), launch_pdl=False)
    except KeyError:
        return None
    return "it takes launch_pdl, which the software NPU refuses"


def builds() -> Verdicts:
    yield "as C++17", _needs_cxx20()
    patches.apply(*patches.ON_CARD)
    yield "with our patch", _launches(_mark, programs=8, expected=1)
    yield "a lock", _launches(_mark_under_a_lock, programs=2, expected=1)
    yield "an empty grid", _launches(_mark, programs=0, expected=0)
    yield "an unknown keyword", _refuses_unknown_keywords()
