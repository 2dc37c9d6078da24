"""Find int32 offsets that can overflow, by interval analysis of a kernel's Triton IR.

Every integer gets a range that holds all of its values, in all lanes and programs, for this launch
and for any smaller one. An operation whose exact result may not fit its type marks that result, and
all that is computed from it. A marked value is a fault once it is part of an address or a mask, or
is stored, as a slot is. So a hash may wrap on its way to a float.

Both sides of a branch are taken, and an operation with no rule here may give any value of its type.
All that is assumed is in `contents.py`: chiefly, what a kernel can load from each tensor.
"""

import functools
import graphlib
import itertools
import math
import operator
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import triton

from tools.kernel_check import contents, ttir
from tools.kernel_check.launches import Launch
from tools.kernel_check.ttir import Block, Operation

# A loop of more turns is not followed to its end: what still grows after a few may be anything.
_MAX_TURNS = 20
_FEW_TURNS = 3
# Two of arith.cmpi's predicates.
_SIGNED_LESS = "2"
_SIGNED_GREATER = "4"


@dataclass(frozen=True)
class Range:
    low: int = 0
    high: int = 0
    overflows: frozenset[str] = frozenset()
    """The source lines at which it may have wrapped."""
    tensors: frozenset[str] = frozenset()
    """For a pointer, the parameters that it may point into."""

    def __or__(self, other: "Range") -> "Range":
        return Range(
            low=min(self.low, other.low),
            high=max(self.high, other.high),
            overflows=self.overflows | other.overflows,
            tensors=self.tensors | other.tensors,
        )


def overflows(source_ir: str, launch: Launch) -> list[str]:
    kernel, *helpers = ttir.functions(source_ir)
    analysis = _Analysis(
        grid=(*launch.grid, 1, 1),
        helpers={each.attribute("sym_name"): each for each in helpers},
        largest_from_float=contents.FROM_FLOATS.get(kernel.attribute("sym_name")),
    )
    arguments = []
    for name in launch.types:
        size = launch.sizes.get(name, 0)
        arguments.append(Range(min(size, 0), max(size, 0), tensors=frozenset([name])))
    analysis.run(kernel.regions[0], arguments)
    return [f"an int32 offset can overflow at {line}" for line in sorted(analysis.faults)]


def _bits(kind: str) -> int | None:
    """The width of an integer, or of a tensor's integers."""
    found = re.fullmatch(r"(?:tensor<(?:\d+x)*)?i(\d+)>?", kind)
    return int(found[1]) if found else None


def _anything(kind: str) -> Range:
    bits = _bits(kind)
    if bits is None:
        return Range()
    if bits == 1:
        return Range(0, 1)
    return Range(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def _fits(exact: Range, kind: str) -> bool:
    whole = _anything(kind)
    return whole.low <= exact.low and exact.high <= whole.high


def _corners(function: Callable[[int, int], int], a: Range, b: Range) -> Range:
    """The range of a function that is monotonic in each argument."""
    results = [function(x, y) for x in (a.low, a.high) for y in (b.low, b.high)]
    return Range(min(results), max(results))


def _divide_towards_zero(x: int, y: int) -> int:
    return x // y if x >= 0 else -(-x // y)


def _quotient(a: Range, b: Range) -> Range:
    if b.low < 0:
        largest = max(-a.low, a.high)
        return Range(-largest, largest)
    divisor = Range(max(b.low, 1), max(b.high, 1))
    return _corners(_divide_towards_zero, a, divisor)


def _clamp(value: int, least: int, most: int) -> int:
    return min(max(value, least), most)


def _remainder(a: Range, b: Range) -> Range:
    largest = max(-b.low, b.high, 1) - 1
    return Range(_clamp(a.low, -largest, 0), _clamp(a.high, 0, largest))


def _shift(function: Callable[[int, int], int], a: Range, b: Range) -> Range:
    return _corners(function, a, Range(_clamp(b.low, 0, 64), _clamp(b.high, 0, 64)))


def _bitwise(a: Range, b: Range) -> Range:
    """No result needs more bits than the wider operand."""
    limit = 1 << max(a.high, b.high, ~a.low, ~b.low).bit_length()
    return Range(0 if min(a.low, b.low) >= 0 else -limit, limit - 1)


def _and(a: Range, b: Range) -> Range:
    bounds = [each.high for each in (a, b) if each.low >= 0]
    return Range(0, min(bounds)) if bounds else _bitwise(a, b)


def _unchanged(source: Range, *_: Range) -> Range:
    return source


_RULES: dict[str, Callable[..., Range]] = {
    "tt.splat": _unchanged,
    "tt.unsplat": _unchanged,
    "tt.broadcast": _unchanged,
    "tt.expand_dims": _unchanged,
    "tt.reshape": _unchanged,
    "tt.trans": _unchanged,
    "tt.split": _unchanged,
    "tt.gather": _unchanged,
    "arith.extsi": _unchanged,
    "arith.trunci": _unchanged,
    "arith.addi": functools.partial(_corners, operator.add),
    "arith.subi": functools.partial(_corners, operator.sub),
    "arith.muli": functools.partial(_corners, operator.mul),
    "arith.minsi": functools.partial(_corners, min),
    "arith.maxsi": functools.partial(_corners, max),
    "arith.shli": functools.partial(_shift, operator.lshift),
    "arith.shrsi": functools.partial(_shift, operator.rshift),
    "arith.divsi": _quotient,
    "arith.remsi": _remainder,
    "arith.andi": _and,
    "arith.ori": _bitwise,
    "arith.xori": _bitwise,
    "tt.join": operator.or_,
    "tt.cat": operator.or_,
}
# Each equals its signed twin while no operand has its top bit set.
_UNSIGNED = {
    "arith.extui": "arith.extsi",
    "arith.minui": "arith.minsi",
    "arith.maxui": "arith.maxsi",
    "arith.shrui": "arith.shrsi",
    "arith.divui": "arith.divsi",
    "arith.remui": "arith.remsi",
}
_ACCESSES = ("tt.load", "tt.store", "tt.atomic_rmw", "tt.atomic_cas")


@dataclass
class _Analysis:
    grid: tuple[int, ...]
    helpers: dict[str, Operation]
    largest_from_float: int | None
    values: dict[str, Range] = field(default_factory=dict)
    definitions: dict[str, Operation] = field(default_factory=dict)
    faults: set[str] = field(default_factory=set)

    def run(self, region: list[Block], arguments: list[Range]) -> list[Range]:
        """Follow every path through a region, and return all that it may yield."""
        blocks = {block.label: block for block in region if block.operations}
        edges = {label: block.operations[-1].successors for label, block in blocks.items()}
        entering = {region[0].label: [arguments]}
        exits = []
        # Triton's loops are regions of their own, so branches only lead forward.
        successors_first = list(graphlib.TopologicalSorter(edges).static_order())
        for label in reversed(successors_first):
            *body, last = blocks[label].operations
            self.values.update(zip(blocks[label].arguments, _join(entering[label]), strict=True))
            for operation in body:
                self.definitions.update(dict.fromkeys(operation.results, operation))
                self.values.update(zip(operation.results, self._results(operation), strict=True))
            passed = [self.values[name] for name in last.operands]
            if not last.successors:
                exits.append(passed)
            remaining = iter(passed[1:] if last.name == "cf.cond_br" else passed)
            for successor in last.successors:
                taken = itertools.islice(remaining, len(blocks[successor].arguments))
                entering.setdefault(successor, []).append(list(taken))
        return _join(exits)

    def _results(self, operation: Operation) -> list[Range]:
        operands = [self.values[name] for name in operation.operands]
        match operation.name:
            case "scf.if":
                return _join([self.run(region, []) for region in operation.regions])
            case "scf.for":
                return self._for(operation, *operands)
            case "scf.while":
                return self._while(operation, operands)
            case "tt.reduce" | "tt.scan":
                return self._combine(operation, operands)
            case "tt.call":
                callee = replace(self, values={}, definitions={})
                return callee.run(self.helpers[operation.attribute("callee")].regions[0], operands)
            case "arith.select":
                return [self._select(operation)]
        if operation.regions:
            raise NotImplementedError(f"cannot follow {operation.name} at {operation.source_line}")
        wrapped_at = frozenset(line for operand in operands for line in operand.overflows)
        if operation.name in _ACCESSES:
            holds_bits = not operands[0].tensors.isdisjoint(contents.BIT_FIELDS)
            if holds_bits:  # Only the address counts.
                self.faults |= operands[0].overflows
            else:
                self.faults |= wrapped_at
            return [self._loaded(operation, operands)] if operation.results else []
        kinds = operation.types[1] if operation.results else []
        return [self._computed(operation, operands, kind, wrapped_at) for kind in kinds]

    def _computed(
        self, operation: Operation, operands: list[Range], kind: str, wrapped_at: frozenset[str]
    ) -> Range:
        tensors = frozenset(name for operand in operands for name in operand.tensors)
        if "ptr" in kind:
            if operation.name == "tt.addptr":
                tensors = operands[0].tensors
            return Range(overflows=wrapped_at, tensors=tensors)
        bits = _bits(kind)
        whole = _anything(kind)
        if bits is None:
            return whole
        if bits > 1 and _bits(operation.types[0][0]) == 1:
            wrapped_at = frozenset()  # A comparison's outcome is a fault only as a mask.
        exact = self._exact(operation, operands) if bits > 1 else None
        if exact and not _fits(exact, kind):
            exact = None
            if bits < 64 and not wrapped_at:
                wrapped_at = frozenset([operation.source_line])
        return replace(exact or whole, overflows=wrapped_at, tensors=tensors)

    def _exact(self, operation: Operation, operands: list[Range]) -> Range | None:
        """The range of the result if integers had no width, where a rule gives one."""
        name = operation.name
        if name == "arith.constant":
            literal = re.search(r"value = (?:dense<)?(-?\d+)>? :", operation.text)
            return Range(int(literal[1]), int(literal[1])) if literal else None
        if name == "tt.make_range":
            return Range(int(operation.attribute("start")), int(operation.attribute("end")) - 1)
        if name == "tt.get_program_id":
            return Range(0, max(self.grid[int(operation.attribute("axis"))] - 1, 0))
        if name == "tt.get_num_programs":
            return Range(1, max(self.grid[int(operation.attribute("axis"))], 1))
        if name == "arith.fptosi" and self.largest_from_float is not None:
            return Range(-1, self.largest_from_float)
        if name == "arith.extsi" and _bits(operation.types[0][0]) == 1:
            return Range(-1, 0)
        if name in _UNSIGNED and all(each.low >= 0 for each in operands):
            name = _UNSIGNED[name]
        return _RULES[name](*operands) if name in _RULES else None

    def _select(self, operation: Operation) -> Range:
        """`if x < y: x = y` is a maximum, and `if x > y: x = y` a minimum."""
        condition, chosen, otherwise = operation.operands
        either = self.values[chosen] | self.values[otherwise]
        comparison = self.definitions.get(condition)
        if comparison and comparison.name == "arith.cmpi":
            pick = {_SIGNED_LESS: max, _SIGNED_GREATER: min}.get(comparison.attribute("predicate"))
            if pick and comparison.operands == [otherwise, chosen]:
                exact = _corners(pick, self.values[chosen], self.values[otherwise])
                return replace(either, low=exact.low, high=exact.high)
        return either

    def _loaded(self, operation: Operation, operands: list[Range]) -> Range:
        (kind,) = operation.types[1]
        tensors = operands[0].tensors
        whole = _anything(kind)
        bounds = [contents.bounds(name) for name in tensors]
        if not _bits(kind) or not bounds or None in bounds or operation.name != "tt.load":
            loaded = whole
        else:
            low, high = min(low for low, _ in bounds), max(high for _, high in bounds)
            loaded = Range(max(low, whole.low), min(high, whole.high))
            if len(operands) == 3:  # The value of the lanes that are masked out.
                loaded |= operands[2]
        # What is loaded may be an address itself.
        return replace(loaded, tensors=frozenset(f"*{name}" for name in tensors))

    def _for(
        self, operation: Operation, start: Range, stop: Range, step: Range, *carried: Range
    ) -> list[Range]:
        """Triton turns a loop that counts down into one that counts up."""
        bounds = start | stop | step
        index = replace(bounds, low=start.low, high=max(start.low, stop.high - 1))
        turns = max(triton.cdiv(stop.high - start.low, max(step.low, 1)), 0)
        (body,) = operation.regions
        kinds = operation.types[1]
        counters: dict[int, Range] = {}

        def turn(state: list[Range]) -> list[Range]:
            yielded = self.run(body, [index, *state])
            for place, counter in counters.items():
                yielded[place] = replace(yielded[place], low=counter.low, high=counter.high)
            return yielded

        faults_before = set(self.faults)
        state = _repeat(turn, list(carried), kinds, turns)
        if turns <= _MAX_TURNS or state == list(carried):
            return state
        # That pass bounded what each turn adds to a counter. So bound the counters, and go again.
        _, *names_before = body[0].arguments  # The first is the loop's index.
        names_after = body[0].operations[-1].operands
        for place, (before, after) in enumerate(zip(names_before, names_after, strict=True)):
            origins = [carried[place]]
            growth = _corners(operator.mul, self._growth(before, after, origins), Range(0, turns))
            counter = _corners(operator.add, functools.reduce(operator.or_, origins), growth)
            if _bits(kinds[place]) not in (None, 1) and _fits(counter, kinds[place]):
                counters[place] = counter
        self.faults.intersection_update(faults_before)
        return _repeat(turn, list(carried), kinds, turns)

    def _growth(self, before: str, after: str, origins: list[Range]) -> Range:
        """What a turn adds to `before`, or to one of the `origins` that it puts in its place."""
        operation = self.definitions.get(after)
        match operation.name if operation else None:
            case "arith.addi" | "arith.subi":
                first, second = operation.operands
                growth = self._growth(before, first, origins)
                return _RULES[operation.name](growth, self.values[second])
            case "arith.select":
                first, second = operation.operands[1:]
            case "scf.if":
                place = operation.results.index(after)
                first, second = (arm[0].operations[-1].operands[place] for arm in operation.regions)
            case _:
                if after != before:
                    origins.append(self.values[after])
                return Range()
        return self._growth(before, first, origins) | self._growth(before, second, origins)

    def _while(self, operation: Operation, carried: list[Range]) -> list[Range]:
        condition, body = operation.regions

        def passed_on(state: list[Range]) -> list[Range]:
            _goes_on, *values = self.run(condition, state)
            return values

        state = _repeat(
            turn=lambda state: self.run(body, passed_on(state)),
            state=carried,
            kinds=operation.types[0],
            turns=math.inf,
        )
        return passed_on(state)

    def _combine(self, operation: Operation, operands: list[Range]) -> list[Range]:
        """Each turn doubles the number of lanes that a result may combine."""
        shape = re.findall(r"(\d+)x", operation.types[0][0])
        turns = (int(shape[int(operation.attribute("axis"))]) - 1).bit_length()
        (body,) = operation.regions
        return _repeat(
            turn=lambda state: self.run(body, state + state),
            state=operands,
            kinds=operation.types[0],
            turns=turns,
        )


def _join(alternatives: list[list[Range]]) -> list[Range]:
    return [functools.reduce(operator.or_, each) for each in zip(*alternatives, strict=True)]


def _repeat(
    turn: Callable[[list[Range]], list[Range]], state: list[Range], kinds: list[str], turns: float
) -> list[Range]:
    """All that `state` may be after at most `turns` turns."""
    done = 0
    while done < turns:
        grown = _join([state, turn(state)])
        if grown == state:
            break
        done += 1
        if turns > _MAX_TURNS and done >= _FEW_TURNS:
            turns = math.inf  # Go on until nothing changes.
            grown = [
                new if new == old else new | _anything(kind)
                for old, new, kind in zip(state, grown, kinds, strict=True)
            ]
        state = grown
    return state
