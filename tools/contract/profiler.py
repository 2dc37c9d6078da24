"""The worker's profiler over the wheel, which only prints its errors. So its output is judged."""

import contextlib
import ctypes
import io
import json
import subprocess
import tempfile
from pathlib import Path

import torch

from tools.contract import vendor
from tools.contract.interface import Verdicts

# The empty CANN returns no configuration, so the wheel skips aclprofStart.
STEPS = ["aclprofInit", "aclprofCreateConfig", "aclprofStop", "aclprofFinalize"]
OPTIONS = {"record_shapes": True, "profile_memory": True, "with_stack": False, "with_flops": True}


def _load_library(library: Path) -> None:
    """Builds and loads a library that only the wheel's profiler opens, over the empty CANN."""
    link = ["-Wl,--no-as-needed", vendor.CANN / "libascendcl.so", f"-Wl,-soname,{library.name}"]
    subprocess.run(["c++", "-shared", *link, "-o", library], check=True)
    ctypes.CDLL(str(library))


def _profile(folder: Path, **options: object) -> None:
    """Drives the profiler as vLLM's worker does."""
    from vllm.config import ProfilerConfig

    from vllm_ascend.worker.profiler import NpuProfiler

    config = ProfilerConfig(profiler="torch", torch_profiler_dir=str(folder), **options)
    profiler = NpuProfiler(config, local_rank=0)
    profiler.set_output_name("named")
    profiler.set_profiler_kwargs(OPTIONS)
    profiler.start()
    for step in range(5):
        profiler.step()
        with profiler.annotate_context_manager(f"engine_step_{step}"):
            torch.ones(4, device="npu")
    profiler.stop()


def _faults(folder: Path, steps: list[int], **options: object) -> str | None:
    vendor.take_cann_calls()
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        _profile(folder, **options)
    for line in printed.getvalue().splitlines():
        if "failed. Exception" in line or "reset it" in line or "Failed to" in line:
            return line
    calls = [call for call in dict.fromkeys(vendor.take_cann_calls()) if call in STEPS]
    if calls != STEPS:
        return f"CANN saw {calls}"
    (trace,) = folder.glob("named_*_ascend_pt")
    config = json.loads(next(trace.glob("profiler_info*.json")).read_text())["config"]
    if not OPTIONS.items() <= config["common_config"].items():
        return f"it ran with {config}"
    ranges = (trace / "FRAMEWORK/torch.op_range").read_bytes()
    recorded = [step for step in range(5) if f"engine_step_{step}".encode() in ranges]
    return None if recorded == steps else f"it recorded steps {recorded}, not {steps}"


def records() -> Verdicts:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        _load_library(folder / "libmsprofiler.so")
        _load_library(folder / "libascend_hal.so")
        yield "start to stop", _faults(folder / "whole", [0, 1, 2, 3, 4])
        schedule = {"wait_iterations": 1, "warmup_iterations": 1, "active_iterations": 2}
        yield "on a schedule", _faults(folder / "scheduled", [1, 2], **schedule)
