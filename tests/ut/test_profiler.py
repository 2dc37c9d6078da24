"""The worker's profiler, driven as vLLM drives it. tests/e2e does so through a server."""

import json

import pytest
import torch
from vllm.config import ProfilerConfig

from vllm_ascend.worker.profiler import NpuProfiler


def profile(folder, **options):
    config = ProfilerConfig(profiler="torch", torch_profiler_dir=str(folder), **options)
    profiler, rows = NpuProfiler(config, local_rank=0), torch.ones(3, 7, device="npu")
    for name in ("first", "second"):
        profiler.set_output_name(name)
        profiler.start()
        for step in range(6):
            profiler.step()
            with profiler.annotate_context_manager(f"step {step}"):
                rows.neg()
        profiler.stop()
        (file,) = folder.glob(f"{name}_*_ascend_pt/ASCEND_PROFILER_OUTPUT/trace_view.json")
        yield json.loads(file.read_text())["traceEvents"]


@pytest.mark.software_npu
@pytest.mark.parametrize(
    ("options", "steps", "launches"),
    [
        ({}, [0, 1, 2, 3, 4, 5], 6),
        ({"delay_iterations": 2, "max_iterations": 2}, [1, 2], 2),
        ({"wait_iterations": 2, "warmup_iterations": 1, "active_iterations": 2}, [2, 3], 2),
        ({"torch_profiler_activities": ["CPU"]}, [0, 1, 2, 3, 4, 5], 0),
        ({"torch_profiler_activities": ["PrivateUse1"]}, [], 6),
    ],
)
def test_each_session_records_what_the_options_choose(tmp_path, options, steps, launches):
    for events in profile(tmp_path, torch_profiler_with_stack=False, **options):
        names = sorted(event["name"] for event in events if event["name"].startswith("step "))
        assert names == [f"step {step}" for step in steps]
        on_device = [event["name"] for event in events if event.get("tid") == "launch"]
        assert len(on_device) == launches and all("neg" in name for name in on_device)


def test_a_remote_folder_is_refused(configure, target):
    config = ProfilerConfig(profiler="torch", torch_profiler_dir="s3://traces")
    with pytest.raises(ValueError, match="Use a local torch_profiler_dir"):
        configure(target, profiler_config=config)
