"""Races with HCCL's streams, and with the allocator. Work runs at once here, so they are errors.

It watches only in a process that has peers, since it costs something at every launch.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch
from torch.multiprocessing.reductions import StorageWeakRef

if TYPE_CHECKING:
    from vllm_ascend.sim.streams import Stream

Launches = dict["Stream", int]  # Of each stream, the count of its latest such launch.


@dataclass(eq=False, slots=True)
class _Use:
    """What has been done with one storage."""

    storage: StorageWeakRef
    home: "Stream"  # Once it is freed, the allocator hands it to this stream's next launch.
    launches: Launches = field(default_factory=dict)  # Those that may have written it.
    borrowed: Launches = field(default_factory=dict)  # On other streams, without record_stream.
    recorded: set["Stream"] = field(default_factory=set)
    filled: Launches = field(default_factory=dict)  # By collectives.
    sent: Launches = field(default_factory=dict)
    is_unchanged: Callable[[], bool] = lambda: False  # Since it was sent.
    spoil_download: Callable[[], object] = lambda: None


watching = False
_uses: dict[int, _Use] = {}
_lent: set[_Use] = set()
_sweep_at = 0


def _race(text: str) -> RuntimeError:
    return RuntimeError(f"A card would race here: {text}.")


def _use_of(storage: StorageWeakRef, stream: "Stream") -> _Use:
    global _uses, _sweep_at
    if (use := _uses.get(storage.cdata)) is None:
        if len(_uses) >= _sweep_at:
            known = _uses.copy()  # Another thread may add to it.
            _uses = {key: old for key, old in known.items() if not old.storage.expired()}
            _sweep_at = 2 * len(_uses) + 256
        use = _uses[storage.cdata] = _Use(storage, stream)
    return use


def storages(tensors: Iterable[torch.Tensor]) -> Iterable[StorageWeakRef]:
    return (StorageWeakRef(tensor.untyped_storage()) for tensor in tensors if not tensor.is_cpu)


def record_stream(tensor: torch.Tensor, stream: "Stream", current: "Stream") -> None:
    if not watching:
        return
    for storage in storages([tensor]):
        use = _use_of(storage, current)
        use.recorded.add(stream)
        use.borrowed.pop(stream, None)


def on_early_reuse(source: torch.Tensor, stream: "Stream", spoil: Callable[[], object]) -> None:
    if not watching:
        return
    for storage in storages([source]):
        use = _use_of(storage, stream)
        if use.home is not stream:
            use.spoil_download = spoil


def launched(stream: "Stream", name: str, touched: Iterable[StorageWeakRef]) -> None:
    """Judges the latest launch on `stream`."""
    if not watching:
        return
    for use in [use for use in _lent.copy() if use.home is stream]:
        if stream.is_after(use.borrowed):
            _lent.remove(use)
        elif use.storage.expired():
            _lent.remove(use)
            if use.borrowed.keys() & use.launches.keys():
                raise _race(
                    f"{name} may get the memory of a tensor that another stream still uses. "
                    "It was freed without record_stream"
                )
            # This is not an error, because vLLM drops copies that it will never read.
            use.spoil_download()
    count = stream.clock[stream.index]
    for storage in touched:
        use = _use_of(storage, stream)
        if not stream.is_after(use.filled):
            raise _race(f"{name} uses the result of a collective that its stream has not awaited")
        if not stream.is_after(use.sent):
            stream.then(_check_unchanged(use, name))
        if name != "download":
            use.launches[stream] = count
        if stream is not use.home and stream not in use.recorded:
            use.borrowed[stream] = count
            _lent.add(use)


def _check_unchanged(use: _Use, name: str) -> Callable[[], None]:
    def check() -> None:
        if not use.storage.expired() and not use.is_unchanged():
            raise _race(f"{name} overwrites what a collective may still be sending")

    return check


def before_collective(
    name: str, stream: "Stream", caller: "Stream", tensors: Iterable[torch.Tensor]
) -> None:
    """torch_npu records HCCL's stream on every tensor that it is given."""
    for storage in storages(tensors):
        use = _use_of(storage, caller)
        use.recorded.add(stream)
        if not stream.is_after(use.launches):
            raise _race(f"{name} takes a tensor from a stream that its caller has not awaited")


def after_collective(
    stream: "Stream", sent: torch.Tensor | None, filled: torch.Tensor | None
) -> None:
    now = {stream: stream.clock[stream.index]}
    if filled is not None:
        _use_of(StorageWeakRef(filled.untyped_storage()), stream).filled.update(now)
    if sent is not None and sent.numel():
        use = _use_of(StorageWeakRef(sent.untyped_storage()), stream)
        live = torch.ops.npu_sim.host_alias.default(sent).view(-1).view(torch.uint8)
        before = live.clone()
        use.sent = now
        use.is_unchanged = lambda: torch.equal(live, before)
        use.launches.pop(stream, None)  # It only reads.
