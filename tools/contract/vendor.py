"""Fetches the torch_npu wheel, and builds the empty CANN that lets it load without a card."""

import ctypes
import functools
import hashlib
import os
import re
import subprocess
import sys
from pathlib import Path

from tools.kernel_check.toolchain import BUILD, CHIPS, ROOT, VERSIONS, unpack

WHEEL = BUILD / "contract" / "wheel"
CANN = BUILD / "contract" / "cann"
SOURCE = Path(__file__).with_name("cann.cpp")
# The wheel links or opens these by name. All of them lead to libascendcl.
LIBRARIES = [
    "hccl",
    "acl_op_compiler",
    "ge_runner",
    "graph",
    "acl_tdt_channel",
    "atb",
    "opapi",
    "nnopbase",
]
LINKED = "acl|rt[A-Z]|Msprof|Hccl|_ZN3atb"  # How the names of CANN's symbols begin.
ALLOCATOR_KEYS = "_ZN3c1016CachingAllocator26AcceleratorAllocatorConfig14getMutableKeysB5cxx11Ev"


def prepare() -> None:
    package = f"torch_npu=={VERSIONS['TORCH_NPU']}"
    recipe = SOURCE.read_text() + Path(__file__).read_text() + package + sys.version
    stamp = CANN / "stamp"
    wanted = hashlib.sha256(recipe.encode()).hexdigest()
    if not stamp.exists() or stamp.read_text() != wanted:
        unpack(WHEEL, package)
        _build_cann()
        stamp.write_text(wanted)


def wanted_symbols(libraries: list[Path], caller: Path, linked: str = LINKED) -> set[str]:
    """What `libraries` link against, and what `caller` looks up by name while it runs."""
    undefined = subprocess.check_output(["nm", "-D", "-u", *libraries], text=True)
    names = set(re.findall(rf" U ((?:{linked})\w*)", undefined))
    binary = caller.read_bytes()
    names |= {name.decode() for name in re.findall(rb"(?:[aA]cl|Hccl)[A-Za-z]\w+(?=\0)", binary)}
    return names | {f"{name}GetWorkspaceSize" for name in names if name.startswith("aclnn")}


def build_stubs(
    folder: Path, library: str, symbols: set[str], aliases: list[str], *inputs: str | Path
) -> None:
    """A library whose `symbols` only succeed, and empty `aliases` that lead to it."""
    lines = ["void note_call(const char *);"]
    for name in sorted(symbols):
        result = 8 if name.startswith("aclCreate") else 0  # A handle, or success.
        lines.append(f"long {name}() {{ note_call(__func__); return {result}; }}")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "generated.c").write_text("\n".join(lines))
    link = [os.environ.get("CXX", "c++"), "-shared", "-fPIC", "-Wl,--no-as-needed", "-L."]
    run = functools.partial(subprocess.run, cwd=folder, check=True)
    run([*link, *inputs, "-xc", "generated.c", "-o", f"lib{library}.so"])
    for name in aliases:
        run([*link, f"-l{library}", "-o", f"lib{name}.so"])


def _build_cann() -> None:
    libraries = list(WHEEL.glob("torch_npu/lib/*.so")) + list(WHEEL.glob("torch_npu/_C*.so"))
    wanted = wanted_symbols(libraries, WHEEL / "torch_npu/lib/libtorch_npu.so")
    written = set(re.findall(r"\b(acl\w+)\(", SOURCE.read_text()))
    build_stubs(CANN, "ascendcl", wanted - written, LIBRARIES, SOURCE)


def environment(chip: str) -> dict[str, str]:
    """For a process in which `torch_npu` is the real wheel, and the software NPU is absent."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("VLLM_ASCEND", "ASCEND"))}
    return inherited | {
        "PYTHONPATH": os.pathsep.join([str(ROOT), str(WHEEL)]),
        "LD_LIBRARY_PATH": str(CANN),
        "CONTRACT_SOC": CHIPS[chip.upper()][0],
        "CONTRACT_CANN": VERSIONS["CANN"],
        "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",  # load() has something to do first.
        "TASK_QUEUE_ENABLE": "0",  # So that a call has reached CANN when it returns.
        "TORCH_NPU_FALLBACK_CPU_DISABLE": "1",
        "CUDA_VISIBLE_DEVICES": "",  # Otherwise vLLM drops Triton, for want of a driver.
        "VLLM_LOGGING_LEVEL": "ERROR",
        "TQDM_DISABLE": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_NO_USAGE_STATS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
    }


@functools.cache
def _cann() -> ctypes.CDLL:
    library = ctypes.CDLL(str(CANN / "libascendcl.so"))
    library.take_calls.restype = ctypes.c_char_p
    return library


def load() -> None:
    """Imports the wheel. Beside a CUDA build of torch, it aborts on allocator keys already set."""
    import torch

    keys = ctypes.CDLL(str(Path(torch.__file__).parent / "lib/libc10.so"))[ALLOCATOR_KEYS]
    keys.restype = ctypes.POINTER(ctypes.c_char)
    _cann().hide_keys(keys())
    import torch_npu  # noqa: F401

    _cann().restore_keys(keys())  # PyTorch's own, such as expandable_segments, are among them.


def take_cann_calls() -> list[str]:
    """The CANN functions that the wheel has called since the last time."""
    return _cann().take_calls().decode().split()


def note_call(name: str) -> None:
    """Puts a word of the caller's among those calls."""
    _cann().note_call(name.encode())


def legacy_launches(calls: list[str]) -> str | None:
    """The wheel refuses to capture these, and each new shape costs them a compilation."""
    count = sum("CompileAndExecute" in call for call in calls)
    return f"{count} legacy aclop operators were launched" if count else None
