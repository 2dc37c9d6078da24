"""Translates one kernel from Triton IR's text to C. launcher.h runs its programs."""

import itertools
import re
from dataclasses import dataclass, field, replace
from pathlib import Path

from vllm_ascend.sim.triton.arithmetic import ATOMICS, COMPARISONS, EXPRESSIONS, expand
from vllm_ascend.sim.triton.values import (
    Type,
    Value,
    bits,
    flat_index,
    from_bits,
    literal,
    narrow,
    parse_types,
    strides,
    to_bits,
)

NAME = re.compile(r"%[\w.$-]+(?:#\d+)?")
STATEMENT = re.compile(r'(?:(%[^=]*) = )?"?([a-z_]+\.[a-z_.0-9]+)"?(.*)')
SYMBOL = r'@(?P<name>"[^"]*"|[\w.$]+)'
DEFINITION = re.compile(rf"^  tt\.func \w+ {SYMBOL}.*?^  }}", re.MULTILINE | re.DOTALL)
IGNORED = {"ttg.barrier", "gpu.barrier", "llvm.intr.assume", "tt.assert"}
# Huawei's compiler replaces NaN before such a reduction, so one over NaNs alone gives infinity.
NAN_STAND_INS = {"arith.maxnumf": "-__builtin_inff()", "arith.minnumf": "__builtin_inff()"}


@dataclass
class Statement:
    results: list[str]
    op: str
    text: str
    names: list[str]

    @property
    def types(self) -> list[Type]:
        return parse_types(self.text.rpartition(" : ")[2])

    def attribute(self, name: str) -> str:
        return re.findall(rf'\b{name} = "?([\w-]+)', self.text)[0]


@dataclass
class Function:
    """A kernel, or one call of a function that Triton did not inline, as it is translated."""

    lines: list[str]  # Those not yet translated, last first.
    results: list[Value]
    prefix: str  # Keeps its C labels apart from those of other calls.
    values: dict[str, Value] = field(default_factory=dict)
    block_arguments: dict[str, list[Value]] = field(default_factory=dict)


def translate(ir: str) -> str:
    return Translator(ir).source()


class Translator:
    def __init__(self, ir: str) -> None:
        self.definitions = {match["name"]: match[0] for match in DEFINITION.finditer(ir)}
        self.calls: list[Function] = []
        self.call_numbers = itertools.count()
        self.arrays: list[str] = []
        self.code: list[str] = []
        self.sites = 0

    @property
    def lines(self) -> list[str]:
        return self.calls[-1].lines

    @property
    def values(self) -> dict[str, Value]:
        return self.calls[-1].values

    def source(self) -> str:
        (kernel,) = (text for text in self.definitions.values() if "tt.func public" in text)
        for index, argument in enumerate(self.enter(kernel, results=[])):
            self.fill(argument, from_bits(argument.type.element, f"arguments[{index}]"))
        self.finish()
        return "\n".join(
            [
                Path(__file__).with_name("prelude.h").read_text(),
                f"static ptr spans[{self.sites + 1}][2];",
                "static int program(u64* arguments, i32* grid, i32* id, u32 number) {",
                *self.arrays,
                *self.code,
                "return 0; }",
                Path(__file__).with_name("launcher.h").read_text(),
            ]
        )

    # Values

    def new(self, type: Type, name: str = "", uniform: bool = False) -> Value:
        value = Value(f"v{len(self.arrays)}", type, uniform or type.size == 1)
        storage = "{} {}[1];" if value.uniform else "static {} {}[{}];"
        self.arrays.append(storage.format(type.element, value.name, type.size))
        self.values[name] = value
        return value

    def declare(self, text: str) -> list[Value]:
        pairs = re.findall(r"(%[\w.$-]+): ([^ ,)]+)", text)
        return [self.new(parse_types(type)[0], name) for name, type in pairs]

    def each(self, count: int, body: str) -> None:
        self.code.append(f"for (u32 i = 0; i < {count}; i++) {{ {body} }}")

    def fill(self, target: Value, expression: str) -> None:
        self.each(1 if target.uniform else target.type.size, f"{target['i']} = {expression};")

    def assign(self, targets: list[Value], sources: list[Value]) -> None:
        """In parallel, because a loop may swap what it carries."""
        copies = [self.new(source.type) for source in sources]
        for to, of in [*zip(copies, sources, strict=True), *zip(targets, copies, strict=True)]:
            self.fill(to, of["i"])

    def carry(self, names: list[str], sources: list[Value]) -> list[Value]:
        targets = [self.new(s.type, name) for name, s in zip(names, sources, strict=True)]
        self.assign(targets, sources)
        return targets

    def operands(self, statement: Statement) -> list[Value]:
        return [self.values[name] for name in statement.names]

    # Functions

    def enter(self, definition: str, results: list[Value]) -> list[Value]:
        """Starts on a function, and returns its parameters for the caller to fill."""
        header, *body = (line.split("  //")[0].strip() for line in definition.splitlines())
        function = Function(body[::-1], results, prefix=f"call{next(self.call_numbers)}_")
        self.calls.append(function)
        parameters = self.declare(header)
        for line in body:
            if line.startswith("^bb") and not line.startswith("^bb0"):
                function.block_arguments[re.split("[(:]", line)[0]] = self.declare(line)
        return parameters

    def finish(self) -> None:
        self.region()
        self.code.append(f"{self.label('end')}:;")
        self.calls.pop()

    def label(self, block: str) -> str:
        return self.calls[-1].prefix + block.removeprefix("^")

    def tt_call(self, s: Statement) -> None:
        """Triton cannot inline a function with an early return into a loop, so we do."""
        arguments, types = self.operands(s), parse_types(s.text.rpartition("->")[2])
        results = [self.new(type, name) for name, type in zip(s.results, types, strict=True)]
        definition = self.definitions[re.findall(SYMBOL, s.text)[0]]
        self.assign(self.enter(definition, results), arguments)
        self.finish()

    def tt_return(self, s: Statement) -> None:
        self.assign(self.calls[-1].results, self.operands(s))
        self.code.append(f"goto {self.label('end')};")

    # Control flow

    def region(self) -> list[Value]:
        """Translates up to the closing brace, which stays unread. Returns what it yields."""
        yielded: list[Value] = []
        while not self.lines[-1].startswith("}"):
            line = self.lines.pop()
            if line.startswith("^"):
                self.code.append(self.label(re.split("[(:]", line)[0]) + ":;")
                continue
            results, op, text = STATEMENT.findall(line)[0]
            if ":" in results:
                base, count = results.split(":")
                results = " ".join(f"{base}#{index}" for index in range(int(count)))
            statement = Statement(NAME.findall(results), op, text, NAME.findall(text))
            if op in ("scf.yield", "scf.condition", "tt.reduce.return", "tt.scan.return"):
                yielded = self.operands(statement)
            elif op in EXPRESSIONS or op in COMPARISONS:
                self.elementwise(statement)
            elif op not in IGNORED:
                method = getattr(self, op.replace(".", "_"), None)
                if method is None:
                    raise NotImplementedError(f"The software NPU cannot run Triton's {op}.")
                method(statement)
        return yielded

    def scf_for(self, s: Statement) -> None:
        start, end, step = (self.values[name] for name in s.names[1:4])
        carried = self.carry(s.names[4::2], [self.values[name] for name in s.names[5::2]])
        index = self.new(start.type, s.names[0])["0"]
        self.code.append(f"for ({index} = {start['0']}; {index} < {end['0']}; ")
        self.code.append(f"{index} += {step['0']}) {{")
        self.assign(carried, self.region())
        self.code.append(self.lines.pop()[0])
        self.values.update(zip(s.results, carried, strict=True))

    def scf_while(self, s: Statement) -> None:
        carried = self.carry(s.names[::2], [self.values[name] for name in s.names[1::2]])
        self.code.append("for (;;) {")
        condition, *forwarded = self.region()
        results = self.carry(s.results, forwarded)
        self.code.append(f"if (!{condition['0']}) break;")
        self.lines.pop()
        if self.lines[-1].startswith("^"):
            self.values.update(zip(NAME.findall(self.lines.pop()), results, strict=True))
        self.assign(carried, self.region())
        self.code.append(self.lines.pop()[0])

    def scf_if(self, s: Statement) -> None:
        types = parse_types(s.text.partition("->")[2])
        results = [self.new(type) for type in types]
        self.code.append(f"if ({self.operands(s)[0]['0']}) {{")
        self.assign(results, self.region())
        if "else" in self.lines.pop():
            self.code.append("} else {")
            self.assign(results, self.region())
            self.lines.pop()
        self.code.append("}")
        self.values.update(zip(s.results, results, strict=True))

    def cf_br(self, s: Statement) -> None:
        for label, passed in re.findall(r"(\^bb\d+)(\([^)]*\))?", s.text):
            conditional = s.op == "cf.cond_br" and s.text.index(label) == s.text.index("^")
            self.code.append(f"if ({self.values[s.names[0]]['0'] if conditional else 1}) {{")
            parameters = self.calls[-1].block_arguments[label]
            self.assign(parameters, [self.values[name] for name in NAME.findall(passed)])
            self.code.append(f"goto {self.label(label)}; }}")

    cf_cond_br = cf_br

    # Element-wise operations

    def result(self, s: Statement, type: Type, expression: str) -> None:
        uniform = all(operand.uniform for operand in self.operands(s))
        self.fill(self.new(type, s.results[0], uniform), expression)

    def elementwise(self, s: Statement) -> None:
        operands, type = self.operands(s), s.types[-1]
        template = EXPRESSIONS.get(s.op) or COMPARISONS[s.op][s.text.split(",")[0].strip()]
        if s.op in COMPARISONS:
            type = Type(type.shape, "i1")
        element = operands[0].type.element
        width = 64 if element == "ptr" else bits(element)
        self.result(
            s, type, narrow(type.element, expand(template, width, [o["i"] for o in operands]))
        )

    def arith_constant(self, s: Statement) -> None:
        text = s.text.split()[0].removeprefix("dense<").removesuffix(">")
        type = s.types[0] if " : " in s.text else Type((), "i1")
        self.result(s, type, narrow(type.element, literal(type.element, text)))

    def ub_poison(self, s: Statement) -> None:
        self.result(s, s.types[0], "0")

    def tt_bitcast(self, s: Statement) -> None:
        (source,), type = self.operands(s), s.types[-1]
        self.result(s, type, from_bits(type.element, to_bits(source.type.element, source["i"])))

    arith_bitcast = tt_bitcast

    def tt_extern_elementwise(self, s: Statement) -> None:
        function = s.attribute("symbol").replace("__nv_", "__builtin_").replace("isnanf", "isnan")
        self.result(s, s.types[-1], f"{function}({', '.join(o['i'] for o in self.operands(s))})")

    def tt_get_program_id(self, s: Statement) -> None:
        self.result(s, s.types[0], f"id[{'xyz'.index(s.text[1])}]")

    def tt_get_num_programs(self, s: Statement) -> None:
        self.result(s, s.types[0], f"grid[{'xyz'.index(s.text[1])}]")

    def tt_make_range(self, s: Statement) -> None:
        self.fill(self.new(s.types[0], s.results[0]), f"{s.attribute('start')} + i")

    # Shapes

    def tt_reshape(self, s: Statement) -> None:
        source = self.operands(s)[0]
        type = replace(source.type, shape=() if s.op == "tt.unsplat" else s.types[-1].shape)
        self.values[s.results[0]] = replace(source, type=type)

    tt_splat = tt_unsplat = tt_expand_dims = tt_reshape

    def tt_broadcast(self, s: Statement) -> None:
        (source,), (before, after) = self.operands(s), s.types
        steps = zip(strides(before.shape), before.shape, strict=True)
        self.result(s, after, source[flat_index(after.shape, [a * (n > 1) for a, n in steps])])

    def tt_trans(self, s: Statement) -> None:
        (source,), (before, after) = self.operands(s), s.types
        order = re.findall(r"array<i32: ([^>]*)>", s.text)[0].split(",")
        steps = [strides(before.shape)[int(axis)] for axis in order]
        self.result(s, after, source[flat_index(after.shape, steps)])

    def tt_join(self, s: Statement) -> None:
        even, odd = self.operands(s)
        self.fill(self.new(s.types[-1], s.results[0]), f"i % 2 ? {odd['i / 2']} : {even['i / 2']}")

    def tt_split(self, s: Statement) -> None:
        for offset, name in enumerate(s.results):
            self.fill(self.new(s.types[-1], name), self.operands(s)[0][f"2 * i + {offset}"])

    def tt_gather(self, s: Statement) -> None:
        source, indices = self.operands(s)
        steps = strides(source.type.shape)
        axis = int(s.attribute("axis"))
        step, steps[axis] = steps[axis], 0
        index = f"{flat_index(indices.type.shape, steps)} + {indices['i']} * {step}"
        self.fill(self.new(s.types[-1], s.results[0]), source[index])

    def upcoming_ops(self) -> list[str]:
        """The operations of the reduction's region that is about to be translated."""
        lines = itertools.takewhile(
            lambda line: "tt.reduce.return" not in line, reversed(self.lines)
        )
        return [STATEMENT.findall(line)[0][1] for line in lines if line.startswith("%")]

    def tt_reduce(self, s: Statement) -> None:
        """A scan too, which keeps every partial result."""
        inputs, axis, scans = self.operands(s), int(s.attribute("axis")), s.op == "tt.scan"
        shape = inputs[0].type.shape
        length, inner = shape[axis], strides(shape)[axis]
        kept = shape if scans else shape[:axis] + shape[axis + 1 :]
        results = [self.new(replace(source.type, shape=kept)) for source in inputs]
        arguments = self.declare(self.lines.pop())
        totals, items = arguments[: len(inputs)], arguments[len(inputs) :]
        combiner = [] if scans else self.upcoming_ops()
        step = f"({length - 1} - k)" if "reverse = true" in s.text else "k"
        at = f"(row / {inner} * {length} + {step}) * {inner} + row % {inner}"
        self.code.append(f"for (u32 row = 0; row < {inputs[0].type.size // length}; row++)")
        self.code.append(f"for (u32 k = 0; k < {length}; k++) {{")
        for item, source in zip(items, inputs, strict=True):
            self.fill(item, source[at])
        total, element = totals[0]["0"], items[0]["0"]
        starts, continues = "k == 0", "1"
        if len(combiner) == 1 and combiner[0] in NAN_STAND_INS:
            self.code.append(
                f"if ({element} != {element}) {element} = {NAN_STAND_INS[combiner[0]]};"
            )
        elif [each.type.element for each in inputs[1:]] == ["i32"] and "arith.cmpf" in combiner:
            # For tl.argmax and tl.argmin, the compiled code picks the first NaN if there is one.
            continues = f"{total} == {total}"
            starts = f"k == 0 || ({element} != {element} && {continues})"
        self.code.append(f"if ({starts}) {{")
        self.assign(totals, items)
        self.code.append(f"}} else if ({continues}) {{")
        self.assign(totals, self.region())
        self.code.append(self.lines.pop()[0])
        for result, so_far in zip(results, totals, strict=True):
            self.code.append(f"{result[at if scans else 'row']} = {so_far['0']};")
        self.code.append("}")
        self.values.update(zip(s.results, results, strict=True))

    tt_scan = tt_reduce

    def tt_dot(self, s: Statement) -> None:
        """The matrix unit sums in fp32, whatever the floats, and so rounds only its result."""
        left, right, addend = self.operands(s)
        type = s.types[-1]
        rows, depth = left.type.shape[-2:]
        columns = type.shape[-1]
        result = self.new(type, s.results[0])
        self.fill(result, addend["i"])
        first = f"(row / {rows} * {depth} + k) * {columns}"
        self.code.append(f"for (u32 row = 0; row < {type.size // columns}; row++)")
        self.code.append(f"for (u32 k = 0; k < {depth}; k++)")
        product = f"{left[f'row * {depth} + k']} * {right[f'{first} + i']}"
        self.each(columns, f"{result[f'row * {columns} + i']} += {product};")
        self.fill(result, narrow(type.element, result["i"]))

    # Memory

    def tt_addptr(self, s: Statement) -> None:
        base, offset = self.operands(s)
        size = max(1, bits(base.type.pointee) // 8)
        # An int32 offset has wrapped by now, as in Huawei's compiled code, and keeps its sign.
        self.result(s, s.types[0], f"{base['i']} + (i64){offset['i']} * {size}")

    def access(self, pointer: Value, mask: list[Value], body: str) -> None:
        """Runs `body` for each unmasked element, with its bounds-checked memory as `cell`."""
        width = max(8, bits(pointer.type.pointee))
        self.sites += 1
        self.each(
            pointer.type.size,
            f"if ({mask[0]['i'] if mask else 1}) {{ CHECK({self.sites}, {pointer['i']}, "
            f"{width // 8}) u{width}* cell = (u{width}*){pointer['i']}; {body} }}",
        )

    def tt_load(self, s: Statement) -> None:
        pointer, *rest = self.operands(s)
        element = pointer.type.pointee
        result = self.new(Type(pointer.type.shape, element), s.results[0])
        if rest:
            self.fill(result, rest[1]["i"] if len(rest) > 1 else "0")
        self.access(pointer, rest, f"WATCH(LOAD, 0) {result['i']} = {from_bits(element, '*cell')};")

    def tt_store(self, s: Statement) -> None:
        pointer, value, *mask = self.operands(s)
        self.access(pointer, mask, f"WRITE(STORE, {to_bits(value.type.element, value['i'])})")

    def tt_atomic_rmw(self, s: Statement) -> None:
        pointer, value, *mask = self.operands(s)
        element = value.type.element
        old = self.new(value.type, s.results[0])["i"]
        new = expand(ATOMICS[s.text.split(",")[0].strip()], bits(element), [old, value["i"]])
        body = f"{old} = {from_bits(element, '*cell')}; WRITE(ATOMIC, {to_bits(element, new)})"
        self.access(pointer, mask, body)
