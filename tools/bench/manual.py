"""The tables of docs/performance.md, which are also the limits that `make bench` enforces."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tools.bench.workload import BATCHES

PAGE = Path(__file__).parents[2] / "docs" / "performance.md"
Row = dict[str, Any]
COUNTS = {
    "launches": "Launches",
    "blocking_reads": "Blocking reads",
    "task_updates": "Task updates",
    "uploads": "Uploads",
    "layer_operators": "Operators in a layer",
}


def _line(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _written(figure: float | str) -> str:
    return figure if isinstance(figure, str) else f"{round(figure, 2):g}"


@dataclass
class Table:
    """Rows that differ only in `requests` share a line, and a figure common to them stands once."""

    name: str  # The page has it below a comment with this name.
    labels: tuple[str, ...]
    columns: dict[str, str]  # These are limits.
    remarks: dict[str, str] = field(default_factory=dict)  # These are only stated.
    zeros: dict[str, str] = field(default_factory=dict)  # These must be 0, and have no column.

    @property
    def _shown(self) -> dict[str, str]:
        return self.remarks | self.columns

    def render(self, rows: list[Row]) -> str:
        groups: dict[tuple[str, ...], list[Row]] = {}
        for row in rows:
            groups.setdefault(self._label(row), []).append(row)
        titles = [label.capitalize() for label in self.labels] + list(self._shown.values())
        lines = [_line(titles), "|---" * len(titles) + "|"]
        for label, group in groups.items():
            if len(group) != len(BATCHES):
                raise ValueError(f"{', '.join(label)} is new, so it needs every size of batch.")
            group.sort(key=lambda row: row["requests"])
            figures = ([_written(row[key]) for row in group] for key in self._shown)
            cells = [" / ".join(each if len(set(each)) > 1 else each[:1]) for each in figures]
            lines.append(_line([*label, *cells]))
        return "\n".join(lines) + "\n"

    def record(self, rows: list[Row], page: Path = PAGE) -> None:
        """Figures that were not measured again stay as they are."""
        text, measured = page.read_text(), {self._key(row): row for row in rows}
        rows = [*({self._key(row): row for row in self.stated(page)} | measured).values()]
        start, end = self._find(text).span(1)
        page.write_text(text[:start] + self.render(rows) + text[end:])

    def stated(self, page: Path = PAGE) -> list[Row]:
        rows = []
        for line in self._find(page.read_text())[1].splitlines()[2:]:
            cells = [cell.strip() for cell in line.strip("|").split("|")]
            row = dict(zip([*self.labels, *self._shown], cells, strict=True))
            figures = {key: row[key].split(" / ") for key in self._shown}
            for i, requests in enumerate(BATCHES):
                chosen = {key: each[i if len(each) > 1 else 0] for key, each in figures.items()}
                rows.append(row | chosen | {"requests": requests})
        return rows

    def excesses(self, rows: list[Row], page: Path = PAGE) -> list[str]:
        """A sentence for each count that is higher than the page states, or not stated."""
        limits = {self._key(row): row for row in self.stated(page)}
        found = []
        for row in rows:
            name = f"{', '.join(self._label(row))}, {row['requests']} requests"
            if (limit := limits.get(self._key(row))) is None:
                found.append(f"{name}: {page.name} has no such row.")
                continue
            found += [
                f"{name}: {title.lower()} {row[key]:g}, but {page.name} states {limit[key]}."
                for key, title in self.columns.items()
                if round(row[key], 2) > float(limit[key])
            ]
            found += [
                f"{name}: {title.lower()} {row[key]:g}, and there should be none."
                for key, title in self.zeros.items()
                if row[key]
            ]
        return found

    def _label(self, row: Row) -> tuple[str, ...]:
        return tuple(row[label] for label in self.labels)

    def _key(self, row: Row) -> tuple[tuple[str, ...], int]:
        return self._label(row), row["requests"]

    def _find(self, text: str) -> re.Match[str]:
        found = re.search(rf"^<!-- {self.name} -->\n\n((?:\|.*\n)+)", text, re.MULTILINE)
        if found is None:
            raise ValueError(f"The page has no table below `<!-- {self.name} -->`.")
        return found
