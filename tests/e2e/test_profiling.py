"""--profiler-config and --numa-bind, on a real server."""

import json
import shutil
from pathlib import Path

import httpx
import psutil
import pytest

from tools.server import serve

SMALL = ("--max-model-len", "256", "--max-num-seqs", "2", "--kv-cache-memory-bytes", "64M")
SMALL += ("--dtype", "bfloat16", "--skip-tokenizer-init")


def profile_a_request(server):
    def post(path, **body):
        httpx.post(f"{server.url}/{path}", json=body, timeout=600).raise_for_status()

    post("start_profile", profile_prefix="mine")
    post("v1/completions", prompt=[5, 6, 7], max_tokens=4, ignore_eos=True)
    post("stop_profile")


def profiling_to(folder):
    return "--profiler-config", json.dumps({"profiler": "torch", "torch_profiler_dir": str(folder)})


@pytest.mark.nightly
@pytest.mark.software_npu
def test_a_server_leaves_a_trace_of_its_steps(checkpoints, tmp_path):
    target = checkpoints.target("qwen3")
    speculation = "--speculative-config", json.dumps(checkpoints.speculation("dflash", target))
    with serve(target, *SMALL, *speculation, *profiling_to(tmp_path)) as server:
        profile_a_request(server)
    (file,) = tmp_path.glob("mine_*_ascend_pt/ASCEND_PROFILER_OUTPUT/trace_view.json")
    events = json.loads(file.read_text())["traceEvents"]
    steps = [event for event in events if event["name"].startswith("execute_")]
    replays = [event for event in events if event.get("tid") == "replay"]
    assert any("attention" in task for replay in replays for task in replay["args"]["tasks"])
    # The two tracks share a clock.
    assert any(0 < replay["ts"] - step["ts"] < step["dur"] for replay in replays for step in steps)
    assert list(tmp_path.glob("mine_*async_llm*"))


@pytest.mark.nightly
@pytest.mark.software_npu
@pytest.mark.skipif(not shutil.which("numactl"), reason="vLLM binds with numactl")
@pytest.mark.skipif(Path("/sys/devices/system/node/node1").exists(), reason="it has no npu-smi")
def test_each_worker_is_bound_and_leaves_a_trace(checkpoints, tmp_path):
    options = ("--numa-bind", "--tensor-parallel-size", "2", "--enforce-eager")
    with serve(checkpoints.target("qwen3"), *SMALL, *options, *profiling_to(tmp_path)) as server:
        children = psutil.Process(server.process.pid).children(recursive=True)
        workers = [child.pid for child in children if "Worker" in child.name()]
        maps = [Path(f"/proc/{pid}/numa_maps").read_text() for pid in workers]
        profile_a_request(server)
        log = server.log
    assert [text.split()[1] for text in maps] == ["bind:0", "bind:0"]
    assert log.count("Launching worker subprocess") == 2
    assert len(list(tmp_path.glob("mine_*_ascend_pt/*/trace_view.json"))) == 2
