"""vLLM's `--profiler-config`, on torch_npu's profiler: PyTorch's own sees nothing of an NPU."""

import json
import os

import torch_npu
import vllm
from typing_extensions import override
from vllm.config import ProfilerConfig
from vllm.config.profiler import TorchProfilerActivity
from vllm.profiler.wrapper import TorchProfilerWrapper

ACTIVITIES: dict[TorchProfilerActivity, torch_npu.profiler.ProfilerActivity] = {
    "CPU": torch_npu.profiler.ProfilerActivity.CPU,
    "PrivateUse1": torch_npu.profiler.ProfilerActivity.NPU,
}


def check_profiler_config(config: ProfilerConfig) -> None:
    """torch_npu only prints its errors, so a profile would be lost after the work was done."""
    if config.profiler is None:
        return
    folder = config.torch_profiler_dir
    os.makedirs(folder, exist_ok=True)
    if not os.access(folder, os.W_OK):
        raise ValueError(f"This user cannot write to {folder}. Use another torch_profiler_dir.")


class NpuProfiler(TorchProfilerWrapper):
    def __init__(self, config: ProfilerConfig, local_rank: int) -> None:
        activities = config.torch_profiler_activities or list(ACTIVITIES)
        # vLLM renames the worker at each start.
        super().__init__(config, "worker", local_rank, activities)
        # torch_npu has no key_averages. Its analysis writes tables of its own.
        self.dump_device_time_total = self.dump_cpu_time_total = False
        self._base_profiler_kwargs.update(
            activities=[ACTIVITIES[name] for name in activities],
            # The default level leaves out HCCL and the cores' utilisation.
            experimental_config=torch_npu.profiler._ExperimentalConfig(
                profiler_level=torch_npu.profiler.ProfilerLevel.Level1
            ),
        )
        if self._uses_schedule:
            self._base_profiler_kwargs["schedule"] = torch_npu.profiler.schedule(
                wait=config.wait_iterations,
                warmup=config.warmup_iterations,
                active=config.active_iterations,
                repeat=1,
            )
        self.set_profiler_kwargs(None)

    @override
    def _start(self) -> None:
        # Making a handler sets the name of the next trace, for the whole process.
        handler = torch_npu.profiler.tensorboard_trace_handler(
            self.profiler_config.torch_profiler_dir, worker_name=self._worker_name
        )
        options = self._profiler_kwargs | {"on_trace_ready": handler}
        self.profiler = torch_npu.profiler.profile(**options)
        self.profiler.add_metadata_json("vllm_version", json.dumps(vllm.__version__))
        self._warmup_steps_remaining = self._initial_warmup_steps_remaining
        self.profiler.start()

    @override
    def _maybe_add_version_metadata(self) -> None:
        """torch_npu takes metadata only before it starts, so `_start` has added the version."""
