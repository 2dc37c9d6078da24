"""Each rule of the kernel check fails a kernel that breaks it, under Huawei's real compiler."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
pytestmark = pytest.mark.software_npu  # They set triton-ascend 3.2.0 beside stock Triton.


def run_python(*arguments: str) -> str:
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    run = subprocess.run(
        [sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr[-3000:]
    return run.stdout.splitlines()[-1]


@pytest.fixture(scope="module")
def failures(tmp_path_factory) -> dict[str, list[str]]:
    trace = tmp_path_factory.mktemp("trace")
    records = [
        {"kernel": "vllm.somewhere.new_kernel", "signature": {"x": "*i32"}, "constants": {}},
        {"kernel": "tests.ut.sim.a_tests_own_kernel", "signature": {}, "constants": {}},
        {
            "kernel": "vllm_ascend.example.breaks_on_a_flag",
            "signature": {"x": "*i32", "FLAG": "constexpr"},
            "constants": {"FLAG": True},
        },
    ]
    (trace / "kernels-1.jsonl").write_text("\n".join(map(json.dumps, records)))
    return json.loads(run_python(str(Path(__file__).with_name("faulty_kernels.py")), str(trace)))


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        ("chained_condition", "front end: chained boolean operators"),
        ("doubles", "but got fp64"),
        ("too_large", "UB overflow"),
        ("nearly_full", "over 85% of UB"),
        ("unsigned_shift", "unsigned >>"),
        ("division", "int32 //"),
        ("division_just_out_of_range", "int32 //"),
        ("scattered_mask", "rewrites its whole tile"),
        ("gather", "scalar loop"),
        ("argmax", "carries an index"),
        ("max_with_index", "carries an index"),
        ("masked_scalar", "loses its mask"),
        ("scalar_zeroed_by_another_mask", "loses its mask"),
        ("new_kernel", "not in the catalogue"),
        ("breaks_on_a_flag", "unsigned >>"),
    ],
)
def test_a_broken_rule_fails(failures, kernel, message):
    assert failures[kernel]
    assert all(message in failure for failure in failures[kernel])


@pytest.mark.parametrize(
    "kernel",
    ["half_full", "unsigned_shift_of_31_bits", "division_in_range", "division_of_token_ids"],
)
def test_a_near_miss_passes(failures, kernel):
    assert failures[kernel] == []


@pytest.mark.parametrize("kernel", ["load_under_a_scattered_mask", "range_repeated_in_a_branch"])
def test_a_vector_load_that_loses_its_mask_fails(failures, kernel):
    assert any("loses its mask" in failure for failure in failures[kernel])


@pytest.mark.parametrize(
    "kernel", ["argmax", "max_with_index", "masked_scalar", "range_repeated_in_a_branch"]
)
def test_respelling_cures(failures, kernel):
    assert failures[f"respelled_{kernel}"] == []


def test_the_check_fails_without_a_trace(tmp_path):
    with pytest.raises(AssertionError, match="Coverage cannot be checked"):
        run_python("-m", "tools.kernel_check", "--trace", str(tmp_path))


def test_kernels_of_the_tests_themselves_need_no_cover(failures):
    assert "a_tests_own_kernel" not in failures


def test_triton_ascend_still_lacks_what_the_shim_supplies():
    """When this fails after an upgrade, drop that part of patches/triton_ascend.py."""
    script = """
import importlib.util, sys
from tools.kernel_check import toolchain
toolchain.fetch()
sys.path.insert(0, str(toolchain.FOLDER))
import triton
print([importlib.util.find_spec(f"triton.{name}") for name in ("experimental", "knobs")],
      hasattr(triton.language.core, "_aggregate"))
"""
    assert run_python("-c", script) == "[None, None] False"


def test_vllm_and_our_kernels_import_under_triton_ascend_and_the_monitor_reports():
    script = """
import os, types
from tools.kernel_check import toolchain
toolchain.activate()
import vllm.v1.worker.gpu_worker
from vllm.triton_utils import HAS_TRITON, triton
from vllm.utils import jit_monitor
from vllm_ascend.kernels.runner import overrides
overrides.register()
jit_monitor.activate(mode="error")
try:
    triton.JITFunction.compiled_hook(fn=types.SimpleNamespace(name="late_kernel"))
except RuntimeError as error:
    print(HAS_TRITON, triton.__version__, os.environ["TRITON_ALL_BLOCKS_PARALLEL"],
          "late_kernel" in str(error))
"""
    assert run_python("-c", script) == "True 3.2.0 1 True"


def test_the_shim_leaves_a_newer_triton_alone():
    script = """
import os, sys, triton, triton.backends, triton.experimental.gluon.language
from vllm_ascend.patches.triton_ascend import apply
def names():
    return (triton.knobs, triton.experimental.gluon, triton.experimental.gluon.language,
            triton.language.core._aggregate, dict(vars(triton.JITFunction)))
os.environ.pop("TRITON_ALL_BLOCKS_PARALLEL", None)
before = names()
apply()
folds = "TRITON_ALL_BLOCKS_PARALLEL" in os.environ
triton.backends.backends["ascend"] = None  # As a triton-ascend built on this Triton would.
apply()
print(folds, names() == before)
"""
    assert run_python("-c", script) == "False True"
