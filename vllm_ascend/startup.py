"""Brings up the device. vLLM imports this once it has chosen the Ascend platform."""

import os
import sys

from vllm_ascend import patches, software_chip
from vllm_ascend.compatibility import refusal
from vllm_ascend.device import runtime


def extend_vllm() -> None:
    from vllm_ascend import models, quantization
    from vllm_ascend.attention import cache_dtype

    patches.apply(*patches.EVERYWHERE)
    cache_dtype.register()
    quantization.register()
    models.register()


if software_chip():
    from vllm_ascend import sim

    sim.install(software_chip())
    # Tests may let its attention take fp32, to compare exactly. A card's would reject that.
    runtime.attention_dtypes = sim.ops.attention.attention_dtypes
else:
    runtime.load_torch_npu()
    patches.apply(*patches.ON_CARD)
# This gives piecewise graphs without torch.compile, whose Inductor has no code for this device.
os.environ.setdefault("VLLM_USE_BREAKABLE_CUDAGRAPH", "1")

if not refusal():
    from vllm_ascend.platform import AscendPlatform
else:
    from vllm.platforms.interface import Platform, PlatformEnum

    class AscendPlatform(Platform):  # type: ignore[no-redef]
        """Under an unfit vLLM, `vllm --version`, `--help` and the clients still work."""

        _enum = PlatformEnum.OOT
        device_type = "npu"

        @classmethod
        def pre_register_and_update(cls, parser: object = None) -> None:
            if parser is None:  # vLLM is about to configure an engine.
                sys.exit(refusal())
