"""What the device was asked to do, for tests and benchmarks."""

import functools
import json
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")

FOLDER = os.environ.get("VLLM_ASCEND_SIM_TRACE")


@dataclass
class Event:
    kind: str  # launch, replay, update or wait
    name: str
    details: dict[str, Any]


@dataclass
class Recording:
    events: list[Event] = field(default_factory=list)
    device_seconds: float = 0.0  # CPU time that the recording thread spent being the device.
    depth: int = 0
    thread: int = field(default_factory=threading.get_ident)


_recording: Recording | None = None
_saved: set[str] = set()


@contextmanager
def record() -> Iterator[Recording]:
    global _recording
    _recording = Recording()
    try:
        yield _recording
    finally:
        _recording = None


def note(kind: str, name: str = "", **details: Any) -> None:
    if _recording is not None:
        _recording.events.append(Event(kind, name, details))


def device_time(function: Callable[P, R]) -> Callable[P, R]:
    """Marks an entry to the software NPU, so that its time is not taken for the host's."""

    @functools.wraps(function)
    def timed(*args: P.args, **kwargs: P.kwargs) -> R:
        recording = _recording
        if recording is None or recording.depth or recording.thread != threading.get_ident():
            return function(*args, **kwargs)
        recording.depth, start = 1, time.thread_time()
        try:
            return function(*args, **kwargs)
        finally:
            recording.depth = 0
            recording.device_seconds += time.thread_time() - start

    return timed


def save(topic: str, entry: dict[str, Any]) -> None:
    """Appends each distinct entry to a file under VLLM_ASCEND_SIM_TRACE."""
    if FOLDER and (line := json.dumps(entry, default=str)) not in _saved:
        _saved.add(line)
        Path(FOLDER).mkdir(parents=True, exist_ok=True)
        with Path(FOLDER, f"{topic}-{os.getpid()}.jsonl").open("a") as file:
            print(line, file=file)
