"""Streams, events and what the host may see of them.

Work runs as soon as it is submitted, unless its stream is stalled at an external event.
Asynchrony is kept in vector clocks instead: a clock counts, for each stream, the tasks that
are known to be finished. The host learns of a result only by waiting for a clock that covers it.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field

import torch

from vllm_ascend.sim import hazards, trace

NUM_STREAMS = 33  # The default stream and torch_npu's pool.
Clock = list[int]


def device_error(code: int, text: str) -> RuntimeError:
    """Codes are those of CANN's rt_error_codes.h."""
    return RuntimeError(f"{text} (error code is {code})")


@dataclass(slots=True)
class Task:
    name: str
    run: Callable[[], object]
    ready: Callable[[], bool] | None = None
    tensors: list[torch.Tensor] = field(default_factory=list)  # Kept alive until it has run.


class Stream:
    def __init__(self, index: int) -> None:
        self.index = index
        self.clock: Clock = [0] * NUM_STREAMS
        self.finished = 0
        self.stalled: deque[Task] = deque()
        # HCCL's sends, by their count. They end only once the peer has asked for them.
        self.sends: deque[tuple[int, Future[object]]] = deque()
        # While a graph or a task update is being recorded, it takes the tasks.
        self.recorder: Callable[[Task], None] | None = None

    @property
    def runs_now(self) -> bool:
        return self.recorder is None and not self.stalled

    def submit(self, task: Task) -> None:
        if self.recorder is not None:
            self.recorder(task)
        else:
            trace.note("launch", task.name)
            self.enqueue([task])
            self.touched(task.name, task.tensors)

    def touched(self, name: str, tensors: Iterable[torch.Tensor]) -> None:
        if hazards.watching:
            hazards.launched(self, name, hazards.storages(tensors))

    def then(self, check: Callable[[], None]) -> None:
        self.enqueue([Task("check", check)])

    def enqueue(self, tasks: list[Task]) -> None:
        with _queue_lock:
            self.clock[self.index] += len(tasks)
            self.stalled.extend(tasks)
            if self not in _busy:
                _busy.append(self)
            _run_ready_tasks()

    def count_finished_launch(self, name: str) -> None:
        """Accounts for work that the caller ran on the spot."""
        trace.note("launch", name)
        self.clock[self.index] += 1
        self.finished += 1

    def follows(self, clock: Clock) -> bool:
        """Whether work submitted now is certain to start after `clock`."""
        return _covers(_merge(self.clock, _host), clock)

    def is_after(self, launches: hazards.Launches) -> bool:
        return all(
            max(self.clock[stream.index], _host[stream.index]) >= count
            for stream, count in launches.items()
        )


_streams = [Stream(index) for index in range(NUM_STREAMS)]
_busy: list[Stream] = []
_host: Clock = [0] * NUM_STREAMS
_deliveries: list[tuple[int, int, Callable[[], object]]] = []
_host_lock = threading.Lock()  # vLLM awaits its outputs on a second thread.
_queue_lock = threading.RLock()  # Its balancer copies experts on a third.
capturing: set[Stream] = set()
unjoined: set[object] = set()  # Collectives in the capture that nothing has waited for.


def get(index: int) -> Stream:
    return _streams[index]


def current() -> Stream:
    return _streams[torch.ops.npu_sim.current_stream.default()]


def _merge(first: Clock, second: Clock) -> Clock:
    return list(map(max, first, second))


def _covers(clock: Clock, other: Clock) -> bool:
    return all(mine >= theirs for mine, theirs in zip(clock, other, strict=False))


def _reached(clock: Clock) -> bool:
    return all(stream.finished >= clock[stream.index] for stream in _busy)


def _run_ready_tasks() -> None:
    with torch.inference_mode():
        while stream := next((s for s in _busy if _is_ready(s.stalled[0])), None):
            try:
                while stream.stalled and _is_ready(stream.stalled[0]):
                    stream.finished += 1
                    stream.stalled.popleft().run()
            except BaseException:
                # A failed task ends the work queued behind it, so that the error can be handled.
                stream.finished += len(stream.stalled)
                stream.stalled.clear()
                raise
            finally:
                if not stream.stalled:
                    _busy.remove(stream)


def _is_ready(task: Task) -> bool:
    return task.ready is None or task.ready()


def end_with(stream: Stream, sent: Future[object]) -> None:
    """The host cannot wait past the stream's latest task until `sent` is done."""
    with _host_lock:
        while stream.sends and stream.sends[0][1].done():
            stream.sends.popleft()[1].result()
        stream.sends.append((stream.clock[stream.index], sent))


def deliver_when_awaited(stream: Stream, deliver: Callable[[], object]) -> None:
    with _host_lock:
        _deliveries.append((stream.index, stream.clock[stream.index], deliver))


def forbid_during_capture(action: str) -> None:
    if capturing:
        raise device_error(107030, f"{action} is not allowed while a graph is being captured")


def mark(index: int) -> Clock:
    """An event: the stream's clock, with the time appended."""
    if _streams[index] in capturing:
        raise device_error(107027, "A stream that is being captured cannot be awaited")
    return [*_streams[index].clock, time.perf_counter_ns()]


def follow(index: int, clock: Clock) -> None:
    stream = _streams[index]
    if stream in capturing:
        raise device_error(107027, "A captured stream cannot wait for work outside its graph")
    stream.clock = _merge(stream.clock, clock)
    if not _reached(clock):
        stream.enqueue([Task("wait", lambda: None, ready=lambda: _reached(clock))])


def poll(clock: Clock) -> bool:
    forbid_during_capture("Querying a stream or event")
    if _reached(clock):
        _observe(clock)
    return _reached(clock)


def wait(clock: Clock) -> None:
    forbid_during_capture("Waiting for the device")
    if not _reached(clock):
        raise RuntimeError(
            "A card would hang here: the host waits for a stream that is stalled at an "
            "external event, and only the host can record that event."
        )
    if not _covers(_host, clock):
        behind = _streams[0].clock[0] - max(clock[0], _host[0])
        runnable = _streams[0].finished - max(clock[0], _host[0])
        trace.note("wait", queued=behind, runnable=runnable)
    _observe(clock)


def wait_for_all() -> None:
    wait([stream.clock[stream.index] for stream in _streams])


def wait_for_current() -> None:
    wait(current().clock)


def _observe(clock: Clock) -> None:
    with _host_lock, torch.inference_mode():
        _host[:] = _merge(_host, clock)
        for stream in _streams:
            while stream.sends and stream.sends[0][0] <= _host[stream.index]:
                stream.sends.popleft()[1].result()
        pending = _deliveries.copy()
        _deliveries.clear()
        for index, count, deliver in pending:
            if count <= _host[index]:
                deliver()
            else:
                _deliveries.append((index, count, deliver))


def record_stream(tensor: torch.Tensor, stream: torch.Stream) -> None:
    hazards.record_stream(tensor, _streams[stream.stream_id], current())


def _elapsed_ms(start: Clock, end: Clock) -> float:
    """The time between two results of `mark`."""
    return (end[-1] - start[-1]) / 1e6


def serve_device_guard(library: torch.library.Library) -> None:
    """Defines the operators that device.cpp calls for torch.Stream and torch.Event."""
    functions: dict[str, Callable[..., object]] = {
        "mark(int stream) -> int[]": mark,
        "follow(int stream, int[] clock) -> ()": follow,
        "poll(int[] clock) -> bool": poll,
        "wait(int[] clock) -> ()": wait,
        "wait_for_all() -> ()": wait_for_all,
        "elapsed_ms(int[] start, int[] end) -> float": _elapsed_ms,
    }
    for schema, function in functions.items():
        library.impl(library.define(schema), function, "CompositeExplicitAutograd")
