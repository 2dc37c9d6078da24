"""Find the masks that Huawei's compiler drops or widens.

It keeps the part of a mask that it can read as a range. A vector load ignores the rest and is
selected from afterwards, so it may read outside its tensor. Such a load passes only if its own mask
also sets its offsets to zero, or if it is a gather that caps them. A contiguous store becomes a
load, a select and a store of the whole tile.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from tools.kernel_check import toolchain

# The adapter's first passes, which decide it. Their marks are gone after the later ones.
_PASSES = (
    "--triton-control-flow-opt",
    "--triton-to-structured",
    "--discrete-mask-access-conversion",
    "--triton-to-annotation",
    "--triton-to-unstructure",
)
_RESHAPING = ("tt.splat", "tt.broadcast", "tt.expand_dims", "arith.extsi", "tt.bitcast")


@dataclass(eq=False)
class _Value:
    operation: str = "argument"
    operands: tuple["_Value", ...] = ()
    text: str = ""

    @property
    def source(self) -> "_Value":
        return self.operands[0].source if self.operation in _RESHAPING else self

    def is_literal(self, pattern: str) -> bool:
        literal = re.match(rf" (dense<)?{pattern}(>| |$)", self.source.text)
        return self.source.operation == "arith.constant" and bool(literal)


def lost_masks(ttir: str) -> Iterator[str]:
    adapted = toolchain.transform(
        ttir, *_PASSES, "--mlir-print-debuginfo", "--mlir-print-local-scope"
    )
    if re.search(r"tt\.store .*\{DiscreteMask\}", adapted):
        yield "a masked store rewrites its whole tile, racing with other programs"
    # A load that lost any of its mask has gained a select, and one without the passes' marks.
    lost = set(map(int, re.findall(r'arith\.select [^{\n]*"<stdin>":(\d+)', adapted)))
    values: dict[str, _Value] = {}
    for number, line in enumerate(ttir.splitlines(), start=1):
        if found := re.match(r"\s*(%\w+)(?::\d+)? = \"?([\w.]+)(.*)", line):
            name, operation, text = found.groups()
            operands = [values.setdefault(each, _Value()) for each in re.findall(r"%\w+", text)]
            values[name] = _Value(operation, tuple(operands), text)
            if operation == "tt.load" and number in lost:
                address, mask = operands[:2]
                if not _lanes_are_guarded(address, mask.source):
                    yield "a load loses its mask, and may read outside its tensor"


def _is_zeroed(offset: _Value, mask: _Value) -> bool:
    """Whether `offset` is 0 wherever `mask` is false."""
    if offset.operation == "tt.load" and len(offset.operands) == 3:
        return offset.operands[1].source is mask and offset.operands[2].is_literal("0")
    if offset.operation != "arith.select":
        return False
    condition, chosen, otherwise = offset.operands
    if mask.operation == "arith.xori" and mask.operands[1].is_literal("true"):
        return condition.source is mask.operands[0] and chosen.is_literal("0")
    return condition.source is mask and otherwise.is_literal("0")


def _lanes_are_guarded(value: _Value, mask: _Value) -> bool:
    """Whether all that differs between lanes is zeroed by the mask, or capped by a scalar."""
    if value.operation == "arith.minsi":
        return any(bound.operation in ("tt.splat", "arith.constant") for bound in value.operands)
    if value.operation in ("tt.splat", "arith.constant") or _is_zeroed(value, mask):
        return True
    combines = value.operation in (*_RESHAPING, "tt.addptr", "arith.addi", "arith.muli")
    return combines and all(_lanes_are_guarded(operand, mask) for operand in value.operands)
