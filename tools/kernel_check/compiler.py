"""Run one launch through triton-ascend and BiShengIR, as far as they go without CANN."""

import hashlib
import json
import re
import subprocess
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path

from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.errors import TritonError

from tools.kernel_check import toolchain
from tools.kernel_check.launches import Launch

CHIPS = {"A2": "Ascend910B3", "A3": "Ascend910_9382"}
UB_BYTES = 196_608

_LAST_PASS = "convert-hivm-to-std"
_OPTIONS = (
    # What triton-ascend passes on a card, with TRITON_ALL_BLOCKS_PARALLEL set as our shim sets it.
    "--enable-auto-multi-buffer=True",
    "--enable-auto-bind-sub-block=True",
    "--enable-auto-blockify-loop",
    "--enable-hfusion-compile=true",
    "--enable-hivm-compile=true",
    "--enable-triton-kernel-compile=true",
    # What makes it report.
    "--enable-memory-display",
    "--save-temps=.",
    "--mlir-disable-threading",
    f"--mlir-print-ir-before={_LAST_PASS}",
)
_CACHE = toolchain.BUILD / "kernel-cache"


@dataclass
class Compiled:
    error: str = ""
    ub_bytes: int = 0
    """The high-water mark of the Unified Buffer."""
    ttir: str = ""
    widened_stores: int = 0
    """Masked stores that became a load, a select and a store of the whole tile."""
    hivm: str = ""
    """The last IR before library calls: transfers, vector operations and scalar loops."""


def compile_launch(launch: Launch, chip: str) -> Compiled:
    backend = make_backend(GPUTarget("npu", CHIPS[chip], 0))
    options = backend.parse_options({})
    stages: dict = {}
    backend.add_stages(stages, options)
    metadata = dict(vars(options))

    context = ir.context()
    ir.load_dialects(context)
    names = [name for name in launch.kernel.arg_names if name in launch.types]
    source = ASTSource(
        launch.kernel, {name: launch.types[name] for name in names}, launch.constants
    )
    try:
        module = source.make_ir(
            options, backend.get_codegen_implementation(), backend.get_module_map(), context
        )
    except TritonError as error:
        while error.__cause__ is not None:
            error = error.__cause__
        return Compiled(f"front end: {str(error).strip().splitlines()[-1]}")
    module = stages["ttir"](module, metadata)
    ttir = _without_locations(str(module))

    # The later stages are pure functions of this text, and take nearly all of the time.
    key = repr((ttir, chip, _OPTIONS, toolchain.PACKAGES, Path(__file__).read_text()))
    cached = _CACHE / f"{hashlib.sha256(key.encode()).hexdigest()}.json"
    if cached.exists():
        return Compiled(**json.loads(cached.read_text()))
    try:
        compiled = _lower(stages["ttadapter"](module, metadata), chip)
        compiled.widened_stores = _count_widened_stores(str(module))
    except subprocess.CalledProcessError as error:
        # Not cached: the adapter does not crash on the same kernel every time.
        return Compiled(f"adapter: {_first_error(error.stderr.decode())}", ttir=ttir)
    compiled.ttir = ttir
    _CACHE.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=_CACHE, delete=False) as draft:
        json.dump(asdict(compiled), draft)
    Path(draft.name).replace(cached)
    return compiled


def _count_widened_stores(ttir: str) -> int:
    """Stop the adapter after the passes that decide it, while its marks are still there."""
    passes = (
        "--discrete-mask-access-conversion",
        "--triton-to-annotation",
        "--triton-to-unstructure",
    )
    run = subprocess.run(
        [toolchain.ADAPTER, *passes], input=ttir.encode(), capture_output=True, check=True
    )
    return len(re.findall(r"tt\.store .*\{DiscreteMask\}", run.stdout.decode()))


def _lower(linalg: str, chip: str) -> Compiled:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "kernel.mlir").write_text(re.sub(r', mix_mode\s*=\s*"[^"]*"', "", linalg))
        command = [toolchain.BISHENGIR, "kernel.mlir", f"--target={CHIPS[chip]}", *_OPTIONS]
        run = subprocess.run([*command, "-o", "kernel"], cwd=folder, capture_output=True, text=True)
        log = run.stdout + run.stderr
        # Also a failure as a mere note: the kernel then fits only with optimisations dropped.
        if overflow := re.search(r"ub overflow.*", log, re.IGNORECASE):
            return Compiled(f"UB overflow: {overflow.group()[:100]}")
        # The last tool ships only with CANN, so reaching it is the pass.
        if "External hivmc run fails" not in log or _LAST_PASS not in log:
            return Compiled(f"compiler: {_first_error(log)}")
        report = folder / "memory_info_aiv.json"  # not written for purely scalar kernels
        memory = json.loads(report.read_text()) if report.exists() else {"Record": []}
    return Compiled(ub_bytes=_high_water_mark(memory), hivm=log[log.rindex(_LAST_PASS) :])


def _high_water_mark(memory: dict) -> int:
    """Offsets are in bytes, one for each copy of a double buffer, and extents in bits."""
    buffers = [buffer for scope in memory["Record"] for buffer in scope["memory_info_array"]]
    return max((max(each["offset"]) + each["extent"] // 8 for each in buffers), default=0)


def _without_locations(text: str) -> str:
    return re.sub(r"^#loc.*\n| loc\((?:[^()]|\([^()]*\))*\)", "", text, flags=re.MULTILINE)


def _first_error(log: str) -> str:
    found = re.search(r"(?:error:|ERROR:|Assertion) *(.*)", log)
    return found.group(1)[:120] if found else "crashed"
