"""Kernel launches as data: intercepted from host code, or read from the software NPU's trace."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import triton
from triton.runtime.jit import mangle_type


@dataclass
class Launch:
    kernel: triton.JITFunction
    types: dict[str, str]
    """Triton's type for each argument that is passed at run time."""
    constants: dict[str, Any]
    values: dict[str, Any] = field(default_factory=dict)
    """The run-time arguments, where known."""
    grid: tuple[int, ...] = ()

    @property
    def name(self) -> str:
        return kernel_name(self.kernel)

    @property
    def key(self) -> str:
        """Equal for launches that compile to the same code."""
        return repr((self.name, sorted(self.types.items()), sorted(self.constants.items())))

    @property
    def variant(self) -> str:
        """Equal for launches that differ in sizes only, not in types, flags or absent inputs."""
        pointers = {name: kind for name, kind in self.types.items() if kind.startswith("*")}
        flags = {name: value for name, value in self.constants.items() if isinstance(value, bool)}
        return repr((self.name, sorted(pointers.items()), sorted(flags.items())))


def kernel_name(kernel: triton.JITFunction) -> str:
    return f"{kernel.fn.__module__}.{kernel.fn.__qualname__}"


@contextmanager
def intercepted() -> Iterator[list[Launch]]:
    """Collect the launches that the enclosed code makes, specialised as Triton would."""
    launches: list[Launch] = []

    def collect(kernel: triton.JITFunction, *args: Any, grid: Any, warmup: bool, **kwargs: Any):
        named = {name: value for name, value in kwargs.items() if name in kernel.arg_names}
        bound = kernel.signature.bind(*args, **named)
        bound.apply_defaults()
        launch = Launch(kernel, {}, {}, {}, grid(bound.arguments) if callable(grid) else grid)
        for parameter in kernel.params:
            name, value = parameter.name, bound.arguments[parameter.name]
            is_one = type(value) is int and value == 1 and not parameter.do_not_specialize
            if parameter.is_constexpr or value is None or is_one:
                launch.constants[name] = value
            else:
                launch.types[name] = mangle_type(value)
                launch.values[name] = value
        launches.append(launch)

    with mock.patch.object(triton.JITFunction, "run", collect):
        yield launches


def read_trace(folder: Path) -> Iterator[dict[str, Any]]:
    """The specialisations of vLLM's kernels and ours that the software NPU recorded."""
    for file in sorted(folder.glob("kernels-*.jsonl")):
        for line in file.read_text().splitlines():
            record = json.loads(line)
            if record["kernel"].startswith(("vllm.", "vllm_ascend.")):
                yield record


def replay(record: dict[str, Any], kernel: triton.JITFunction) -> Launch:
    types = {name: kind for name, kind in record["signature"].items() if kind != "constexpr"}
    return Launch(kernel, types, record["constants"])
