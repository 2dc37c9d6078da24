"""What the device was asked to do, for tests and benchmarks."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

FOLDER = os.environ.get("VLLM_ASCEND_SIM_TRACE")


@dataclass
class Event:
    kind: str  # launch, replay, update, wait or compile
    name: str
    details: dict[str, Any]


_recording: list[Event] | None = None
_saved: set[str] = set()


@contextmanager
def record() -> Iterator[list[Event]]:
    global _recording
    _recording = []
    try:
        yield _recording
    finally:
        _recording = None


def note(kind: str, name: str = "", **details: Any) -> None:
    if _recording is not None:
        _recording.append(Event(kind, name, details))


def save(topic: str, entry: dict[str, Any]) -> None:
    """Appends each distinct entry to a file under VLLM_ASCEND_SIM_TRACE."""
    if FOLDER and (line := json.dumps(entry, default=str)) not in _saved:
        _saved.add(line)
        Path(FOLDER).mkdir(parents=True, exist_ok=True)
        with Path(FOLDER, f"{topic}-{os.getpid()}.jsonl").open("a") as file:
            print(line, file=file)
