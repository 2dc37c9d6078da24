"""Run one launch through triton-ascend's own stages, to the LLVM IR that CANN would assemble."""

import hashlib
import json
import re
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from unittest import mock

from triton._C.libtriton import ir
from triton.backends.ascend import compiler as ascend
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.errors import TritonError

from tools.kernel_check import toolchain
from tools.kernel_check.launches import Launch

UB_BYTES = 196_608

_LAST_PASS = "convert-hivm-to-std"
# triton-ascend chooses the options that shape the code. These only make the compiler report.
_REPORT_OPTIONS = (
    "--enable-memory-display",
    "--save-temps=.",
    "--mlir-disable-threading",
    f"--mlir-print-ir-before={_LAST_PASS}",
)
_CACHE = toolchain.BUILD / "kernel-cache"


@dataclass
class Compiled:
    error: str = ""
    source_ir: str = ""
    """Triton IR as the kernel was written, with the source's line for each operation."""
    ttir: str = ""
    """The same after Huawei's optimisations."""
    hivm: str = ""
    """The last IR before library calls: transfers, vector operations and scalar loops."""
    ub_bytes: int = 0
    """The high-water mark of the Unified Buffer."""
    is_folded: bool = False
    """Whether each core runs several programs in turn."""


def compile_launch(launch: Launch, chip: str, reserved_bytes: int = 0) -> Compiled:
    """With `reserved_bytes`, the kernel must do without that much of the Unified Buffer."""
    arch, cores = toolchain.CHIPS[chip]
    target = GPUTarget("npu", arch, 0)
    backend = make_backend(target)
    # The context stands for what the compiler would ask the card.
    options = backend.parse_options(
        launch.options | {"block_compile_context": (arch, cores, None, None)}
    )
    if unknown := launch.options.keys() - vars(options).keys():
        return Compiled(f"the launch has unknown keywords: {', '.join(sorted(unknown))}")
    signature = {name: launch.types.get(name, "constexpr") for name in launch.kernel.arg_names}
    source = ASTSource(launch.kernel, signature, launch.constants)
    stages: dict[str, Callable] = {}
    backend.add_stages(stages, options, source.language)
    metadata = {"hash": "", "target": target, **vars(options)}

    context = ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    code_generator = backend.get_codegen_implementation(options)
    try:
        module = source.make_ir(target, options, code_generator, backend.get_module_map(), context)
    except TritonError as error:
        while error.__cause__ is not None:
            error = error.__cause__
        return Compiled(f"front end: {str(error).strip().splitlines()[-1]}")
    source_ir = str(module)
    module = stages["ttir"](module, metadata)
    ttir = module.str_nodebug()

    # The later stages are pure functions of these, and take most of the time.
    own_source = Path(__file__).read_text()
    key = repr((ttir, chip, launch.options, reserved_bytes, toolchain.VERSIONS, own_source))
    cached = _CACHE / f"{hashlib.sha256(key.encode()).hexdigest()}.json"
    if not cached.exists():
        try:
            linalg = stages["ttadapter"](module, metadata)
        except RuntimeError as error:
            return Compiled(f"adapter: {error}")
        if reserved_bytes:
            linalg = _with_reserve(linalg, reserved_bytes)
        lowered = _lower(lambda: stages["npubin"](linalg, metadata))
        if lowered.error:
            return lowered
        lowered.is_folded = metadata["auto_blockify_enabled"]
        _CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=_CACHE, delete=False) as draft:
            json.dump(asdict(lowered), draft)
        Path(draft.name).replace(cached)
    return replace(Compiled(**json.loads(cached.read_text())), source_ir=source_ir, ttir=ttir)


def _with_reserve(linalg: str, size: int) -> str:
    """Loads a buffer at the kernel's start and stores it at its end. The result is never run."""
    on_chip = f"memref<{size}xi8>"
    off_chip = f"memref<{size}xi8, strided<[1]>>"
    start = f"""
    %far = memref.reinterpret_cast %arg1 to offset: [0], sizes: [{size}], strides: [1]
        : memref<?xi8> to {off_chip}
    %near = memref.alloc() : {on_chip}
    memref.copy %far, %near : {off_chip} to {on_chip}
    %reserve = bufferization.to_tensor %near restrict writable : {on_chip}"""
    end = f"""
    bufferization.materialize_in_destination %reserve in writable %far
        : (tensor<{size}xi8>, {off_chip}) -> ()"""
    body_start = re.search(r"func\.func @.*\{$", linalg, re.MULTILINE).end()
    body_end = linalg.rindex("\n    return")
    return linalg[:body_start] + start + linalg[body_start:body_end] + end + linalg[body_end:]


def _lower(last_stage: Callable[[], bytes]) -> Compiled:
    """Run the stage that calls BiShengIR, and read what that reports."""
    logs: list[str] = []

    def run_and_report(command: list[str], environment: dict[str, str], *_: object, **__: object):
        run = subprocess.run(
            [*command, *_REPORT_OPTIONS], env=environment, cwd=folder, capture_output=True
        )
        logs.append((run.stdout + run.stderr).decode(errors="replace"))
        run.check_returncode()
        return run

    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(ascend, "_run_vendor_npubin", run_and_report),
    ):
        try:
            llvm_ir = last_stage()
        except subprocess.CalledProcessError:
            llvm_ir = b""
        report = Path(folder, "memory_info_aiv.json")  # Not written for purely scalar kernels.
        memory = json.loads(report.read_text()) if report.exists() else {"Record": []}
    (log,) = logs
    # Also a failure as a mere note: the kernel then fits only with optimisations dropped.
    # All but UB are the matrix unit's buffers.
    if overflow := re.search(r"\b(ub|ca|cb|cc|cbuf) overflow.*", log, re.IGNORECASE):
        return Compiled(f"{overflow[1].upper()} overflow: {overflow[0][:100]}")
    if not re.search(rb"^define dso_local void @", llvm_ir, re.MULTILINE):
        return Compiled(f"compiler: {_first_error(log)}")
    return Compiled(ub_bytes=_high_water_mark(memory), hivm=log[log.rindex(f"({_LAST_PASS})") :])


def _high_water_mark(memory: dict) -> int:
    """Offsets are in bytes, one for each copy of a double buffer, and extents in bits."""
    buffers = [buffer for scope in memory["Record"] for buffer in scope["memory_info_array"]]
    return max((max(each["offset"]) + each["extent"] // 8 for each in buffers), default=0)


def _first_error(log: str) -> str:
    found = re.search(r"(?:error:|\[ERROR\]|Assertion) *(.*)", log)
    return found.group(1)[:120] if found else "it gave no LLVM IR"
