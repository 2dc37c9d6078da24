"""`torch_npu.profiler`: PyTorch's trace of the host, and a track of what the device was given.

The device's events are instants, since how long its work takes here says nothing of a card.
"""

import enum
import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import torch
from torch.profiler import schedule  # noqa: F401

from vllm_ascend.sim import streams, trace

TRACK = "Software NPU"


class ProfilerActivity(enum.Enum):
    CPU = enum.auto()
    NPU = enum.auto()


class ProfilerLevel:
    Level0 = "Level0"
    Level1 = "Level1"
    Level2 = "Level2"


@dataclass
class _ExperimentalConfig:
    profiler_level: str = ProfilerLevel.Level0


class profile(torch.profiler.profile):
    def __init__(
        self,
        *,
        activities: Iterable[ProfilerActivity] = ProfilerActivity,
        experimental_config: _ExperimentalConfig | None = None,
        **options: Any,
    ) -> None:
        self._wanted = {ProfilerActivity(activity) for activity in activities}
        super().__init__(activities=[torch.profiler.ProfilerActivity.CPU], **options)
        self._recording = ExitStack()
        self._device_events: list[trace.Event] = []

    def add_metadata_json(self, key: str, value: str) -> None:
        """torch_npu takes metadata before the start too."""
        self.preset_metadata_json(key, value)

    def start_trace(self) -> None:
        super().start_trace()
        if ProfilerActivity.NPU in self._wanted:
            self._device_events = self._recording.enter_context(trace.record())

    def stop_trace(self) -> None:
        self._recording.close()
        if ProfilerActivity.NPU in self._wanted:
            streams.wait_for_all()  # As profiler_interface.py does.
        super().stop_trace()

    def export_chrome_trace(self, output_path: str) -> None:
        super().export_chrome_trace(output_path)
        file = Path(output_path)
        content = json.loads(file.read_text(errors="replace"))
        if ProfilerActivity.CPU not in self._wanted:
            content["traceEvents"] = []
        content["traceEvents"] += self._device_track(content["baseTimeNanoseconds"])
        file.write_text(json.dumps(content))

    def _device_track(self, origin_ns: int) -> Iterator[dict[str, object]]:
        for event in self._device_events:
            yield {
                "ph": "i",
                "pid": TRACK,
                "tid": event.kind,
                "name": event.name or event.kind,
                "ts": (event.time_ns - origin_ns) / 1000,
                "args": event.details,
            }


def tensorboard_trace_handler(dir_name: str, worker_name: str) -> Callable[[profile], None]:
    """The folders are named as in _profiler_path_creator.py."""

    def save(profiler: profile) -> None:
        now = f"{datetime.now():%Y%m%d%H%M%S%f}"[:-3]
        folder = Path(dir_name, f"{worker_name}_{os.getpid()}_{now}_ascend_pt")
        file = folder / "ASCEND_PROFILER_OUTPUT" / "trace_view.json"
        file.parent.mkdir(parents=True)
        profiler.export_chrome_trace(str(file))

    return save
