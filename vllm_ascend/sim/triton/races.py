"""Switches the race detector on, and puts what it finds into words. races.cpp has the rule."""

import ctypes
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from vllm_ascend.sim import native

Grid = tuple[int, int, int]
# By kind of access, and then by whether it changed the value.
_VERBS = (
    ("loads it", "loads it"),
    ("stores the value that it finds there", "stores a new value"),
    ("applies an atomic", "changes it with an atomic"),
)


class Pointer(NamedTuple):
    """An argument of a launch. Unlike its tensor, it keeps no memory alive inside a graph."""

    name: str
    address: int
    element_size: int


class Access(ctypes.Structure):
    _fields_ = (
        ("program", ctypes.c_uint32),
        ("kind", ctypes.c_uint32),
        ("changes", ctypes.c_bool),
    )

    def describe(self, grid: Grid) -> str:
        rest, x = divmod(self.program, grid[0])
        z, y = divmod(rest, grid[1])
        return f"program {(x, y, z)} {_VERBS[self.kind][self.changes]}"


class Race(ctypes.Structure):
    _fields_ = (("address", ctypes.c_size_t), ("earlier", Access), ("later", Access))


class Detector:
    def __init__(self) -> None:
        source = Path(__file__).with_name("races.cpp")
        self._library = ctypes.CDLL(str(native.build_once(source, "-std=c++20", "-O2")))
        self._library.end_launch.restype = ctypes.c_bool
        self.touch = self._library.touch  # Kernels call it for each element.

    def end_launch(self) -> Race | None:
        race = Race()
        return race if self._library.end_launch(ctypes.byref(race)) else None


_shared_detector = functools.cache(Detector)


def detector() -> Detector | None:
    setting = os.environ.get("VLLM_ASCEND_SIM_RACES") or "0"
    if setting not in ("0", "1"):
        raise ValueError(f"VLLM_ASCEND_SIM_RACES={setting!r} is not a switch. Set it to 1 or 0.")
    return _shared_detector() if setting == "1" else None


def describe(race: Race, grid: Grid, pointers: list[Pointer], find_span: Callable[..., int]) -> str:
    span = (ctypes.c_size_t * 2)()
    find_span(ctypes.c_size_t(race.address), span)
    # Arguments may be views of one tensor, so the element can have several names.
    names = [
        f"{pointer.name} + {(race.address - pointer.address) // pointer.element_size}"
        for pointer in pointers
        if span[0] <= pointer.address <= race.address
    ]
    place = ", which is also ".join(names)
    if not names:
        place = f"byte {race.address - span[0]} of an allocation, which no argument points to"
    return (
        f"at {place}: {race.earlier.describe(grid)}, and {race.later.describe(grid)}. "
        f"A card runs the programs of the grid {grid} in any order."
    )
