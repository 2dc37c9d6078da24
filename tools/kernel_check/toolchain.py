"""Huawei's compiler, in a folder of its own: triton-ascend and stock Triton share a name."""

import os
import platform
import shlex
import shutil
import subprocess
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

from filelock import FileLock

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / "build"
VERSIONS = dict(
    word.split("=")
    for word in shlex.split((ROOT / "docker/versions.env").read_text(), comments=True)
)
FOLDER = BUILD / "kernel-compiler"
STAMP = FOLDER / "packages.txt"
PACKAGES = (f"triton-ascend=={VERSIONS['TRITON_ASCEND']}", "pybind11==3.1.0")
# Each chip's name in CANN, and its AI cores.
CHIPS = {"A2": ("Ascend910B3", 20), "A3": ("Ascend910_9382", 24)}
STAND_INS = Path(__file__).with_name("stand_ins")
_CANN_HOME = FOLDER / "cann"


def unpack(folder: Path, *packages: str) -> None:
    """Install wheels into `folder`, without their dependencies."""
    install = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--no-deps"]
    subprocess.run(
        [*install, "--python", sys.executable, "--target", folder, *packages], check=True
    )


def lay_out_cann(home: Path) -> None:
    """The folders by which triton-ascend knows CANN, and the version that picks its options."""
    toolkit = home / f"{platform.machine()}-linux"
    for folder in (home / "opp", home / "runtime", home / "compiler", toolkit):
        folder.mkdir(parents=True, exist_ok=True)
    (toolkit / "ascend_toolkit_install.info").write_text(f"version={VERSIONS['CANN']}\n")


def fetch() -> None:
    wanted = "\n".join([*PACKAGES, VERSIONS["CANN"]])
    BUILD.mkdir(exist_ok=True)
    with FileLock(FOLDER.with_suffix(".lock")):  # Two tests may come here at once.
        if not STAMP.exists() or STAMP.read_text() != wanted:
            shutil.rmtree(FOLDER, ignore_errors=True)
            unpack(FOLDER, *PACKAGES)
            lay_out_cann(_CANN_HOME)
            STAMP.write_text(wanted)


def activate() -> None:
    """Make `import triton` mean triton-ascend in this process, with no card behind it."""
    if "triton" in sys.modules:
        raise RuntimeError("another Triton is already imported")
    fetch()
    sys.path.insert(0, str(FOLDER))
    os.environ["PATH"] = os.pathsep.join([str(STAND_INS), os.environ["PATH"]])
    os.environ["ASCEND_HOME_PATH"] = str(_CANN_HOME)
    # The software NPU is a backend of stock Triton, so it and the plugin's platform stay out.
    os.environ.pop("VLLM_ASCEND_SIM", None)
    os.environ["VLLM_PLUGINS"] = ""
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "CRITICAL")
    warnings.simplefilter("ignore")  # Chiefly that CANN is absent, which is the point.

    from triton.backends.compiler import GPUTarget
    from triton.runtime import driver

    # Importing vLLM and binding arguments ask the driver only this, and any chip will do.
    target = GPUTarget("npu", CHIPS["A2"][0], 0)
    driver.set_active(SimpleNamespace(get_current_target=lambda: target))


def transform(ir: str, *options: str) -> str:
    """Run Triton IR through some of the compiler's passes."""
    command = [FOLDER / "triton/_C/triton-opt", "--mlir-disable-threading", *options]
    return subprocess.run(command, input=ir, capture_output=True, text=True, check=True).stdout
