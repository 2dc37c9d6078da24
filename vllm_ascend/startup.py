"""Brings up the device. vLLM imports this once it has chosen the Ascend platform."""

import importlib
import importlib.metadata
import os

from vllm_ascend import patches, software_chip
from vllm_ascend.device import runtime

VLLM_VERSION = "0.36.0"


def check_vllm_version(installed: str) -> None:
    if installed.partition("+")[0] != VLLM_VERSION:
        raise RuntimeError(
            f"vllm-ascend-spec needs vLLM {VLLM_VERSION}, but {installed} is installed. "
            f"Install vllm=={VLLM_VERSION}."
        )


def extend_vllm() -> None:
    from vllm_ascend import models, quantization, spec_decode

    patches.apply()
    quantization.register()
    spec_decode.register_drafts()
    models.register_families()


check_vllm_version(importlib.metadata.version("vllm"))
if software_chip():
    importlib.import_module("vllm_ascend.sim").install(software_chip())
else:
    runtime.load_torch_npu()
    patches.apply_on_card()
# Piecewise graphs without torch.compile, whose Inductor has no code for this device.
os.environ.setdefault("VLLM_USE_BREAKABLE_CUDAGRAPH", "1")

from vllm_ascend.platform import AscendPlatform  # noqa: E402, F401
