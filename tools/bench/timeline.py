"""Draws the order of one step's work. Heights mean nothing: the software NPU has no real time."""

from typing import Any

ROW, COLUMN, MARGIN = 34, 310, 10
HOST, DEVICE = 0, 1
COLOURS = {"launch": "#dbe7f5", "replay": "#bfe3c6", "update": "#fde9b8", "wait": "#f6c6c0"}


def _text(lane: int, row: float, words: str) -> str:
    x, y = MARGIN + (lane + 0.5) * COLUMN, (row + 0.5) * ROW + 3
    return f'<text x="{x:g}" y="{y:g}" text-anchor="middle">{words}</text>'


def _box(lane: int, rows: range, kind: str, words: str) -> str:
    place = f'x="{MARGIN + lane * COLUMN + 4}" y="{rows.start * ROW}"'
    size = f'width="{COLUMN - 8}" height="{len(rows) * ROW - 4}"'
    label = _text(lane, (rows.start + rows.stop - 1) / 2, words)
    return f'<rect {place} {size} rx="4" fill="{COLOURS[kind]}"/>{label}'


def draw(outline: list[dict[str, Any]]) -> str:
    parts = [_text(HOST, 0, "Host"), _text(DEVICE, 0, "Device")]
    rows = dict(enumerate(outline, start=1))
    for row, item in rows.items():
        kind, count, phase = item["kind"], item["count"], item["phase"]
        awaited = "an earlier step's tokens" if phase == "engine" else "the lengths after rejection"
        words = {
            "launch": f"{phase}: {count} launches",
            "replay": f"launch the {phase} graph",
            "update": f"{phase}: {count} task updates",
            "wait": f"wait for {awaited}",
        }
        parts.append(_box(HOST, range(row, row + 1), kind, words[kind]))
        if kind == "launch":
            parts.append(_box(DEVICE, range(row, row + 1), kind, f"{count} kernels and copies"))
        elif kind == "replay":
            update = next(i for i in rows if i > row and rows[i]["kind"] == "update")
            early = item["before_stall"]
            before = f"{phase} graph: {early} kernels before attention"
            after = f"{phase} graph: the other {count - early}"
            parts.append(_box(DEVICE, range(row, update), kind, before))
            parts.append(_box(DEVICE, range(update, update + 1), kind, after))
    size = f'width="{2 * (MARGIN + COLUMN)}" height="{ROW * (len(rows) + 1) + MARGIN}"'
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">\n'
        f'<rect {size} fill="white"/>\n' + "\n".join(parts) + "\n</svg>\n"
    )
