"""Read what a kernel does from the compiler's last IR."""

import math
import re
from dataclasses import dataclass, field

VALUE = r"%[\w#-]+"
MIN_ROW_ELEMENTS = 16  # In bf16, the 32 bytes that a transfer moves at the least.


@dataclass
class Line:
    text: str
    body: list["Line"] = field(default_factory=list)
    otherwise: list["Line"] = field(default_factory=list)
    """Its second region: the `else` of an `if`, or the `do` of a `while`."""


def parse(hivm: str) -> list[Line]:
    """The kernel's functions, with their regions nested as they are indented.

    A kernel with matrix products has one for the matrix unit, and one for the vector cores.
    """
    root: list[Line] = []
    regions = [root]
    for text in map(str.strip, hivm.splitlines()):
        if text.startswith("}") and len(regions) > 1:
            regions.pop()
            if text.endswith("{"):
                regions.append(regions[-1][-1].otherwise)
        else:
            line = Line(text)
            regions[-1].append(line)
            if text.endswith("{"):
                regions.append(line.body)
    module = next(line for line in root if line.text.startswith("module"))
    return [line for line in module.body if "hacc.entry" in line.text]


def _walk(lines: list[Line]):
    for line in lines:
        yield line
        yield from _walk(line.body + line.otherwise)


def _is_scalar_loop(line: Line) -> bool:
    """A loop that steps through a tile on chip, one element at a time."""
    loop = re.search(rf"scf\.for ({VALUE}) = .* step %c1\w*\s*(iter_args|{{)", line.text)
    if not loop or ": i32 {" in line.text or ": i64 {" in line.text:
        return False
    index = re.compile(rf"memref\.(load|store|subview) .*\[[^\]]*{loop.group(1)}\b.*<ub>")
    return any(index.search(inner.text) for inner in _walk(line.body))


def _gathers_rows(loop: Line) -> bool:
    """Whether each turn only loads a whole row of the tile, which is as fast as a gather gets."""
    body = "\n".join(line.text for line in _walk(loop.body))
    shapes = re.findall(r"hir\.load .* outs\(\S+ : memref<((?:\d+x)+)", body)
    sizes = [math.prod(map(int, shape.split("x")[:-1])) for shape in shapes]
    return "memref.store" not in body and min(sizes, default=0) >= MIN_ROW_ELEMENTS


def scalar_loops(hivm: str) -> list[int]:
    """The trip count of each per-element loop, or 0 where a mask decides it."""

    def trips(lines: list[Line]):
        for line in lines:
            inner = list(trips(line.body + line.otherwise))
            if _is_scalar_loop(line) and not _gathers_rows(line):
                bound = re.search(r" to %c(\d+)", line.text)
                yield (int(bound.group(1)) if bound else 0) * max(inner, default=1)
            else:
                yield from inner

    return list(trips(parse(hivm)))


def locks_each_element(hivm: str) -> bool:
    """Whether a loop over a tile's elements takes the lock that all programs share."""
    loops = filter(_is_scalar_loop, _walk(parse(hivm)))
    return any("hir.sync_block_lock " in line.text for loop in loops for line in _walk(loop.body))
