"""Brings the plugin up in a new process. Probes can be imported only after that."""

import pkgutil
from typing import Any

import vllm_ascend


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
    patches.apply(*patches.IN_WORKER)
    current_platform.register_triton_kernel_overrides()
    free, total = (size / 2**30 for size in torch.npu.mem_get_info())
    kind = ", software NPU" if vllm_ascend.software_chip() else ""
    return {
        "Chip": f"{chip.name} ({torch.npu.get_device_name(0)}{kind})",
        "Visible devices": str(torch.npu.device_count()),
        "Device 0": f"{runtime.vector_cores()} vector cores, {free:.1f} of {total:.1f} GiB free",
    }


def run_on_device(index: int, function: str, *args: Any) -> None:
    """The target of a new process. `function` is "module:name", to be imported in time."""
    start_device(index)
    pkgutil.resolve_name(function)(*args)
