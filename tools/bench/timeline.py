"""Draws the order of one step's work. Widths mean nothing: the software NPU has no real time."""

from typing import Any

STEP, LEFT, HEIGHT = 104, 70, 52
COLOURS = {"launch": "#dbe7f5", "replay": "#bfe3c6", "update": "#fde9b8", "wait": "#f6c6c0"}
WORDS = {"launch": "launches", "replay": "graph launch", "update": "task updates", "wait": "wait"}
PHASES = {"inputs": "inputs", "engine": "earlier output"}


def _box(first: float, last: float, y: int, kind: str, *lines: str) -> str:
    x, width = LEFT + first * STEP, (last - first) * STEP - 4
    text = "".join(
        f'<text x="{x + width / 2}" y="{y + 22 + 16 * i}" text-anchor="middle">{line}</text>'
        for i, line in enumerate(lines)
    )
    shape = f'x="{x}" y="{y}" width="{width}" height="{HEIGHT}" rx="4" fill="{COLOURS[kind]}"'
    return f"<rect {shape}/>{text}"


def draw(outline: list[dict[str, Any]]) -> str:
    host, device = 16, 96
    parts = [
        f'<text x="8" y="{y + 30}">{lane}</text>'
        for lane, y in (("Host", host), ("Device", device))
    ]
    for index, item in enumerate(outline):
        kind, count, phase = item["kind"], item["count"], PHASES.get(item["phase"], item["phase"])
        amount = f"{count} " if kind in ("launch", "update") else ""
        parts.append(_box(index, index + 1, host, kind, phase, amount + WORDS[kind]))
        if kind == "launch":
            parts.append(_box(index, index + 1, device, kind, phase, f"{count} kernels"))
        elif kind == "replay":
            later = (i for i in range(index, len(outline)) if outline[i]["kind"] == "update")
            update, early = next(later), item["before_stall"]
            parts.append(_box(index, update, device, kind, f"{phase} graph", f"first {early}"))
            parts.append(
                _box(update, update + 1, device, kind, f"{phase} graph", f"other {count - early}")
            )
    size = f'width="{LEFT + STEP * len(outline)}" height="164"'
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">\n'
        f'<rect {size} fill="white"/>\n' + "\n".join(parts) + "\n</svg>\n"
    )
