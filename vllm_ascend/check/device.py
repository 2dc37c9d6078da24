"""Runs the probes on the present device, and carries on past one that kills its process."""

from collections.abc import Iterator
from typing import Any

import vllm_ascend
from vllm_ascend.check.isolation import Stopped, isolated
from vllm_ascend.check.report import Finding, Report

START = "The device starts"


def start_device(index: int = 0) -> dict[str, str]:
    """Brings the plugin up as a worker does, and returns facts for the report."""
    import torch
    from vllm.platforms import current_platform
    from vllm.plugins import load_general_plugins

    from vllm_ascend import patches
    from vllm_ascend.device import runtime

    if current_platform.device_type != "npu":
        raise RuntimeError("vLLM did not load the plugin. If VLLM_PLUGINS is set, add ascend.")
    chip = runtime.current_chip()
    torch.npu.set_device(index)
    load_general_plugins()
    patches.apply_in_worker()
    current_platform.register_triton_kernel_overrides()
    free, total = (size / 2**30 for size in torch.npu.mem_get_info())
    kind = ", software NPU" if vllm_ascend.software_chip() else ""
    return {
        "Chip": f"{chip.name} ({torch.npu.get_device_name(0)}{kind})",
        "Visible devices": str(torch.npu.device_count()),
        "Device 0": f"{runtime.vector_cores()} vector cores, {free:.1f} of {total:.1f} GiB free",
    }


def join_exchange(store: str) -> None:
    """The second rank of the HCCL probe."""
    start_device(1)
    from vllm_ascend.check.probes.collectives import exchange

    for result, _ in exchange(1, 2, store):
        result.cpu()


def _run_probes(only: str, done: int) -> Iterator[Any]:
    facts = start_device()
    from vllm_ascend.check import probes

    names = [name for name in probes.PROBES if only.lower() in name.lower()]
    yield facts, names
    for name in names[done:]:
        yield (finding := probes.run(name))
        if finding.status == "FAIL" and not probes.device_recovered():
            return


def examine(report: Report, only: str, timeout: float) -> None:
    from tqdm import tqdm  # vLLM's, so it may be missing until the installation has passed.

    found: list[Finding] = []
    names = [START]
    with tqdm(desc=START, total=1, leave=False, disable=None, unit="check") as progress:
        while len(found) < len(names):
            results = isolated(_run_probes, only, len(found), timeout=timeout)
            try:
                facts, names = next(results)
            except Stopped as stop:
                found.append(Finding("FAIL", START, str(stop)))
                break
            report.facts.update(facts)
            progress.total = len(names)
            try:
                for name in names[len(found) :]:
                    progress.set_description(name)
                    if (finding := next(results, None)) is None:
                        break
                    found.append(finding)
                    progress.update()
            except Stopped as stop:
                found.append(Finding("FAIL", name, str(stop)))
                progress.update()
            finally:
                results.close()
    report.findings += found or [Finding("FAIL", f"No check's name holds {only!r}", "Drop --only.")]
