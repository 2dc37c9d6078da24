"""Makes triton-ascend build its launchers as C++20.

Cause: it compiles its `npu_utils.cpp` as C++17, with the headers of torch, which from 2.14
demand C++20. Its one seam is the compiler's name, in CC. Remove when it passes C++20 itself:
`python -m tools.contract --only launcher` then says so.
"""

import os
import shutil
from pathlib import Path

WRAPPER = str(Path(__file__).with_suffix(".sh"))
WRAPPED = "_VLLM_ASCEND_CC"


def environment() -> dict[str, str]:
    compiler = os.environ.get("CC")
    if compiler and Path(compiler).name == Path(WRAPPER).name:  # A parent process has set it.
        compiler = os.environ.get(WRAPPED)
    # triton-ascend would prefer clang++, but g++ is what `make contract` builds it with.
    return {"CC": WRAPPER, WRAPPED: compiler or shutil.which("g++") or "clang++"}


def apply() -> None:
    os.environ.update(environment())
