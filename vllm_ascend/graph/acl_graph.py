"""An ACL graph that refreshes its own tasks, with the interface of torch.cuda.CUDAGraph."""

import functools
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeVar

import torch
import torch_npu

from vllm_ascend.graph.streams import ADVICE

T = TypeVar("T")
PoolHandle = tuple[int, int]
# CANN's code for it, the text of older drivers (vllm-ascend's FAQ), and that of a collective which
# finds none in the middle of a capture (vllm-ascend #9564).
OUT_OF_STREAMS = ("207008", "EL0009", "Alloc sq cq fail", "capture stream failed")


def weak_ref(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory without owning it, so that other graphs in the pool can reuse it."""
    return torch_npu._C._weak_ref_tensor(tensor)


@functools.cache
def _update_stream() -> torch.Stream:
    return torch.npu.Stream()


@functools.cache
def capture_stream() -> torch.Stream:
    """torch_npu hands out 32 streams in turn, so a new one might be the update stream."""
    _update_stream()
    return torch.npu.Stream()


@contextmanager
def explaining_stream_shortage() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if any(sign in str(error) for sign in OUT_OF_STREAMS):
            raise RuntimeError(f"The card ran out of streams for graphs. {ADVICE}") from error
        raise


@dataclass
class _Tasks:
    """Consecutive tasks that take the same new arguments at each replay."""

    source: object
    arguments: Callable[[], dict[str, Any]]
    # Each has its update, and the event that says it has been updated.
    members: list[tuple[Callable[..., object], torch.Event]] = field(default_factory=list)


class AclGraph:
    capturing: ClassVar["AclGraph | None"] = None

    def __init__(self) -> None:
        self._graph = torch.npu.NPUGraph()
        self._tasks: list[_Tasks] = []
        self._preparations: dict[Hashable, Callable[[], object]] = {}
        self._shared: dict[Hashable, Any] = {}

    def capture_begin(self, pool: PoolHandle | None = None) -> None:
        with explaining_stream_shortage():
            self._graph.capture_begin(pool=pool)
        AclGraph.capturing = self

    def capture_end(self) -> None:
        AclGraph.capturing = None
        self._shared.clear()
        with explaining_stream_shortage():
            self._graph.capture_end()

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """One result for all layers that ask for `key`. It is held until the capture ends."""
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]

    def add_task(
        self,
        launch: functools.partial[Any],
        update: Callable[..., object],
        arguments: Callable[[], dict[str, Any]],
        source: object = None,
    ) -> None:
        """Captures `launch(**arguments())`, and repeats that call at each replay.

        A graph freezes host arguments. This is how one operator gets new ones. `update` takes a
        stream, a task group's handle and an event before the operator's own arguments: it updates
        the task, and records the event. Neighbours that name the same `source` share one call of
        `arguments`.
        """
        stream = torch.npu.current_stream()
        updated = torch.npu.ExternalEvent()
        updated.wait(stream)
        updated.reset(stream)
        torch.npu.graph_task_group_begin(stream)
        launch(**arguments())
        handle = torch.npu.graph_task_group_end(stream)
        if source is None or not self._tasks or self._tasks[-1].source is not source:
            self._tasks.append(_Tasks(source, arguments))
        update_task = functools.partial(
            update, _update_stream(), handle, updated, *launch.args, **launch.keywords
        )
        self._tasks[-1].members.append((update_task, updated))

    def before_replay(self, key: Hashable, prepare: Callable[[], object]) -> None:
        """For work that cannot be captured. It runs once for each `key`."""
        self._preparations[key] = prepare

    def replay(self) -> None:
        for prepare in self._preparations.values():
            prepare()
        if not self._tasks:
            self._graph.replay()
            return
        # The order is that of CANN's guide to task updates. Without the wait, an update could
        # overtake the previous replay; after the replay, the same wait would deadlock.
        stream = _update_stream()
        stream.wait_stream(torch.accelerator.current_stream())
        released = 0
        try:
            self._graph.replay()
            with stream:  # torch.npu's own calls for streams are slow Python.
                for tasks in self._tasks:
                    arguments = tasks.arguments()  # It may wait for a copy, with the graph queued.
                    for update_task, _ in tasks.members:
                        update_task(**arguments)
                        released += 1
        except BaseException:  # SIGTERM and Ctrl-C arrive as SystemExit.
            self._abandon_replay(stream, released)
            raise

    def _abandon_replay(self, stream: torch.Stream, released: int) -> None:
        """Lets the graph finish on its old arguments, or shutdown would wait for it for ever."""
        with suppress(RuntimeError):  # An update may have been left open.
            torch.npu.graph_task_update_end(stream)
        members = [member for tasks in self._tasks for member in tasks.members]
        for _, updated in members[released:]:
            updated.record(stream)

    def reset(self) -> None:
        self._graph.reset()
        self._tasks.clear()
        self._preparations.clear()


@contextmanager
def capture(
    graph: AclGraph, pool: PoolHandle | None = None, stream: object = None
) -> Iterator[None]:
    """Stands in for torch.cuda.graph. The `stream` that vLLM passes is a stale cached one."""
    torch.npu.synchronize()
    with torch.npu.stream(capture_stream()):
        graph.capture_begin(pool)
        try:
            with explaining_stream_shortage():
                yield
        finally:
            graph.capture_end()
