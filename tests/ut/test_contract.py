"""The contract can fail: the real wheel rejects each kind of mistake, and accepts its twin."""

import json
import subprocess
import sys

import pytest

from tools.contract import vendor


def tensor(*shape, dtype="bfloat16", device="npu"):
    stride = [shape[1], 1] if len(shape) == 2 else [1]
    return {"shape": shape, "stride": stride, "dtype": f"torch.{dtype}", "device": device}


NORM = {
    "op": "npu_rms_norm",
    "args": [tensor(4, 64), tensor(64)],
    "kwargs": {"epsilon": 1e-5},
    "results": [tensor(4, 64), tensor(4, 1, dtype="float32")],
}
ROTARY = {
    "op": "npu_mrope",
    "args": [tensor(4, dtype="int64"), tensor(4, 64), tensor(4, 64), tensor(9, 64), 64],
    "kwargs": {"rotary_mode": "interleave"},
    "results": [tensor(4, 64), tensor(4, 64)],
}
SWIGLU = "npu_swiglu(Tensor input, int dim=-1) -> Tensor"
# The judge, its claim, and a part of the fault that it must find.
CLAIMS = {
    "right call": ("recorded.calls", NORM, None),
    "keyword": ("recorded.calls", NORM | {"kwargs": {"eps": 1e-5}}, "eps"),
    "dtype": ("recorded.calls", NORM | {"results": [tensor(4, 64), tensor(4, 1)]}, "float32[4, 1]"),
    "shape": ("recorded.calls", NORM | {"args": [tensor(5, 64), tensor(64)]}, "bfloat16[5, 64]"),
    "op": ("recorded.calls", NORM | {"op": "npu_rms"}, "npu_rms"),
    "host": ("recorded.calls", NORM | {"args": [tensor(4, 64), tensor(64, device="cpu")]}, "cpu"),
    "right mode": ("recorded.calls", ROTARY, None),
    "mode": ("recorded.calls", ROTARY | {"kwargs": {"rotary_mode": "interleaved"}}, "rotary_mode"),
    "right aten": ("recorded.aten", {"op": "aten::mm"}, None),
    "aten": ("recorded.aten", {"op": "aten::linalg_eig"}, "CPU"),
    "structured aten": ("recorded.aten", {"op": "aten::special_zeta"}, "CPU"),
    "right schema": ("interface.schemas", SWIGLU, None),
    "schema": ("interface.schemas", SWIGLU.replace("=-1", "=0"), "dim=-1"),
    "right name": ("interface.names", "torch.npu.ExternalEvent", None),
    "name": ("interface.names", "torch.npu.CUDAGraph", "no such name"),
}
SCRIPT = """
import json, sys
from tools.contract import vendor
vendor.load()
from tools.contract import interface, recorded
claims = json.load(sys.stdin).items()
print(json.dumps({key: next(eval(judge)([claim]))[1] for key, (judge, claim, _) in claims}))
"""


@pytest.fixture(scope="module")
def faults():
    vendor.prepare()
    command, env = [sys.executable, "-c", SCRIPT], vendor.environment("a2")
    output = subprocess.check_output(command, env=env, input=json.dumps(CLAIMS), text=True)
    return json.loads(output.splitlines()[-1])


@pytest.mark.parametrize("key", CLAIMS)
def test_the_wheel_judges(faults, key):
    expected = CLAIMS[key][2]
    assert faults[key] is None if expected is None else expected in faults[key]


def contract(trace):
    command = [sys.executable, "-m", "tools.contract", "--trace", trace, "--only", "calls"]
    return subprocess.run(command, cwd=vendor.ROOT, capture_output=True, text=True)


def test_one_wrong_call_fails_the_command(tmp_path):
    calls = [json.dumps(CLAIMS[key][1]) for key in ("right call", "keyword")]
    (tmp_path / "calls-1.jsonl").write_text("\n".join([*calls, '{"op": "cut sh']))
    ran = contract(tmp_path)
    assert ran.returncode == 1
    assert "1 of 2 hold\n  FAIL npu_rms_norm" in ran.stdout


def test_a_missing_trace_fails_the_command(tmp_path):
    ran = contract(tmp_path)
    assert ran.returncode == 2 and "`make test` records one" in ran.stderr
