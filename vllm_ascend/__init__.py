"""vLLM's entry points to the Ascend plugin."""

import os
from pathlib import Path

DRIVER_NODE = Path("/dev/davinci_manager")


def software_chip() -> str:
    return os.environ.get("VLLM_ASCEND_SIM", "").strip().lower()


def register_platform() -> str | None:
    """vLLM reduces an exception raised here to a warning, so start-up waits for the import."""
    if software_chip() or DRIVER_NODE.exists():
        return "vllm_ascend.startup.AscendPlatform"
    return None


def is_active() -> bool:
    from vllm.platforms import current_platform

    return type(current_platform).__module__ == "vllm_ascend.platform"


def register_plugin() -> None:
    if is_active():
        from vllm_ascend.startup import extend_vllm

        extend_vllm()
