"""`torch.npu`: the part of torch_npu's device module that vLLM and the plugin use."""

import os
from dataclasses import dataclass
from types import SimpleNamespace

import torch

from vllm_ascend.sim.graphs import (  # noqa: F401
    ExternalEvent,
    NPUGraph,
    graph,
    graph_pool_handle,
    graph_task_group_begin,
    graph_task_group_end,
    graph_task_update_begin,
    graph_task_update_end,
    is_current_stream_capturing,
)

config = SimpleNamespace(allow_internal_format=False)


@dataclass(frozen=True)
class _Model:
    name: str
    cards: int
    vector_core_num: int


_MODELS = {
    "a2": _Model("Ascend910B3", cards=8, vector_core_num=40),
    "a3": _Model("Ascend910_9382", cards=16, vector_core_num=48),
}
_model = _MODELS["a2"]
_initialized_in = 0  # A process id.

Event = torch.Event
Stream = torch.Stream
current_device = torch.accelerator.current_device_index
empty_cache = torch.accelerator.empty_cache
max_memory_allocated = torch.accelerator.max_memory_allocated
mem_get_info = torch.accelerator.get_memory_info
memory_allocated = torch.accelerator.memory_allocated
reset_peak_memory_stats = torch.accelerator.reset_peak_memory_stats
set_stream = torch.accelerator.set_stream
synchronize = torch.accelerator.synchronize


def current_stream(device: torch.types.Device = None) -> torch.Stream:
    # As in torch_npu, this is not an alias of torch.accelerator's function. Dynamo registers both,
    # and takes each only once.
    return torch.accelerator.current_stream(device)


def stream(stream: torch.Stream) -> torch.Stream:
    # The object is a fresh one, because torch.Stream keeps the stream to restore on itself.
    return torch.Stream(stream.stream_id, stream.device_index, stream.device_type)


def is_available() -> bool:
    return device_count() > 0


def device_count() -> int:
    """CANN reads ids up to the first invalid one, and sees no device unless they ascend."""
    visible = os.environ.get("ASCEND_RT_VISIBLE_DEVICES")
    if visible is None:
        return _model.cards
    ids = []
    for text in visible.split(" ")[0].split(","):
        if not text.isdigit() or int(text) >= _model.cards:
            break
        ids.append(int(text))
    return len(ids) if ids == sorted(set(ids)) else 0


def get_device_name(device: torch.types.Device = None) -> str:
    return _model.name


def is_initialized() -> bool:
    if _initialized_in:
        return _initialized_in == os.getpid()
    return max_memory_allocated() > 0


def _is_in_bad_fork() -> bool:
    return _initialized_in not in (0, os.getpid())


def _note_initialization() -> None:
    global _initialized_in
    if is_initialized():
        _initialized_in = os.getpid()


def set_device(device: torch.device | int) -> None:
    global _initialized_in
    if _is_in_bad_fork():
        raise RuntimeError("Cannot re-initialize the NPU in a forked subprocess: use spawn.")
    _initialized_in = os.getpid()
    torch.accelerator.set_device_index(device)


@dataclass(frozen=True)
class _Properties:
    name: str
    vector_core_num: int
    total_memory: int


def get_device_properties(device: torch.types.Device = None) -> _Properties:
    return _Properties(_model.name, _model.vector_core_num, mem_get_info()[1])


def manual_seed_all(seed: int) -> None:
    torch.default_generator.manual_seed(seed)  # The device draws from the host's generator.


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]
