"""Kernel launches as data: intercepted from host code, or read from the software NPU's trace."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import triton


@dataclass
class Launch:
    kernel: triton.JITFunction
    types: dict[str, str]
    """Triton's type for each argument that is passed at run time."""
    constants: dict[str, Any]
    values: dict[str, Any] = field(default_factory=dict)
    """The run-time arguments, where known."""
    grid: tuple[int, ...] = ()
    options: dict[str, Any] = field(default_factory=dict)
    """The launch's keywords for the compiler, such as `num_stages`."""

    @property
    def name(self) -> str:
        return kernel_name(self.kernel)

    @property
    def key(self) -> str:
        """Equal for launches that compile to the same code."""
        parts = (self.types, self.constants, self.options)
        return repr((self.name, [sorted(part.items()) for part in parts]))

    @property
    def sizes(self) -> dict[str, int]:
        """The integers that are passed at run time."""
        return {name: value for name, value in self.values.items() if isinstance(value, int)}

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

    def collect(
        kernel: triton.JITFunction, *args: Any, grid: Any, warmup: bool, **kwargs: Any
    ) -> None:
        *_, binder = kernel.device_caches[0]  # Triton's own rule for what becomes a constant.
        arguments, specialisation, options = binder(*args, **kwargs)
        grid = grid(arguments) if callable(grid) else grid
        launch = Launch(kernel, types={}, constants={}, grid=tuple(grid), options=options)
        for (name, value), (kind, _) in zip(arguments.items(), specialisation, strict=True):
            if kind == "constexpr":
                launch.constants[name] = value
            else:
                launch.types[name] = kind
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


def replay(record: dict[str, Any], catalogued: list[Launch]) -> Launch:
    """A recorded launch, at the sizes of the most similar of the kernel's `catalogued` ones."""
    types = {name: kind for name, kind in record["signature"].items() if kind != "constexpr"}
    constants = record["constants"]

    def likeness(launch: Launch) -> int:
        same_types = sum(launch.types.get(name) == kind for name, kind in types.items())
        return same_types + sum(launch.constants.get(name) == constants[name] for name in constants)

    closest = max(catalogued, key=likeness)
    arguments = closest.constants | closest.values
    values = {name: arguments[name] for name in types}
    return Launch(closest.kernel, types, constants, values, closest.grid, closest.options)
