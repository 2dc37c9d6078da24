"""ACL graphs: capture, replay and task update, after the CANN runtime's developer guide."""

import itertools
import os
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from vllm_ascend.sim import hazards, streams, trace
from vllm_ascend.sim.streams import Clock, Task, device_error

DRIVER = "25.5.1"  # The first with logical streams.
# For each A2 or A3 device, by dev_info_reg.cc in CANN's runtime.
STREAM_LIMIT = 32768
OLD_STREAM_LIMIT = 1984
EVENT_LIMIT = 65536

_pool_ids = itertools.count(1)
_pool_users: Counter[int] = Counter()
_in_use: Counter[str] = Counter()
_graph_of: dict[streams.Stream, "NPUGraph"] = {}


def _take(resource: str, count: int, limit: int, code: int) -> None:
    if _in_use[resource] + count > limit:
        raise device_error(code, f"The device is out of {resource}: it has {limit}")
    _in_use[resource] += count


def _stream_limit() -> int:
    def numbers(version: str) -> list[int]:
        return [int(part) for part in version.split(".")[:3] if part.isdigit()]

    driver = os.environ.get("VLLM_ASCEND_DRIVER_VERSION") or DRIVER
    return OLD_STREAM_LIMIT if numbers(driver) < numbers(DRIVER) else STREAM_LIMIT


def _release(pool: int, stream_count: int) -> None:
    _in_use["streams"] -= stream_count
    _pool_users[pool] -= 1
    if not _pool_users[pool]:
        torch.ops.npu_sim.release_pool(pool)


def _stream(stream: torch.Stream | None) -> streams.Stream:
    return streams.current() if stream is None else streams.get(stream.stream_id)


def graph_pool_handle() -> tuple[int, int]:
    return (0, next(_pool_ids))


def is_current_stream_capturing() -> bool:
    return streams.current() in streams.capturing


class ExternalEvent:
    """A flag that a graph can wait for and clear, and another stream can raise."""

    def __init__(self) -> None:
        _take("events", 1, EVENT_LIMIT, 207007)
        weakref.finalize(self, _in_use.subtract, ["events"])
        self._raised = False

    def record(self, stream: torch.Stream | None = None) -> None:
        _stream(stream).enqueue([Task("event", lambda: setattr(self, "_raised", True))])

    def wait(self, stream: torch.Stream | None = None) -> None:
        _stream(stream).submit(Task("event", lambda: None, ready=lambda: self._raised))

    def reset(self, stream: torch.Stream | None = None) -> None:
        _stream(stream).submit(Task("event", lambda: setattr(self, "_raised", False)))


@dataclass
class TaskGroup:
    """Captured tasks that an update may replace."""

    graph: "weakref.ref[NPUGraph]"
    stream: streams.Stream
    tasks: list[Task] = field(default_factory=list)
    num_updates: int = 0


class NPUGraph:
    def __init__(self) -> None:
        self._tasks: list[Task] = []
        self._inputs: set[StorageWeakRef] = set()
        self._group: TaskGroup | None = None
        self._release: weakref.finalize | None = None
        self._replays: list[Clock] = []  # The clocks at which the last two replays end.
        self._num_replays = 0

    def capture_begin(
        self, pool: tuple[int, int] | None = None, capture_error_mode: str = "global"
    ) -> None:
        stream = streams.current()
        if self._release is not None:
            raise RuntimeError("This graph already holds a capture: reset it first.")
        if stream.index == 0:
            raise RuntimeError("NPU graphs must be captured on a non-default stream.")
        if os.environ.get("TASK_QUEUE_ENABLE") == "2":
            raise RuntimeError("NPU graphs cannot be captured with TASK_QUEUE_ENABLE=2.")
        streams.forbid_during_capture("Beginning a second capture")
        self._pool = pool or graph_pool_handle()
        torch.ops.npu_sim.use_pool(self._pool[1])
        streams.capturing.add(stream)
        stream.recorder = self._record
        _graph_of[stream] = self

    def _record(self, task: Task) -> None:
        # A graph knows only addresses. It keeps nothing alive but its pool.
        for tensor in task.tensors:
            if tensor.numel() and torch.ops.npu_sim.pool_of(tensor.data_ptr()) <= 0:
                self._inputs.add(StorageWeakRef(tensor.untyped_storage()))
        task.tensors = []
        self._tasks.append(task)
        if self._group is not None:
            self._group.tasks.append(task)

    def capture_end(self) -> None:
        stream = streams.current()
        if _graph_of.get(stream) is not self:
            raise RuntimeError("A capture must end on the stream on which it began.")
        del _graph_of[stream]
        stream.recorder = None
        streams.capturing.remove(stream)
        torch.ops.npu_sim.use_pool(0)
        # A graph takes one stream, and more for each communicator. The counts are those of the
        # budget in vllm-ascend 0.11's utils.py.
        groups = {task.name.split()[1] for task in self._tasks if task.name.startswith("hccl")}
        streams_per_group = 1 if os.environ.get("HCCL_OP_EXPANSION_MODE") == "AIV" else 2
        stream_count = 1 + streams_per_group * len(groups)
        _take("streams", stream_count, _stream_limit(), 207008)
        _pool_users[self._pool[1]] += 1
        self._release = weakref.finalize(self, _release, self._pool[1], stream_count)
        self._release.atexit = False
        if self._group is not None:
            raise device_error(107033, "A task group was still open when the capture ended")
        if streams.unjoined:
            streams.unjoined.clear()
            raise device_error(107025, "A collective's stream had not rejoined the capture")

    def replay(self) -> None:
        if self._release is None:
            raise RuntimeError("This graph holds no capture to replay.")
        streams.forbid_during_capture("Replaying a graph")
        if any(storage.expired() for storage in self._inputs):
            raise RuntimeError("A tensor that this graph uses was freed after the capture.")
        stream = streams.current()
        trace.note("replay", tasks=[task.name for task in self._tasks])
        end = stream.clock[:]
        end[stream.index] += len(self._tasks)
        self._replays = [*self._replays[-1:], end]
        self._num_replays += 1
        if self._tasks:
            stream.enqueue(self._tasks)
            hazards.launched(stream, "a graph", self._inputs)

    def reset(self) -> None:
        if self._release is not None:
            self._release()
        NPUGraph.__init__(self)

    def pool(self) -> tuple[int, int]:
        return self._pool


@contextmanager
def graph(
    npu_graph: NPUGraph, pool: tuple[int, int] | None = None, stream: torch.Stream | None = None
) -> Iterator[None]:
    torch.accelerator.synchronize()
    with stream or torch.Stream():
        npu_graph.capture_begin(pool)
        try:
            yield
        finally:
            npu_graph.capture_end()


def graph_task_group_begin(stream: torch.Stream) -> None:
    owner = _graph_of.get(_stream(stream))
    if owner is None or owner._group is not None:
        raise device_error(107033, "A task group needs a capturing stream with no open group")
    owner._group = TaskGroup(weakref.ref(owner), _stream(stream))


def graph_task_group_end(stream: torch.Stream) -> TaskGroup:
    owner = _graph_of.get(_stream(stream))
    if owner is None or owner._group is None:
        raise device_error(107033, "No task group is open on this stream")
    group = owner._group
    owner._group = None
    return group


_update: tuple[TaskGroup, list[Task]] | None = None


def graph_task_update_begin(stream: torch.Stream, handle: TaskGroup) -> None:
    global _update
    updater = _stream(stream)
    owner = handle.graph()
    if _update is not None or owner is None:
        raise device_error(107033, "Another update is open, or this task's graph is gone")
    if updater is handle.stream:
        raise RuntimeError("A task cannot be updated on the stream that captured it.")
    # Update n may be sent before or after replay n, but must wait for replay n - 1.
    sent_before_its_replay = handle.num_updates >= owner._num_replays
    earlier = owner._replays[-1:] if sent_before_its_replay else owner._replays[:-1]
    if earlier and not updater.follows(earlier[0]):
        raise RuntimeError(
            "This update could overtake the graph's previous replay: "
            "its stream must first wait for the stream that replayed it."
        )
    replacements: list[Task] = []
    _update = (handle, replacements)
    updater.recorder = replacements.append


def graph_task_update_end(stream: torch.Stream) -> None:
    global _update
    if _update is None:
        raise device_error(107033, "No task update is open")
    group, replacements = _update
    _update = None
    updater = _stream(stream)
    updater.recorder = None
    if [task.name for task in replacements] != [task.name for task in group.tasks]:
        raise device_error(107033, "An update must repeat the captured tasks, in number and type")

    def replace() -> None:
        for task, replacement in zip(group.tasks, replacements, strict=True):
            task.run = replacement.run

    group.num_updates += 1
    trace.note("update")
    updater.enqueue([Task("update", replace)])
