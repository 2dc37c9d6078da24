"""Builds and loads the software NPU's C++ parts."""

import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import torch
from filelock import FileLock

SOURCE = Path(__file__).with_name("device.cpp")


def compiler() -> str:
    name = os.environ.get("CXX", "c++")
    path = shutil.which(name)
    if path is None:
        raise RuntimeError(
            f"The software NPU needs a C++ compiler, and {name!r} was not found. "
            "Install g++ (apt install g++), or name another compiler in CXX."
        )
    return path


def compile_library(source: Path, library: Path, *flags: str, language: str = "c++") -> None:
    command = [compiler(), "-shared", "-fPIC", "-x", language, source, "-o", library, *flags]
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"The software NPU could not compile {source}:\n{result.stderr}")


def build_once(source: Path, *flags: str) -> Path:
    """Returns the cached library. Of several processes, one builds it and the rest wait."""
    key = hashlib.sha256(source.read_bytes() + torch.__version__.encode()).hexdigest()[:16]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "vllm-ascend-spec")
    library = cache / f"{source.stem}-{key}.so"
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(library.with_suffix(".lock")):
        if not library.exists():
            print(
                f"Building the software NPU's {source.name}, once; this takes under a minute.",
                file=sys.stderr,
            )
            partial = library.with_suffix(".partial")
            compile_library(source, partial, *flags)
            partial.rename(library)
    return library


def build() -> Path:
    """Returns the library of the device itself."""
    root = Path(torch.__file__).parent
    torch_flags = [f"-I{root}/include", f"-L{root}/lib", "-lc10", "-ltorch_cpu"]
    return build_once(SOURCE, "-std=c++20", "-O1", *torch_flags)
