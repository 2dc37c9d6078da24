"""Versions, and the usual mistakes. It imports none of what it judges."""

import importlib.metadata
import importlib.util
import os
import platform
import re
import subprocess
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path

import vllm_ascend
from vllm_ascend.cli.check.report import Finding
from vllm_ascend.compatibility import TESTED, refusal
from vllm_ascend.kernels import compiler
from vllm_ascend.patches import launcher_cxx20

NEEDED = {"vllm": TESTED, "torch": "2.14.0", "torch_npu": "2.14.0"}
PACKAGES = ("vllm-ascend-spec", *NEEDED, "triton-ascend", "triton", "flash-attn-npu")
SETTINGS = (
    "ASCEND_RT_VISIBLE_DEVICES",
    "ASCEND_LAUNCH_BLOCKING",
    "HCCL_BUFFSIZE",
    "HCCL_OP_EXPANSION_MODE",
    "PYTORCH_NPU_ALLOC_CONF",
    "TASK_QUEUE_ENABLE",
    "VLLM_ASCEND_SIM",
)
DRIVER = Path("/usr/local/Ascend/driver")
INSTALL = "Run docker/install.sh, or follow docs/install.md."


def _installed(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _folder_of(module: str) -> Path | None:
    spec = importlib.util.find_spec(module)
    return Path(spec.origin).parent if spec and spec.origin else None


def _version_in(files: Iterable[Path]) -> str:
    text = "\n".join(file.read_text(errors="replace") for file in files if os.access(file, os.R_OK))
    found = re.search(r"^version=(\S+)", text, re.MULTILINE | re.IGNORECASE)
    return found[1] if found else "not found"


def versions() -> dict[str, str]:
    cann = os.environ.get("ASCEND_HOME_PATH")
    return {
        "System": f"{platform.platform()}, Python {platform.python_version()}",
        "Driver": _version_in([DRIVER / "version.info"]),
        "CANN": _version_in(Path(cann).glob("*/ascend_toolkit_install.info") if cann else []),
        **{package: _installed(package) or "not installed" for package in PACKAGES},
        **{name: os.environ[name] for name in SETTINGS if name in os.environ},
    }


def mistakes() -> Iterator[Finding]:
    if official := _installed("vllm-ascend"):
        # Its files replace ours, so nothing more of this package can be trusted.
        yield Finding(
            "FAIL",
            f"The official vllm-ascend {official} is installed too",
            "Both own the vllm_ascend package. Run `pip uninstall vllm-ascend vllm-ascend-spec`, "
            "then install one of them.",
        )
        return
    checks = [_wrong_release("vllm"), _wrong_release("torch"), _device_ids(), _graph_settings()]
    if not vllm_ascend.software_chip():
        checks += [_driver(), _cann(), _cuda_torch(), _wrong_release("torch_npu")]
        checks += [_triton(), _launcher()]
    for check in checks:
        for problem, fix in check:
            yield Finding("FAIL", problem, fix)


Mistakes = Iterator[tuple[str, str]]  # What is wrong, and its fix.


def _wrong_release(package: str) -> Mistakes:
    found = _installed(package)
    needed = NEEDED[package]
    if found is None:
        yield f"{package} is not installed", INSTALL
    elif package == "vllm":
        if sentence := refusal():
            yield f"vllm is {found}", f"{sentence}\n{INSTALL}"
    elif not re.fullmatch(rf"{re.escape(needed)}(\.post\d+)?(\+.*)?", found):
        yield f"{package} is {found}, and the plugin needs {needed}", INSTALL


def _device_ids() -> Mistakes:
    text = os.environ.get("ASCEND_RT_VISIBLE_DEVICES")
    if text is None:
        return
    ids = re.findall(r"[0-9]+", text)
    ascending = ",".join(map(str, sorted(set(map(int, ids)))))
    if not ids or text != ascending:
        yield (
            f"ASCEND_RT_VISIBLE_DEVICES is {text!r}",
            "CANN reads only ascending ids, with commas and no spaces. "
            f"Run `export ASCEND_RT_VISIBLE_DEVICES={ascending or 0}`.",
        )


def _graph_settings() -> Mistakes:
    for name, value in (("TASK_QUEUE_ENABLE", "2"), ("ASCEND_LAUNCH_BLOCKING", "1")):
        if os.environ.get(name) == value:
            yield f"{name}={value} rules out ACL graphs", f"Run `unset {name}`."


def _driver() -> Mistakes:
    node = vllm_ascend.DRIVER_NODE
    if not node.exists():
        yield (
            f"No Ascend card: {node} does not exist",
            "Install the driver, or give the container its --device options (docs/install.md).\n"
            "To check the software NPU instead, run `VLLM_ASCEND_SIM=a2 vllm-ascend check`.",
        )
    elif not os.access(node, os.R_OK | os.W_OK):
        yield f"This user cannot open {node}", "Join the group that owns it, and log in again."


def _cann() -> Mistakes:
    folders = os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)
    loadable = any(os.path.exists(f"{folder}/libhccl.so") for folder in folders)
    if not (loadable and os.environ.get("ASCEND_HOME_PATH")):
        yield (
            "CANN's environment is not set",
            "Run `source /usr/local/Ascend/ascend-toolkit/set_env.sh`, or the set_env.sh of "
            "wherever CANN is installed.",
        )


def _cuda_torch() -> Mistakes:
    folder = _folder_of("torch")
    if folder and (folder / "lib/libtorch_cuda.so").exists():
        yield (
            "torch is a CUDA build",
            f"torch_npu aborts beside it. Install torch=={NEEDED['torch']}+cpu from PyTorch's "
            "CPU index, as docker/install.sh does.",
        )


def _triton() -> Mistakes:
    fix = "Run `pip uninstall triton triton-ascend`, then install triton-ascend with --no-deps."
    folder = _folder_of("triton")
    if not folder or not _installed("triton-ascend"):
        yield "triton-ascend is not installed", fix
        return
    if too_old := compiler.refusal():
        yield too_old, INSTALL
    # Both may be listed and all be well: triton-ascend writes over a stock Triton.
    for file in importlib.metadata.files("triton-ascend") or []:
        path = folder.parent / file
        overwritten = file.size and (not path.exists() or path.stat().st_size != file.size)
        if file.parts[0] == "triton" and overwritten:
            yield f"Stock Triton has replaced triton-ascend's {file}", fix
            return


def _launcher() -> Mistakes:
    """Compiles the headers that triton-ascend's launcher starts with, as a worker will."""
    torch = _folder_of("torch")
    if torch is None:
        return
    environment = launcher_cxx20.environment()
    folders = [f"-I{torch}/include", f"-I{sysconfig.get_path('include')}"]
    command = [environment["CC"], "-std=c++17", "-fsyntax-only", "-Wfatal-errors", *folders]
    problem = "triton-ascend cannot build its launchers, so no kernel would start"
    try:
        subprocess.run(
            [*command, "-xc++", "-"],
            input="#include <Python.h>\n#include <ATen/ATen.h>\n",
            env=os.environ | environment,
            capture_output=True,
            errors="replace",
            check=True,
        )
    except OSError as error:
        yield problem, f"{error}\nReinstall the plugin, on a file system that lets programs run."
    except subprocess.CalledProcessError as error:
        lines = error.stderr.strip().splitlines() or [f"Status {error.returncode}"]
        said = next((line for line in lines if "error" in line), lines[-1])
        fix = (
            "Install Python's headers, as with `apt install python3-dev`."
            if "Python.h" in said
            else "torch's headers need C++20. Install g++ 11 or later, and unset CC."
        )
        yield problem, f"{environment[launcher_cxx20.WRAPPED]}: {said}\n{fix}"
