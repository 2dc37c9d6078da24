"""Lets the official plugin start over the empty CANN. None of its code is changed."""

import importlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

from tools.bench.models import DRAFT_TOKENS
from tools.bench.workload import BATCHES, PROMPT_TOKENS
from tools.contract import vendor
from tools.kernel_check.official import CORES, OFFICIAL
from tools.kernel_check.toolchain import unpack

ITS_NEEDS = ("vllm==0.35.0", "scipy==1.17.1")
LINKED = vendor.LINKED + "|_ZNK?2fe|CheckLogLevel|DlogRecord|mmGetTid|strcpy_s"
# The official plugin imports these for sleep mode and for other models.
ABSENT = ("acl", "acl.rt", "fla_npu", "fla_npu.ops", "fla_npu.ops.ascendc")
MODES = {
    "default": "FULL_AND_PIECEWISE",
    "decode": "FULL_DECODE_ONLY",
    "breakable": "FULL_AND_PIECEWISE",
    "full": "FULL",
}
# These skip torch.compile, and so start quickly. It would change only what is inside whole graphs.
UNCOMPILED = ("breakable", "full")
MAX_PROMPT_GRAPH_TOKENS = 512  # Its default.


def install(folder: Path, environment: dict[str, str]) -> dict[str, str]:
    """Unpacks it with its vLLM, and returns `environment` with both in front."""
    unpack(folder, OFFICIAL, *ITS_NEEDS)
    ours = folder / "vllm_ascend_spec-0.dist-info"  # An empty record hides our entry points.
    ours.mkdir()
    (ours / "METADATA").write_text("Name: vllm-ascend-spec\nVersion: 0\n")
    package = folder / "vllm_ascend"
    stubs = folder / "cann"
    (extension,) = package.glob("vllm_ascend_C*.so")
    libraries = [extension, package / "libvllm_ascend_kernels.so"]
    exported = subprocess.check_output(["nm", "-D", vendor.CANN / "libascendcl.so"], text=True)
    symbols = vendor.wanted_symbols(libraries, extension, LINKED) - set(exported.split())
    headers = subprocess.check_output(["readelf", "-d", *libraries], text=True)
    needed = set(re.findall(r"NEEDED.*\[lib(\w+)\.so\]", headers))
    missing = needed - {"torch", "torch_cpu", "torch_npu", "c10", "vllm_ascend_kernels"}
    missing -= {"ascendcl", *vendor.LIBRARIES}
    vendor.build_stubs(
        stubs, "cust_opapi", symbols, sorted(missing), f"-L{vendor.CANN}", "-lascendcl"
    )
    (operators,) = package.glob("_cann_ops_custom/**/libcust_opapi.so")
    operators.unlink()  # It is a hard link into uv's cache.
    shutil.copy(stubs / operators.name, operators)
    paths = {"PYTHONPATH": folder, "LD_LIBRARY_PATH": stubs}
    return environment | {name: f"{path}:{environment[name]}" for name, path in paths.items()}


def _graphs(mode: str) -> dict[str, Any]:
    """A graph for exactly each measured step that its defaults would cover, so nothing pads."""
    decodes = [requests * (DRAFT_TOKENS + 1) for requests in BATCHES]
    prefills = [requests * PROMPT_TOKENS for requests in BATCHES]
    joins = [tokens + PROMPT_TOKENS for tokens in decodes]
    sizes = [tokens for tokens in prefills + joins if tokens <= MAX_PROMPT_GRAPH_TOKENS]
    if mode == "full":  # Its decodes share those graphs.
        sizes += decodes
    return {
        "cudagraph_mode": MODES[mode],
        "decode_cudagraph_capture_request_sizes": list(BATCHES),
        "prefill_cudagraph_capture_token_sizes": sorted(sizes),
    }


def stand_in_for_a_card(mode: str) -> dict[str, Any]:
    """Supplies what it expects of a card's machine, and returns its tuned engine options."""
    import torch_npu
    import triton
    from torch_npu.op_plugin.atb._atb_ops import _register_atb_extensions

    if mode in UNCOMPILED:
        os.environ["VLLM_USE_BREAKABLE_CUDAGRAPH"] = "1"
    sys.modules.update({name: mock.MagicMock() for name in ABSENT})
    sys.modules["vllm.cumem_allocator"] = None  # As in a build of vLLM for a card.
    for name in ("insert_slice", "extract_slice", "get_element"):  # triton-ascend's.
        setattr(triton.language, name, mock.Mock())
    cores = {"num_aicore": CORES // 2, "num_vectorcore": CORES}
    utils = SimpleNamespace(get_device_properties=lambda device: cores)
    triton.runtime.driver.set_active(SimpleNamespace(utils=utils))
    _register_atb_extensions()
    torch_npu._npu_matmul_add_fp32 = lambda *args: None  # Its warm-up of ATB.
    if not importlib.import_module("vllm_ascend.utils").enable_custom_op():
        raise RuntimeError("Its extension does not load, so it would fall back to more operators.")
    return dict(additional_config={"enable_cpu_binding": False}, compilation_config=_graphs(mode))
