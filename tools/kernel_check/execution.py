"""Run the compiler's last IR on real tensors, and count the operations of each program.

Each line is read once and becomes a closure, since a launch may have 40,000 programs.
"""

import functools
import math
import operator
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import torch

from tools.kernel_check import hivm, operations
from tools.kernel_check.compiler import Compiled
from tools.kernel_check.launches import Launch

# How often each operation ran, by its name, its elements and their size in bytes.
Operations = Counter[tuple[str, int, int]]
Step = Callable[[], object]
# These order the core's pipes or set its mode, and one thread on the host needs neither.
_IGNORED = {"return", "hivm.hir.set_flag", "hivm.hir.wait_flag", "hivm.hir.set_mask_norm"}


@dataclass
class _Memref:
    """A masked tile may reach past its tensor, so bounds are checked only when it is used."""

    base: torch.Tensor
    offset: int
    sizes: list[int]
    strides: list[int]
    view: torch.Tensor | None = None

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "_Memref":
        return cls(tensor, tensor.storage_offset(), [*tensor.shape], [*tensor.stride()], tensor)

    @property
    def tensor(self) -> torch.Tensor:
        if self.view is None:
            self.view = self.base.as_strided(self.sizes, self.strides, self.offset)
        return self.view


def execute(launch: Launch, compiled: Compiled, cores: int) -> list[Operations]:
    """Run a launch, which writes to its tensors. The first axis of its grid counts fastest."""
    grid = [*launch.grid, 1, 1][:3]
    arguments = [launch.values[name] for name in launch.types]
    arguments = [_Memref.of(each) if torch.is_tensor(each) else each for each in arguments]
    # Three arguments of the runtime lead, and the grid follows.
    values = {f"%arg{i}": value for i, value in enumerate([None] * 3 + arguments + grid)}
    programs: list[Operations] = [Counter() for _ in range(math.prod(grid))]
    machine = _Machine(compiled.hivm, values, programs)
    # A kernel that never asks for its program's id gets no loop over programs.
    is_folded = compiled.is_folded and "get_block_idx" in compiled.hivm
    function, *others = hivm.parse(compiled.hivm)
    if others:
        raise NotImplementedError("The matrix unit's code cannot be run on the host.")
    run = machine.region(function.body, is_folded)
    with torch.inference_mode():
        for block in range(min(cores, len(programs)) if is_folded else len(programs)):
            machine.block, machine.counts = block, programs[block]
            run()
    values.clear()  # The closures are in a cycle, which would keep the tensors alive.
    return programs


def _names(text: str) -> list[str]:
    return re.findall(hivm.VALUE, text)


_scalar_tensor = functools.lru_cache(maxsize=1024, typed=True)(torch.tensor)


def _as_tensor(value: _Memref | int | float) -> torch.Tensor:
    return value.tensor if isinstance(value, _Memref) else _scalar_tensor(value)


class _Machine:
    def __init__(self, ir: str, values: dict[str, object], programs: list[Operations]) -> None:
        self.maps = dict(re.findall(r"^(#map\d*) = affine_map<(.*)>$", ir, re.MULTILINE))
        self.values = values
        self.programs = programs
        self.block = 0
        self.counts: Operations = Counter()

    def region(self, lines: list[hivm.Line], is_folded: bool = False) -> Callable[[], list]:
        """A function that runs the lines, and returns what they yield."""
        values = self.values
        steps: list[Step] = []
        yielded: list[str] = []
        for line in lines:
            results, name, text = re.match(r"(?:(%[^=]*) = )?([\w.^]*) ?(.*)", line.text).groups("")
            if name in ("scf.yield", "scf.condition"):
                yielded = _names(text)
            elif name == "scf.for":
                steps.append(self._bind(results, self._for(line, text, is_folded)))
            elif name == "scf.while":
                steps.append(self._bind(results, self._while(line, text)))
            elif name == "scf.if":
                steps.append(self._bind(results, self._if(line, text)))
            elif name == "memref.extract_strided_metadata":
                steps.append(self._bind(results, self._metadata(text)))
            elif results:
                steps.append(self._assign(results, *self._expression(name, text)))
            elif name not in _IGNORED and not name.startswith("^"):
                steps.append(self._statement(name.removeprefix("hivm.hir."), text))

        def run() -> list:
            for step in steps:
                step()
            return [values[name] for name in yielded]

        return run

    def _assign(self, result: str, function: Callable, operands: list[str]) -> Step:
        values, fetch = self.values, self.values.__getitem__

        def assign() -> None:
            values[result] = function(*map(fetch, operands))

        return assign

    def _bind(self, results: str, compute: Callable[[], list]) -> Step:
        first, _, count = results.partition(":")
        names = [f"{first}#{index}" for index in range(int(count))] if count else _names(results)
        return lambda: self.values.update(zip(names, compute(), strict=True))

    def _for(self, line: hivm.Line, text: str, is_over_programs: bool) -> Callable[[], list]:
        """The outermost loop of a folded kernel takes a core through its programs."""
        values, body = self.values, self.region(line.body)
        index, start, stop, step, *pairs = _names(text)

        def run() -> list:
            carried = [values[name] for name in pairs[1::2]]
            for position in range(values[start], values[stop], values[step]):
                if is_over_programs:
                    self.counts = self.programs[position]
                values[index] = position
                values.update(zip(pairs[::2], carried, strict=True))
                carried = body()
            return carried

        return run

    def _while(self, line: hivm.Line, text: str) -> Callable[[], list]:
        values, test, body = self.values, self.region(line.body), self.region(line.otherwise)
        pairs, arguments = _names(text), _names(line.otherwise[0].text)

        def run() -> list:
            carried = [values[name] for name in pairs[1::2]]
            while True:
                values.update(zip(pairs[::2], carried, strict=True))
                goes_on, *carried = test()
                if not goes_on:
                    return carried
                values.update(zip(arguments, carried, strict=True))
                carried = body()

        return run

    def _if(self, line: hivm.Line, text: str) -> Callable[[], list]:
        then, otherwise = self.region(line.body), self.region(line.otherwise)
        (condition,) = _names(text)
        return lambda: then() if self.values[condition] else otherwise()

    def _metadata(self, text: str) -> Callable[[], list]:
        (name,) = _names(text)

        def run() -> list:
            source = self.values[name]
            offset = source.offset - source.base.storage_offset()
            return [source, offset, *source.sizes, *source.strides]

        return run

    def _expression(self, operation: str, text: str) -> tuple[Callable, list[str]]:
        """A function, and the names of its arguments."""
        dialect, _, name = operation.rpartition(".")
        operands = _names(text)
        if name == "get_block_idx":
            return lambda: self.block, []
        if name == "constant":
            value = operations.constant(text)
            return lambda: value, []
        if dialect in ("arith", "math"):
            return operations.scalar(name, text), operands
        if dialect == "affine":
            inputs, outputs = self.maps[text.partition("(")[0]].split(" -> ")
            parameters = ", ".join(re.findall(r"[ds]\d+", inputs))
            outputs = outputs[1:-1].replace("floordiv", "//").replace("mod", "%")
            pick = "max" if name == "max" else "min"
            return eval(f"lambda {parameters}: {pick}([{outputs}])"), operands
        return self._memory(name, text)

    def _lists(self, text: str) -> Callable[[], list[list[int]]]:
        """The offsets, sizes and strides in square brackets."""
        groups = re.findall(r"\[[^\]]*\]", text.partition(" : ")[0])
        source = re.sub(hivm.VALUE, r"values['\g<0>']", ", ".join(groups))
        return eval(f"lambda: [{source}]", {"values": self.values})

    def _memory(self, name: str, text: str) -> tuple[Callable, list[str]]:
        *sizes, kind = re.findall(r"memref<([\w?]+)", text)[-1].split("x")
        shape, dtype = [int(size.replace("?", "-1")) for size in sizes], operations.DTYPES[kind]
        operands = _names(text)
        if name in ("pointer_cast", "alloca"):
            buffer = _Memref.of(torch.zeros(shape, dtype=dtype))
            return lambda: buffer, []
        if name == "load":
            is_transfer = "<gm>" in text

            def load(source: _Memref, *index: int) -> int | float:
                if is_transfer:
                    self.counts["load", 1, dtype.itemsize] += 1
                return source.tensor[index].item()

            return load, operands
        if name == "cast":
            return lambda source: source, operands
        if name == "bitcast":
            return lambda source: _Memref.of(source.tensor.view(dtype)), operands
        if name in ("collapse_shape", "expand_shape"):

            def reshape(source: _Memref) -> _Memref:
                view = source.tensor.view(shape)
                return _Memref(source.base, source.offset, [*view.shape], [*view.stride()], view)

            return reshape, operands[:1]
        lists = self._lists(text)

        def reinterpret_cast(source: _Memref) -> _Memref:
            (offset,), sizes, strides = lists()
            return _Memref(source.base, source.base.storage_offset() + offset, sizes, strides)

        def subview(source: _Memref) -> _Memref:
            offsets, sizes, steps = lists()
            offset = source.offset + sum(map(operator.mul, offsets, source.strides))
            strides = [*map(operator.mul, steps, source.strides)]
            while len(sizes) > len(shape):
                del strides[sizes.index(1)], sizes[sizes.index(1)]
            return _Memref(source.base, offset, sizes, strides)

        return {"reinterpret_cast": reinterpret_cast, "subview": subview}[name], operands[:1]

    def _statement(self, name: str, text: str) -> Step:
        values = self.values
        if name == "pipe_barrier":

            def wait() -> None:
                self.counts[name, 0, 0] += 1

            return wait
        if name == "memref.store":
            value, target, *index = _names(text)
            is_transfer = "<gm>" in text

            def store() -> None:
                tensor = values[target].tensor
                tensor[tuple(values[each] for each in index)] = values[value]
                if is_transfer:
                    self.counts["store", 1, tensor.element_size()] += 1

            return store
        return self._vector_statement(name, text)

    def _vector_statement(self, name: str, text: str) -> Step:
        """It is counted by its largest operand, so that a reduction is not free."""
        values = self.values
        given = re.search(r"\bins\((.*?) : ", text)
        input_names = _names(given[1]) if given else []
        output_names = _names(re.search(r"\bouts\((.*?) : ", text)[1])
        if name == "varange":
            lists = self._lists(text)

            def compute() -> torch.Tensor:
                (start,), steps = lists()
                ramps = map(torch.arange, values[output_names[0]].sizes)
                lanes = torch.meshgrid(*ramps, indexing="ij")
                return start + sum(map(operator.mul, steps, lanes))
        else:
            compute = operations.vector(name, text)

        def run() -> None:
            inputs = [_as_tensor(values[each]) for each in input_names]
            outputs = [values[each].tensor for each in output_names]
            results = compute(*inputs)
            if len(outputs) == 1:
                results = [results]
            for output, result in zip(outputs, results, strict=True):
                output.copy_(result)
            tiles = [tile for tile in inputs + outputs if tile.dim()]
            elements = max(map(torch.numel, tiles))
            self.counts[name, elements, max(map(torch.Tensor.element_size, tiles))] += 1

        return run
