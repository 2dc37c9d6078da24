"""What the device was asked to do, for tests, benchmarks and the profiler."""

import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

FOLDER = os.environ.get("VLLM_ASCEND_SIM_TRACE")


@dataclass
class Event:
    kind: str  # launch, replay, update, wait or compile
    name: str
    details: dict[str, Any]
    time_ns: int = field(default_factory=time.time_ns, compare=False)


_recordings: dict[int, list[Event]] = {}
_saved: set[str] = set()


@contextmanager
def record() -> Iterator[list[Event]]:
    events: list[Event] = []
    _recordings[id(events)] = events
    try:
        yield events
    finally:
        del _recordings[id(events)]


def note(kind: str, name: str = "", **details: Any) -> None:
    for events in tuple(_recordings.values()):  # vLLM awaits its outputs on a second thread.
        events.append(Event(kind, name, details))


def save(topic: str, entry: dict[str, Any]) -> None:
    """Appends each distinct entry to a file under VLLM_ASCEND_SIM_TRACE."""
    if not FOLDER:
        return
    line = json.dumps(entry, default=str)
    if line not in _saved:
        _saved.add(line)
        Path(FOLDER).mkdir(parents=True, exist_ok=True)
        with Path(FOLDER, f"{topic}-{os.getpid()}.jsonl").open("a") as file:
            print(line, file=file)
