"""Triton IR as a tree, read from MLIR's generic syntax, in which every operation looks alike."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from tools.kernel_check import toolchain

_OPERATION = re.compile(r'(?:(%\w+)(?::(\d+))? = )?"([\w.]+)"\(([^)]*)\)(?:\[([^\]]*)\])?(.*)')
_VALUE = r"%[\w#]+"


@dataclass
class Operation:
    name: str
    results: list[str]
    operands: list[str]
    successors: list[str]
    text: str
    """Its attributes, types and location."""
    regions: list[list["Block"]] = field(default_factory=list)

    @property
    def types(self) -> tuple[list[str], list[str]]:
        """Those of its operands, and of its results."""
        signature = self.text.partition(" loc(")[0].rpartition(" : (")[2]
        operands, _, results = signature.partition(") -> ")
        return operands.split(", "), results.strip("()").split(", ")

    @property
    def source_line(self) -> str:
        """The innermost, where the operation was inlined."""
        found = re.search(r'"([^"]+)":(\d+):\d+', self.text)
        return f"{Path(found[1]).name}:{found[2]}" if found else "an unknown line"

    def attribute(self, name: str) -> str:
        return re.search(rf'\b{name} = [@"]*([^ ,"}}]+)', self.text)[1]


@dataclass
class Block:
    label: str = ""
    arguments: dict[str, str] = field(default_factory=dict)
    """Each one's type."""
    operations: list[Operation] = field(default_factory=list)


def functions(source_ir: str) -> list[Operation]:
    """The kernel, and after it any function that could not be inlined."""
    generic = toolchain.transform(
        source_ir,
        "--inline",
        "--canonicalize",
        "--symbol-dce",
        "--mlir-print-op-generic",
        "--mlir-print-debuginfo",
        "--mlir-print-local-scope",
    )
    root = Operation("file", [], [], [], "", [[Block()]])
    enclosing = [root]
    for line in map(str.strip, generic.splitlines()):
        parent = enclosing[-1]
        if line.startswith("^"):
            arguments = dict(re.findall(rf"({_VALUE}): (\S+) loc", line))
            if not parent.regions[-1][-1].label and not parent.regions[-1][-1].operations:
                parent.regions[-1].pop()  # An entry block has a label only if it has arguments.
            parent.regions[-1].append(Block(re.match(r"\^\w+", line)[0], arguments))
        elif line == "}, {":
            parent.regions.append([Block()])
        elif line.startswith("})"):
            enclosing.pop().text += line
        elif line:
            operation = _parse(line)
            parent.regions[-1][-1].operations.append(operation)
            if line.endswith("({"):
                operation.regions.append([Block()])
                enclosing.append(operation)
    (module,) = root.regions[0][0].operations
    return module.regions[0][0].operations


def _parse(line: str) -> Operation:
    result, count, name, operands, successors, text = _OPERATION.match(line).groups("")
    if count:
        results = [f"{result}#{index}" for index in range(int(count))]
    else:
        results = [result] if result else []
    labels = re.findall(r"\^\w+", successors)
    return Operation(name, results, re.findall(_VALUE, operands), labels, text)
