"""triton-ascend generates a launcher, builds it against torch and the wheel, and runs it."""

import os
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch

from tools.contract import vendor
from tools.contract.interface import Verdicts
from vllm_ascend import patches

SIGNATURE = {0: "*bf16", 1: "*i64", 2: "i32", 3: "fp32"}
METADATA = SimpleNamespace(
    debug=False,
    shared=1,
    mix_mode="aiv",
    parallel_mode="simd",
    compile_on_910_95=False,
    force_simt_only=False,
    workspace_size=64,  # These two add the launcher's calls to torch's and the wheel's allocators.
    lock_num=1,
)


def _lay_out_cann(home: Path) -> None:
    (home / "include/runtime/runtime").mkdir(parents=True)
    (home / "include/runtime/runtime/rt.h").symlink_to(Path(__file__).with_name("rt.h"))
    for name in ("acl", "profiling"):
        headers = vendor.WHEEL / "torch_npu/include/third_party/acl/inc" / name
        (home / "include" / name).symlink_to(headers)
    (home / "lib64").mkdir()
    (home / "lib64/libascendcl.so").symlink_to(vendor.CANN / "libascendcl.so")
    (home / "lib64/libruntime.so").write_text("INPUT(-lascendcl)")  # A linker script.


def _launch(cache: Path) -> str | None:
    from triton.backends.ascend.driver import NPULauncher

    os.environ["TRITON_CACHE_DIR"] = str(cache)
    try:
        launcher = NPULauncher(SimpleNamespace(signature=SIGNATURE), METADATA)
    except (RuntimeError, ImportError, subprocess.CalledProcessError) as error:
        return str(error)[:2000]
    rows = torch.empty(8, dtype=torch.bfloat16, device="npu")
    stream = torch.npu.current_stream().npu_stream
    launcher(2, 1, 1, stream, 0, {"kernel_name": "kernel"}, None, None, None, rows, rows, 8, 1.0)
    return None if "rtKernelLaunch" in vendor.take_cann_calls() else "it launched nothing"


def builds() -> Verdicts:
    from triton.backends.ascend import driver

    # A precompiled header only saves time over many launchers.
    driver._precompile_npu_ext = lambda header: None
    with tempfile.TemporaryDirectory() as name:
        home = Path(name)
        _lay_out_cann(home)
        os.environ["ASCEND_HOME_PATH"] = name
        impatient = home / "c++"
        impatient.write_text('#!/bin/sh\nexec c++ -Wfatal-errors "$@"\n')
        impatient.chmod(0o755)
        os.environ["CC"] = str(impatient)
        fault = _launch(home / "cache")
        needed = fault is not None and "C++20" in fault
        yield "as C++17", None if needed else fault or "it builds, so remove launcher_cxx20.py"
        patches.apply(*patches.ON_CARD)
        yield "with our patch", _launch(home / "cache")
