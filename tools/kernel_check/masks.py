"""Find loads that rely on a mask which Huawei's compiler drops, and so read outside their tensors.

It keeps the mask of a contiguous load if it can read it as a range. A scalar load, a gather or
any other load runs whole and is selected from afterwards. Such a load passes only if its own mask
also sets its offsets to zero, or if it is a gather that caps them.
"""

import functools
import re
import subprocess
from dataclasses import dataclass

from tools.kernel_check import toolchain

_PASSES = ("--discrete-mask-access-conversion", "--triton-to-annotation", "--triton-to-unstructure")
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


@functools.cache
def unguarded_loads(ttir: str) -> tuple[str, ...]:
    kept, values, faults = _lines_that_keep_a_mask(ttir), {}, []
    for number, line in enumerate(ttir.splitlines(), start=1):
        if found := re.match(r"\s*(%\w+)(?::\d+)? = \"?([\w.]+)(.*)", line):
            name, operation, text = found.groups()
            operands = [values.setdefault(each, _Value()) for each in re.findall(r"%\w+", text)]
            values[name] = _Value(operation, tuple(operands), text)
            if operation == "tt.load" and len(operands) > 1 and number not in kept:
                address, mask = operands[:2]
                is_guarded = _lanes_are_guarded if "tensor<" in text else _scalar_is_guarded
                if not mask.is_literal("true") and not is_guarded(address, mask.source):
                    faults.append("a load loses its mask, and may read outside its tensor")
    return tuple(faults)


def _lines_that_keep_a_mask(ttir: str) -> set[int]:
    command = [toolchain.ADAPTER, *_PASSES, "--mlir-print-debuginfo", "--mlir-print-local-scope"]
    run = subprocess.run(command, input=ttir, capture_output=True, text=True, check=True)
    return set(map(int, re.findall(r'tt\.load %\S+, .*tensor<.*"<stdin>":(\d+)', run.stdout)))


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


def _scalar_is_guarded(address: _Value, mask: _Value) -> bool:
    address = address.source
    return address.operation == "tt.addptr" and _is_zeroed(address.operands[1].source, mask)


def _lanes_are_guarded(value: _Value, mask: _Value) -> bool:
    """Whether all that differs between lanes is zeroed by the mask, or capped by a scalar."""
    if value.operation == "arith.minsi":
        return any(bound.operation in ("tt.splat", "arith.constant") for bound in value.operands)
    if value.operation in ("tt.splat", "arith.constant") or _is_zeroed(value, mask):
        return True
    combines = value.operation in (*_RESHAPING, "tt.addptr", "arith.addi", "arith.muli")
    return combines and all(_lanes_are_guarded(operand, mask) for operand in value.operands)
