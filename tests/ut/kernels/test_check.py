"""Each rule of the kernel check fails a kernel that breaks it, under Huawei's real compiler."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
FAULTY_KERNELS = Path(__file__).with_name("faulty_kernels.py")
pytestmark = pytest.mark.software_npu  # They set triton-ascend beside stock Triton.


def run_python(*arguments: str) -> str:
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    run = subprocess.run(
        [sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr[-3000:]
    return run.stdout.splitlines()[-1]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    trace = tmp_path_factory.mktemp("trace")
    records = [
        {"kernel": "vllm.somewhere.new_kernel", "signature": {"x": "*i32"}, "constants": {}},
        {"kernel": "tests.ut.sim.a_tests_own_kernel", "signature": {}, "constants": {}},
        {
            "kernel": "vllm_ascend.example.breaks_on_a_flag",
            "signature": {"x": "*i32", "stride": "i32", "FLAG": "constexpr"},
            "constants": {"FLAG": True},
        },
    ]
    (trace / "kernels-1.jsonl").write_text("\n".join(map(json.dumps, records)))
    return json.loads(run_python(str(FAULTY_KERNELS), str(trace)))


@pytest.fixture(scope="module")
def failures(results) -> dict[str, list[str]]:
    return results[0]


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        ("doubles", "front end: "),
        ("unknown_keyword", "launch_pdl"),
        ("too_large", "UB overflow"),
        ("nearly_full", "over 85% of UB"),
        ("scattered_mask", "rewrites its whole tile"),
        ("load_under_a_scattered_mask", "loses its mask"),
        ("load_under_a_mixed_mask", "loses its mask"),
        ("gather", "scalar loop"),
        ("gather_before_a_product", "scalar loop"),
        ("too_large_a_product", "CC overflow"),
        ("gather_of_pairs", "scalar loop"),
        ("argmax", "carries an index"),
        ("max_with_index", "carries an index"),
        ("too_many_unfolded", "not folded"),
        ("new_kernel", "not in the catalogue"),
        ("breaks_on_a_flag", "can overflow"),
    ],
)
def test_a_broken_rule_fails(failures, kernel, message):
    assert failures[kernel]
    assert all(message in failure for failure in failures[kernel])


@pytest.mark.parametrize(
    ("faulty", "twin", "message"),
    [
        ("scattered_or", "scattered_sum", "a lock for each element"),
        ("gather_under_a_scattered_mask", "gather_under_a_range", "loses its mask"),
    ],
)
def test_a_scalar_loop_may_break_a_second_rule(failures, faulty, twin, message):
    assert any(message in failure for failure in failures[faulty])
    assert set(failures[twin]) == {"a scalar loop over the elements of a tile"}


@pytest.mark.parametrize(
    ("kernel", "line"),
    [
        ("rows_in_int32", "tl.program_id(0) * stride"),
        ("widened_too_late", "tl.program_id(0) * stride"),
        ("narrowed", ".to(tl.int32)"),
        ("rows_in_a_loop", "row * stride"),
        ("rows_by_a_running_sum", "offset += stride"),
        ("rows_in_a_while_loop", "offset += stride"),
        ("rows_by_a_faster_counter", "row * stride"),
        ("rows_from_one_branch", "row * stride"),
        ("rows_by_a_reduction", "row * stride"),
        ("blocks_from_a_table", "* (128 * 1024)"),
        ("slot_stored_from_int32", "* 1024"),
        ("unlisted_table", "* 2"),
    ],
)
def test_an_offset_that_can_overflow_is_named_by_its_line(failures, kernel, line):
    (failure,) = failures[kernel]
    number = re.fullmatch(r"an int32 offset can overflow at faulty_kernels.py:(\d+)", failure)[1]
    assert line in FAULTY_KERNELS.read_text().splitlines()[int(number) - 1]


@pytest.mark.parametrize(
    "kernel",
    [
        "half_full",
        "matrix_product",
        "loops_that_can_share_memory",
        "gather_of_rows",
        "as_many_folded",
        "one_lock_on_a_branch",
        "counts_programs",
        "one_row_fewer",
        "rows_in_int64",
        "rows_by_a_counter",
        "rows_by_a_moving_pointer",
        "requests_from_a_table",
        "hash_that_wraps",
        "masked_scalar",
        "respelled_argmax",
        "respelled_max_with_index",
    ],
)
def test_a_near_miss_passes(failures, kernel):
    assert failures[kernel] == []


def test_the_compiler_gets_right_what_the_check_has_no_rule_for(results):
    """vLLM's kernels rely on these, and older compilers got each of them wrong."""
    assert results[1] == {
        "unsigned_shift": [2**29 - 1] * 64,
        "division": [value // 3 for value in range(2**31 - 64, 2**31)],
        "masked_scalar": [7],
        "gather_under_a_range": [2, 64] + [0] * 62 + [2],
    }


def test_the_check_fails_without_a_trace(tmp_path):
    with pytest.raises(AssertionError, match="Coverage cannot be checked"):
        run_python("-m", "tools.kernel_check", "--trace", str(tmp_path))


def test_kernels_of_the_tests_themselves_need_no_cover(failures):
    assert "a_tests_own_kernel" not in failures


def test_an_older_triton_ascend_is_refused_at_start_up(tmp_path, monkeypatch):
    from vllm_ascend.kernels.runner import overrides

    (tmp_path / "triton_ascend-3.2.0.dist-info").mkdir()
    (tmp_path / "triton_ascend-3.2.0.dist-info/METADATA").write_text("Version: 3.2.0")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(RuntimeError, match="triton-ascend is 3.2.0.*install.sh triton"):
        overrides.register.__wrapped__()
