"""Read what a kernel does from the compiler's last IR."""

import functools
import math
import re
from collections import Counter
from dataclasses import dataclass, field

from tools.kernel_check.launches import Launch

_BYTES = {"i1": 1, "i8": 1, "i16": 2, "f16": 2, "bf16": 2, "i32": 4, "f32": 4, "i64": 8}
_VALUE = r"%[\w#-]+"


@dataclass
class _Line:
    text: str
    body: list["_Line"] = field(default_factory=list)
    otherwise: list["_Line"] = field(default_factory=list)


def _parse(hivm: str) -> _Line:
    """The kernel's function, with its regions nested as they are indented."""
    root: list[_Line] = []
    regions = [root]
    for text in map(str.strip, hivm.splitlines()):
        if text.startswith("}") and len(regions) > 1:
            regions.pop()
            if text.endswith("{"):
                regions.append(regions[-1][-1].otherwise)
        else:
            line = _Line(text)
            regions[-1].append(line)
            if text.endswith("{"):
                regions.append(line.body)
    module = next(line for line in root if line.text.startswith("module"))
    return next(line for line in module.body if "hacc.entry" in line.text)


def _walk(lines: list[_Line]):
    for line in lines:
        yield line
        yield from _walk(line.body + line.otherwise)


def _is_scalar_loop(line: _Line) -> bool:
    """A loop that steps through a tile on chip, one element at a time."""
    loop = re.search(rf"scf\.for ({_VALUE}) = .* step %c1\w*\s*(iter_args|{{)", line.text)
    if not loop or ": i32 {" in line.text or ": i64 {" in line.text:
        return False
    index = re.compile(rf"memref\.(load|store|subview) .*\[[^\]]*{loop.group(1)}\b.*<ub>")
    return any(index.search(inner.text) for inner in _walk(line.body))


def scalar_loops(hivm: str) -> list[int]:
    """The trip count of each per-element loop, or 0 where a mask decides it."""

    def trips(lines: list[_Line]):
        for line in lines:
            inner = list(trips(line.body + line.otherwise))
            if _is_scalar_loop(line):
                bound = re.search(r" to %c(\d+)", line.text)
                yield (int(bound.group(1)) if bound else 0) * max(inner, default=1)
            else:
                yield from inner

    return list(trips(_parse(hivm).body))


def locks_each_element(hivm: str) -> bool:
    """Whether a loop over a tile's elements takes the lock that all programs share."""
    loops = filter(_is_scalar_loop, _walk(_parse(hivm).body))
    return any("hir.sync_block_lock " in line.text for loop in loops for line in _walk(loop.body))


def executed_work(launch: Launch, hivm: str, cores: int, kind: type | None = None) -> Counter[str]:
    """Follow the scalar code on every core, and total the work that it issues.

    The plain `Core` serves kernels whose control flow depends on their integer arguments only, and
    raises on others.
    """
    kind = kind or Core
    function = _parse(hivm)
    maps = dict(re.findall(r"^(#map\d*) = (affine_map<.*>)$", hivm, re.MULTILINE))
    # Three arguments of the runtime lead, and the grid follows.
    grid = [*launch.grid, 1, 1][:3]
    values = [None] * 3 + [kind.argument(launch.values[name]) for name in launch.types] + grid
    work: Counter[str] = Counter()
    for core in range(min(cores, math.prod(grid))):
        scalars = {f"%arg{index}": value for index, value in enumerate(values)}
        kind(core, scalars, maps, work).run(function.body)
    return work


_BINARY = {
    "addi": lambda a, b: a + b,
    "subi": lambda a, b: a - b,
    "muli": lambda a, b: a * b,
    "divsi": lambda a, b: int(a / b),
    "remsi": lambda a, b: int(math.fmod(a, b)),
    "remui": lambda a, b: a % b,
    "ceildivsi": lambda a, b: -(-a // b),
    "minsi": min,
    "maxsi": max,
    "andi": lambda a, b: a & b,
    "ori": lambda a, b: a | b,
    "cmpi eq": lambda a, b: a == b,
    "cmpi ne": lambda a, b: a != b,
    "cmpi slt": lambda a, b: a < b,
    "cmpi sle": lambda a, b: a <= b,
    "cmpi sgt": lambda a, b: a > b,
    "cmpi sge": lambda a, b: a >= b,
}


@dataclass
class Core:
    index: int
    values: dict
    """Integers, and the shapes of memrefs with run-time sizes. Anything else is None."""
    maps: dict[str, str]
    work: Counter[str]

    @staticmethod
    def argument(value: object) -> object:
        return value if isinstance(value, int) else None

    def run(self, lines: list[_Line]) -> list:
        """Execute a region and return what it yields."""
        for line in lines:
            result, operation, rest = _split(line.text)
            operands = [self.values.get(name) for name in names_in(rest)]
            if operation == "scf.yield":
                return operands
            if operation == "scf.for":
                self._bind(result, self._loop(line, names_in(rest)))
            elif operation == "scf.if":
                self._require(operands[:1], line)
                self._bind(result, self.run(line.body if operands[0] else line.otherwise))
            elif line.body:
                raise NotImplementedError(f"cannot follow {line.text[:80]}")
            elif result:
                self.values[result] = self.evaluate(operation, rest, operands)
            else:
                self.perform(operation, rest)
        return []

    def _loop(self, line: _Line, names: list[str]) -> list:
        bounds = self._require([self.values.get(name) for name in names[1:4]], line)
        carried = [self.values.get(name) for name in names[5::2]]
        for position in range(*bounds):
            self.values[names[0]] = position
            self.values.update(zip(names[4::2], carried, strict=True))
            carried = self.run(line.body)
        return carried

    def _bind(self, result: str, yielded: list) -> None:
        name = result.partition(":")[0]
        self.values.update({f"{name}#{index}": value for index, value in enumerate(yielded)})
        self.values[name] = yielded[0] if yielded else None

    def _require(self, values: list, line: _Line) -> list:
        if None in values:
            raise NotImplementedError(f"control flow depends on data: {line.text[:80]}")
        return values

    def evaluate(self, operation: str, rest: str, operands: list):
        dialect, _, name = operation.partition(".")
        if operation == "hivm.hir.get_block_idx":
            return self.index
        if name == "constant":
            literal = rest.split()[0]
            return int(literal) if literal.lstrip("-").isdigit() else literal == "true"
        if name == "subview":
            sizes = re.findall(r"\[([^\]]*)\]", rest)[1].split(", ")
            return tuple(self.values.get(size) if "%" in size else int(size) for size in sizes)
        if name in (
            "index_cast",
            "index_castui",
            "extsi",
            "extui",
            "trunci",
            "cast",
            "collapse_shape",
        ):
            return operands[0]
        if name == "select" and operands[0] is not None:
            return operands[1] if operands[0] else operands[2]
        if None in operands:
            return None
        if dialect == "affine":
            pick = max if name == "max" else min
            return pick(_affine(self.maps[rest.split("(")[0]])(*operands))
        rule = _BINARY.get(f"cmpi {rest.split(',')[0]}" if name == "cmpi" else name)
        return rule(*operands) if rule else None

    def perform(self, operation: str, rest: str) -> None:
        name = operation.removeprefix("hivm.hir.")
        if name == "pipe_barrier":
            self.work["barriers"] += 1
        elif name in ("load", "store"):
            elements, width = self._output(rest)
            self.work["bytes"] += elements * width
        elif name.startswith("v") or name == "copy":
            self.work["vector ops"] += 1
            self.work["elements"] += self._output(rest)[0]

    def _output(self, rest: str) -> tuple[int, int]:
        """The element count and width of an operation's first output."""
        name, memref = re.search(rf"outs\(({_VALUE})[^:]*: memref<([\w?]+)", rest).groups()
        *shape, dtype = memref.split("x")
        sizes = self.values[name] if "?" in shape else map(int, shape)
        return math.prod(sizes), _BYTES[dtype]


@functools.cache
def _split(text: str) -> tuple[str, str, str]:
    return re.match(r"(?:(%\S+) = )?([\w.]*) ?(.*)", text).groups("")


@functools.cache
def names_in(text: str) -> list[str]:
    return re.findall(_VALUE, text)


@functools.cache
def _affine(text: str):
    """An affine map as a Python function that returns a list."""
    inputs, outputs = re.match(r"affine_map<(.*) -> \((.*)\)>", text).groups()
    outputs = outputs.replace("floordiv", "//").replace("mod", "%")
    return eval(f"lambda {', '.join(re.findall(r'[ds][0-9]+', inputs))}: [{outputs}]")
