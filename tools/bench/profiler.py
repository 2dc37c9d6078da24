"""Splits the main thread's CPU time among vLLM, the plugin and the device."""

import functools
import signal
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import CodeType, FrameType

import vllm

import vllm_ascend

INTERVAL = 200e-6
PLUGIN = Path(vllm_ascend.__file__).parent
OWNERS = {PLUGIN / "sim": "device", PLUGIN: "ours", Path(vllm.__file__).parent: "vllm"}

# These only pass one of vLLM's own calls on, so the torch or Triton code below them is vLLM's.
FORWARDERS = {"Retiled.__getitem__.<locals>.<lambda>", "AscendDFlashProposer.propose"}


@functools.cache
def _owner(code: CodeType) -> str | None:
    if code.co_qualname == "_Tasks.update":  # Nothing but a loop over the vendor's four calls.
        return "updates"
    path = Path(code.co_filename)
    owners = (name for folder, name in OWNERS.items() if path.is_relative_to(folder))
    return next(owners, None)


@contextmanager
def cpu_seconds() -> Iterator[Counter[str]]:
    """Each sample goes to the innermost frame that has an owner, so torch counts for its caller."""
    seconds: Counter[str] = Counter()
    last = time.thread_time()

    def sample(signal_number: int, frame: FrameType | None) -> None:
        nonlocal last
        elapsed = time.thread_time() - last
        while frame is not None and _owner(frame.f_code) is None:
            frame = frame.f_back
            if frame is not None and frame.f_code.co_qualname in FORWARDERS:
                frame = frame.f_back
        seconds[str(frame and _owner(frame.f_code))] += elapsed
        last = time.thread_time()
        signal.setitimer(signal.ITIMER_REAL, INTERVAL)

    previous = signal.signal(signal.SIGALRM, sample)
    signal.setitimer(signal.ITIMER_REAL, INTERVAL)
    try:
        yield seconds
    finally:
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
