"""What triton-ascend's driver, JIT and launcher need of CANN, laid over the empty one."""

import hashlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from tools.contract import vendor
from tools.kernel_check import toolchain

HOME = toolchain.BUILD / "contract" / "ascend-home"
_HEADER = Path(__file__).with_name("rt.h")


def prepare() -> None:
    """Call it after `vendor.prepare`."""
    toolchain.fetch()
    sources = [Path(__file__), _HEADER, vendor.CANN / "stamp", toolchain.STAMP]
    sources += sorted(filter(Path.is_file, toolchain.STAND_INS.iterdir()))
    wanted = hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()
    stamp = HOME / "stamp"
    if not stamp.exists() or stamp.read_text() != wanted:
        shutil.rmtree(HOME, ignore_errors=True)
        toolchain.lay_out_cann(HOME)
        _link_headers()
        _build_runtime()
        stamp.write_text(wanted)


def _link_headers() -> None:
    (HOME / "include/runtime/runtime").mkdir(parents=True)
    shutil.copy(_HEADER, HOME / "include/runtime/runtime")
    for name in ("acl", "profiling"):
        headers = vendor.WHEEL / "torch_npu/include/third_party/acl/inc" / name
        (HOME / "include" / name).symlink_to(headers)


def _build_runtime() -> None:
    """Stubs of the functions that the launcher calls and torch_npu does not."""
    backend = toolchain.FOLDER / "triton/backends/ascend"
    sources = [backend / "npu_utils.cpp", *(backend / "launcher_src").iterdir()]
    called = re.findall(r"\b((?:aclrt|Msprof)\w+)\(", "".join(map(Path.read_text, sources)))
    library = vendor.CANN / "libascendcl.so"
    exported = subprocess.check_output(["nm", "-D", library], text=True).split()
    (HOME / "lib64").mkdir()
    (HOME / "lib64" / library.name).symlink_to(library)
    vendor.build_stubs(HOME / "lib64", "runtime", set(called) - set(exported), [], "-lascendcl")


def environment(chip: str) -> dict[str, str]:
    """As `vendor.environment`, and `triton` is triton-ascend."""
    variables = vendor.environment(chip)
    del variables["CUDA_VISIBLE_DEVICES"]  # vLLM must find the driver active, as on a card.
    folders = {
        "PATH": toolchain.STAND_INS,
        "PYTHONPATH": toolchain.FOLDER,
        "LD_LIBRARY_PATH": HOME / "lib64",
    }
    for name, folder in folders.items():
        variables[name] = os.pathsep.join([str(folder), variables[name]])
    return variables | {
        "ASCEND_HOME_PATH": str(HOME),
        "ASCEND_OPP_PATH": str(HOME / "opp"),
        "STAND_IN_PYTHON": sys.executable,
        # Its binaries are not real ones, so they must stay out of the user's cache.
        "TRITON_CACHE_DIR": str(HOME / "triton-cache"),
    }
