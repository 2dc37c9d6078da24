"""Splits the main thread's CPU time among the functions of vLLM and of the plugin."""

import functools
import re
import signal
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType, FrameType

INTERVAL = 200e-6
Seconds = Counter[tuple[str, str]]  # By "own" or "with callees", and function.


@functools.cache
def _name(code: CodeType) -> str | None:
    path = re.fullmatch(r".*/((?:vllm|vllm_ascend|tools/bench)/.*)", code.co_filename)
    return path and f"{path[1]}: {code.co_qualname}"


@contextmanager
def sampling(seconds: Seconds) -> Iterator[None]:
    """A sample is the innermost such function's own, so torch's time counts for its caller."""
    last = time.thread_time()

    def sample(signal_number: int, frame: FrameType | None) -> None:
        nonlocal last
        elapsed = time.thread_time() - last
        stack = []
        while frame is not None:
            stack.append(_name(frame.f_code))
            frame = frame.f_back
        names = list(dict.fromkeys(filter(None, stack)))
        seconds["own", names[0]] += elapsed
        for name in names:
            seconds["with callees", name] += elapsed
        last = time.thread_time()
        signal.setitimer(signal.ITIMER_REAL, INTERVAL)

    previous = signal.signal(signal.SIGALRM, sample)
    signal.setitimer(signal.ITIMER_REAL, INTERVAL)
    try:
        yield
    finally:
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


def report(seconds: Seconds, length: int) -> str:
    own = Counter({name: spent for (kind, name), spent in seconds.items() if kind == "own"})
    total = own.total()
    packages: Counter[str] = Counter()
    for name, spent in own.items():
        packages[name.partition("/")[0]] += spent
    lines = [", ".join(f"{name} {spent / total:.0%}" for name, spent in packages.most_common())]
    lines.append(f"{'own':>7}{'with callees':>14}")
    for name, spent in own.most_common(length):
        lines.append(f"{spent / total:>7.1%}{seconds['with callees', name] / total:>14.1%}  {name}")
    return "\n".join(lines)
