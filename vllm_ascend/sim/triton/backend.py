"""The Triton backend and driver that make `kernel[grid](...)` run on the software NPU."""

import ctypes
import functools
import hashlib
import itertools
import math
import struct
import tempfile
import zlib
from dataclasses import dataclass, fields
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import triton
from triton._C.libtriton import ir, passes
from triton.backends import Backend, backends
from triton.backends.compiler import BaseBackend, GPUTarget
from triton.backends.driver import DriverBase

from vllm_ascend.sim import native, streams, trace
from vllm_ascend.sim.triton import races
from vllm_ascend.sim.triton.translate import translate

TARGET = GPUTarget("npu", "software", 1)


@dataclass(frozen=True)
class Options:
    # Triton's front end reads these. None of them changes the C. A launch with any other keyword
    # raises, so list only what triton-ascend's NPUOptions has: it lacks CUDA's `launch_pdl`.
    num_warps: int = 4
    num_stages: int = 1
    num_ctas: int = 1
    debug: bool = False
    instrumentation_mode: str = ""
    enable_fp_fusion: bool = False
    launch_cooperative_grid: bool = False
    sanitize_overflow: bool = False
    extern_libs: None = None
    arch: str = "software"
    supported_fp8_dtypes: tuple[str, ...] = ()
    # triton-ascend also has "hf32", which stock Triton cannot spell. It has no "tf32".
    default_dot_input_precision: str = "ieee"
    allowed_dot_input_precisions: tuple[str, ...] = ("ieee",)

    def hash(self) -> str:
        return ""


class Compiler(BaseBackend):
    binary_ext = "so"

    @staticmethod
    def supports_target(target: GPUTarget) -> bool:
        return target == TARGET

    def hash(self) -> str:
        return _translator_digest()

    def parse_options(self, options: dict[str, Any]) -> Options:
        return Options(**{f.name: options[f.name] for f in fields(Options) if f.name in options})

    def add_stages(self, stages: dict[str, Any], options: Options, language: Any) -> None:
        stages.update(ttir=_simplify, c=lambda ttir, _: translate(ttir.str_nodebug()), so=_compile)

    def load_dialects(self, context: Any) -> None:
        pass

    def get_codegen_implementation(self, options: Options) -> dict[str, Any]:
        return {"min_dot_size": lambda lhs, rhs: (1, 1, 1)}  # As triton-ascend has it.

    def get_module_map(self) -> dict[str, ModuleType]:
        from triton.language.extra.cuda import libdevice

        return {"triton.language.extra.libdevice": libdevice}

    def pack_metadata(self, metadata: Any) -> None:
        return None


@functools.cache
def _translator_digest() -> str:
    files = sorted(path for path in Path(__file__).parent.iterdir() if path.is_file())
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


def _simplify(module: Any, metadata: dict[str, Any]) -> Any:
    manager = ir.pass_manager(module.context)
    for step in ("inliner", "canonicalizer", "cse", "symbol_dce"):
        getattr(passes.common, f"add_{step}")(manager)
    manager.run(module, "simplify")
    metadata.update(name=module.get_entry_func_name(), shared=0)
    return module


def _compile(source: str, metadata: dict[str, Any]) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        code, library = Path(folder, "kernel.c"), Path(folder, "kernel.so")
        code.write_text(source)
        flags = ("-O1", "-ftree-vectorize", "-fwrapv", "-fno-strict-aliasing", "-w", "-lm")
        native.compile_library(code, library, *flags, language="c")
        return library.read_bytes()


def _as_word(type: str, value: Any) -> int:
    if type == "fp32":
        return struct.unpack("I", struct.pack("f", value))[0]
    if not type.startswith("*"):
        return int(value)
    if value.is_cpu:
        raise ValueError("A kernel's pointer argument is a CPU tensor.")
    return value.data_ptr()


class Launcher:
    def __init__(self, source: Any, metadata: Any) -> None:
        self.name = source.name
        self.signature = source.signature
        # Each launch has another order of programs, and each process the same series of orders.
        self.seeds = itertools.count(zlib.crc32(self.name.encode()))
        names = source.fn.arg_names
        trace.note("compile", self.name)
        trace.save(
            "kernels",
            {
                "kernel": f"{source.fn.fn.__module__}.{source.fn.fn.__qualname__}",
                "signature": source.signature,
                "constants": {names[path[0]]: value for path, value in source.constants.items()},
            },
        )

    def __call__(self, x: int, y: int, z: int, stream: int, function: Any, *rest: Any) -> None:
        # triton-ascend's prepareGrid skips an empty grid, and may throw for a negative one.
        if min(x, y, z) < 0:
            raise ValueError(f"{self.name}: the grid {(x, y, z)} is negative.")
        if x * y * z == 0:
            return
        arguments = dict(zip(self.signature, rest[4:], strict=True))  # After metadata and hooks.
        words = [
            _as_word(type, arguments[name])
            for name, type in self.signature.items()
            if type != "constexpr"
        ]
        tensors = {
            name: value for name, value in arguments.items() if isinstance(value, torch.Tensor)
        }
        pointers = [races.Pointer(name, t.data_ptr(), t.itemsize) for name, t in tensors.items()]
        packed = (ctypes.c_uint64 * len(words))(*words)
        run = functools.partial(self._run, function, packed, (x, y, z), pointers)
        streams.current().submit(streams.Task(self.name, run, tensors=list(tensors.values())))

    def _run(
        self, function: Any, words: ctypes.Array, grid: races.Grid, pointers: list[races.Pointer]
    ) -> None:
        """Runs at each replay of a graph too."""
        programs = math.prod(grid)
        detector = races.detector() if programs > 1 else None
        left_memory = function(
            words,
            (ctypes.c_int32 * 3)(*grid),
            (ctypes.c_uint32 * programs)(),
            ctypes.c_uint64(next(self.seeds)),
            Driver.find_span,
            detector.touch if detector else None,
        )
        race = detector.end_launch() if detector else None
        if left_memory:
            raise RuntimeError(f"{self.name} touched memory outside every NPU allocation.")
        if race:
            details = races.describe(race, grid, pointers, Driver.find_span)
            raise RuntimeError(f"{self.name} has a race {details}")


class Driver(DriverBase):
    launcher_cls = Launcher
    find_span: Any

    @classmethod
    def is_active(cls) -> bool:
        return True

    @property
    def utils(self) -> "Driver":
        return self

    def load_binary(self, name: str, binary: bytes, shared: int, device: int) -> tuple[Any, ...]:
        # The loader knows a library by its path, so each needs one that no other had.
        prefix = hashlib.sha256(binary).hexdigest()
        with tempfile.NamedTemporaryFile(prefix=prefix, suffix=".so") as file:
            Path(file.name).write_bytes(binary)
            library = ctypes.CDLL(file.name)
        return library, library.launch, 0, 0, 1024

    def unload_module(self, library: ctypes.CDLL) -> None:
        pass

    def get_device_properties(self, device: int) -> dict[str, int]:
        return {"max_shared_mem": 0}

    def get_current_target(self) -> GPUTarget:
        return TARGET

    def get_current_device(self) -> int:
        return 0  # One compiled kernel serves every card.

    def get_current_stream(self, device: int) -> int:
        return 0  # The launcher asks for it.

    def get_active_torch_device(self) -> torch.device:
        return torch.device("npu")

    def map_python_to_cpp_type(self, ty: str) -> str:
        raise NotImplementedError("The software NPU compiles no kernel ahead of time.")

    def get_benchmarker(self) -> Any:
        raise NotImplementedError("The software NPU cannot time kernels for autotuning.")


def register(device_library: Path) -> None:
    Driver.find_span = ctypes.CDLL(str(device_library)).npu_sim_span
    backends.clear()  # A GPU's driver would make two active ones, which vLLM refuses.
    backends["npu"] = Backend(Compiler, Driver)
    triton.runtime.driver.set_active(Driver())
