"""Huawei's compiler, in a folder of its own: triton-ascend and stock Triton share a name."""

import functools
import os
import subprocess
import sys
import warnings
from pathlib import Path

BUILD = Path(__file__).resolve().parents[2] / "build"
FOLDER = BUILD / "kernel-compiler"
PACKAGES = ("triton-ascend==3.2.0", "ascendnpu-ir==1.2.0", "pybind11==3.1.0")
ADAPTER = FOLDER / "triton" / "backends" / "ascend" / "triton-adapter-opt"
BISHENGIR = FOLDER / "ascendnpuir" / "bin" / "bishengir-compile"


def unpack(folder: Path, *packages: str) -> None:
    """Install wheels into `folder`, without their dependencies."""
    install = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--no-deps"]
    subprocess.run(
        [*install, "--python", sys.executable, "--target", folder, *packages], check=True
    )


def fetch() -> None:
    stamp, wanted = FOLDER / "packages.txt", "\n".join(PACKAGES)
    if not stamp.exists() or stamp.read_text() != wanted:
        unpack(FOLDER, *PACKAGES)
        stamp.write_text(wanted)


def activate() -> None:
    """Make `import triton` mean triton-ascend in this process, shimmed as it is on a card."""
    if "triton" in sys.modules:
        raise RuntimeError("another Triton is already imported")
    fetch()
    sys.path.insert(0, str(FOLDER))
    # The software NPU is a backend of stock Triton, so it and the plugin's platform stay out.
    os.environ.pop("VLLM_ASCEND_SIM", None)
    os.environ["VLLM_PLUGINS"] = ""
    # With no driver, vLLM keeps Triton only if it believes that the devices are hidden for now.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "CRITICAL")
    warnings.simplefilter("ignore")  # Chiefly that CANN is absent, which is the point.

    from vllm_ascend.patches import triton_ascend

    triton_ascend.apply()
    # An autotuned kernel asks the driver for a timer as its module is imported. None is run here.
    triton = sys.modules["triton"]
    triton.autotune = functools.partial(triton.autotune, do_bench=NotImplemented)
