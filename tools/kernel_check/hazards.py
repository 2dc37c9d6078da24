"""Find the operations that Huawei's compiler gets wrong on vectors, in Triton IR.

An unsigned `>>` becomes a signed one, and int32 division goes through fp32. Each is accepted only
where its operand provably stays in the range in which the substitute is exact. A reduction that
carries an index has been reported corrupt once programs are folded onto cores, and never passes.
"""

import math
import re
from collections.abc import Iterator

_FP32_EXACT = 2**24
_SAME_VALUES = ("tt.splat", "tt.broadcast", "tt.expand_dims", "tt.reshape", "arith.extsi")
_COMBINE = {"arith.addi": sum, "arith.muli": math.prod, "arith.maxsi": max}


def hazards(ttir: str, loaded_bounds: dict[int, int]) -> Iterator[str]:
    """`loaded_bounds` gives, by argument index, the largest value behind a pointer."""
    if re.search(r'%\w+:\d+ = "?tt\.reduce', ttir):
        yield "a reduction that carries an index"
    # The upper bound of each value that is known to be non-negative. A pointer has its pointee's.
    bounds: dict[str, float] = {f"%arg{index}": bound for index, bound in loaded_bounds.items()}
    for result, operation, rest in re.findall(r"(%\w+) = \"?([\w.]+)(.*)", ttir):
        operands = [bounds.get(name, math.inf) for name in re.findall(r"%[\w#]+", rest)]
        width = re.search(r": tensor<[\dx]+i(8|16|32)>$", rest)
        if width and operation == "arith.shrui" and operands[0] >= 2 ** (int(width[1]) - 1):
            yield "unsigned >> of a vector whose top bit may be set"
        if width and operation in ("arith.divsi", "arith.divui") and max(operands) > _FP32_EXACT:
            yield "int32 // of a vector that may exceed 2**24"
        bound = _bound(operation, rest, operands)
        # Sibling regions reuse names, so always overwrite. A sum that may wrap has no bound.
        limit = 2 ** (int(width[1]) - 1) if width else 2**31
        bounds[result] = bound if 0 <= bound < limit else math.inf


def _bound(operation: str, rest: str, operands: list[float]) -> float:
    if operation == "arith.constant":
        literal = re.match(r" (?:dense<)?(\d+)>? :", rest)
        return int(literal[1]) if literal else math.inf
    if operation == "tt.make_range":
        return int(re.search(r"end = (\d+)", rest)[1]) - 1
    if operation == "tt.load":  # pointer, mask, and the value of masked lanes
        return max(operands[::2])
    if operation == "arith.andi":
        return min(operands)
    if operation in _COMBINE:
        return _COMBINE[operation](operands)
    if operation in (*_SAME_VALUES, "tt.addptr", "arith.shrui", "arith.shrsi"):
        return operands[0]
    return math.inf
