"""Triton IR's values and types, as C arrays."""

import math
import re
from dataclasses import dataclass

TYPE = re.compile(r"(?:tensor<((?:\d+x)*))?(?:!tt\.ptr<(\w+)>|(i\d+|f\d+|bf16)\b)")
FLOATS = ("f16", "bf16", "f32")


@dataclass(frozen=True)
class Type:
    shape: tuple[int, ...]
    element: str  # Also its C type, from prelude.h.
    pointee: str = ""

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def parse_types(text: str) -> list[Type]:
    types = []
    for dims, pointee, element in TYPE.findall(text):
        if "f64" in (element, pointee):
            raise RuntimeError("The NPU's kernel compiler rejects fp64.")
        types.append(Type(tuple(map(int, dims.split("x")[:-1])), element or "ptr", pointee))
    return types


@dataclass(frozen=True)
class Value:
    name: str
    type: Type
    uniform: bool  # One stored element stands for all.

    def __getitem__(self, index: str) -> str:
        return f"{self.name}[{0 if self.uniform else index}]"


def bits(element: str) -> int:
    return int(element.lstrip("bfi"))


def from_bits(element: str, expression: str) -> str:
    return f"from_bits_{element}({expression})" if element in FLOATS else expression


def to_bits(element: str, expression: str) -> str:
    return f"to_bits_{element}({expression})" if element in FLOATS else expression


def narrow(element: str, expression: str) -> str:
    """Rounds or wraps a C expression as the element type would."""
    if element in ("f16", "bf16"):
        return from_bits(element, to_bits(element, expression))
    return f"({expression}) & 1" if element == "i1" else expression


def literal(element: str, text: str) -> str:
    if text.startswith("0x"):
        return from_bits(element, text)
    return {"true": "1", "false": "0"}.get(text, text if element in FLOATS else f"{text}ull")


def flat_index(shape: tuple[int, ...], source_strides: list[int]) -> str:
    """Where element `i` of an array of `shape` lies in a source with the given strides."""
    terms = zip(strides(shape), shape, source_strides, strict=True)
    return " + ".join(f"i / {step} % {size} * {stride}" for step, size, stride in terms)


def strides(shape: tuple[int, ...]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
