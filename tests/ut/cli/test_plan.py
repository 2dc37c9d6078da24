import json
import os
import subprocess

import pytest

from tools.server import BIN
from vllm_ascend.cli import plan
from vllm_ascend.device import runtime


@pytest.fixture
def flags(checkpoints, target, deep_target, monkeypatch):
    monkeypatch.setattr(runtime, "assumed_chip", None)
    monkeypatch.setattr(os, "environ", os.environ.copy())
    speculation = json.dumps(checkpoints.speculation("dflash", target, tokens=8))
    return [deep_target, "-tp", "2", "--speculative_config", speculation]


def test_the_command_needs_neither_card_nor_weights(flags):
    env = {name: value for name, value in os.environ.items() if name != "VLLM_ASCEND_SIM"}
    budget = ["--max-num-seqs", "256", "--max-num-batched-tokens", "2048"]
    command = [BIN / "vllm-ascend", "plan", "--json", *flags, *budget, "--chip", "A3"]
    facts = json.loads(subprocess.run(command, env=env, stdout=subprocess.PIPE, check=True).stdout)
    assert (facts["chip"], facts["admitted_requests"]) == ("Atlas A3", 227)
    assert facts["limits"][0]["remedy"] == "--max-num-batched-tokens 2304 admits all."
    assert facts["batches"][-1] == {"requests": 227, "rows": 2043, "graph_rows": 2043}


def test_the_table(flags, capsys):
    assert plan.main([*flags, "-cc", '{"max_cudagraph_capture_size": 128}']) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "Admitted requests 256 of 256" in lines
    assert "15-256 135-2304 eager -" in lines
    assert any("graphs for only 14 of 256" in line for line in lines)


def test_a_refusal_is_one_line(flags, capsys):
    assert plan.main([*flags, "--block-size", "16"]) == 1
    assert capsys.readouterr().err.splitlines()[-1] == (
        "`vllm serve` would refuse this: --block-size 16 is not supported on Ascend. Use 128."
    )
