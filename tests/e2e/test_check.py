"""`vllm-ascend check` as an operator runs it, on a sound device and on faulty ones."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from vllm_ascend.cli.demo import DRAFTS, MODEL

# Python runs each as sitecustomize, in every process that the command starts.
CRASH = """
import os
from vllm_ascend.sim.ops import layers
layers._check_norm = lambda x, gamma: os.abort() if x.dim() == 3 else None
"""
# A draft's attention is the one that is not causal. In graphs it gets a wrong scale.
DRAFT_GRAPHS = """
from vllm_ascend.sim.ops import attention
launch = attention._Call.launch
def faulty(call, output, lse, workspace):
    if workspace is not None and call.atten_mask is None:
        call.scale = float("nan")
    launch(call, output, lse, workspace)
attention._Call.launch = faulty
"""
WITH_DRAFT = ("--only", "SwiGLU", "--model", MODEL, "--draft", DRAFTS / "dflash")
WITH_DRAFT += ("--max-num-batched-tokens", "256", "--kv-cache-memory-bytes", "512M")


@pytest.fixture
def check(tmp_path):
    def run(*arguments, fault=None):
        env = dict(os.environ)
        if fault:
            (tmp_path / "sitecustomize.py").write_text(fault)
            env.update(PYTHONPATH=str(tmp_path), VLLM_ASCEND_SIM_TRACE="")
        command = [Path(sys.executable).with_name("vllm-ascend"), "check", *arguments]
        ran = subprocess.run(command, env=env, stdout=subprocess.PIPE, text=True)
        print(ran.stdout)
        return ran.returncode, ran.stdout

    return run


def test_this_device_passes(check):
    status, report = check()
    assert status == 0
    assert re.search(r"^Chip +Atlas A[23]", report, re.MULTILINE)
    assert int(re.search(r"(\d+) passed, 0 failed", report)[1]) > 40


@pytest.mark.software_npu
@pytest.mark.nightly
def test_a_crash_is_blamed_on_its_probe_and_the_rest_still_run(check):
    status, report = check("--only", "rms norm", fault=CRASH)
    assert status == 1
    assert "FAIL  RMS norm\n        The process died with status -6" in report
    assert "ok    RMS norm with the residual add" in report


@pytest.mark.nightly
@pytest.mark.parametrize("method", ["dflash", "dspark"])
def test_the_small_draft_is_not_broken(check, method):
    status, report = check(*WITH_DRAFT, "--draft", DRAFTS / method)  # It states its own method.
    assert status == 0 and "graphs and eager mode agree" in report


@pytest.mark.nightly
@pytest.mark.software_npu
def test_a_fault_in_the_drafts_graph_is_told_from_weakness(check):
    status, report = check(*WITH_DRAFT, fault=DRAFT_GRAPHS)
    assert status == 1 and "Broken under graphs" in report
