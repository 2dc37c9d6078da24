"""The tool that finds a kernel's busiest core, and what it finds for verification."""

import json
from pathlib import Path

import pytest

from tests.ut.kernels.test_check import run_python

pytestmark = pytest.mark.software_npu  # They set triton-ascend beside stock Triton.


@pytest.fixture(scope="module")
def results():
    return json.loads(run_python(str(Path(__file__).with_name("measured_kernels.py"))))


def test_folding_can_leave_cores_idle(results):
    """Twenty tiles fall on the five cores whose index divides by 8, in each of two launches."""
    assert results["folded"] == {"sum": 40, "total": 40, "busiest": 8, "cores": [5, 5]}


def test_at_best_a_program_takes_a_free_core(results):
    assert results["at best"] == results["folded"] | {"busiest": 2}


@pytest.mark.parametrize("kernel", ["bound by transfers", "bound by arithmetic"])
def test_operations_add_up_as_in_the_cost_model(results, kernel):
    as_run, as_written = results[kernel]
    assert as_run == pytest.approx(as_written, rel=0.01)


@pytest.mark.parametrize(("sampling", "passes"), [("top-k 20", 1.6), ("temperature alone", 3.2)])
def test_one_requests_verification_is_spread_over_the_cores(results, sampling, passes):
    """The official plugin's busiest core does 2.14 passes: these are 0.75 and 1.5 times that."""
    cores, busiest = results[sampling]
    assert cores == [40, 38, 1]
    assert busiest < passes
