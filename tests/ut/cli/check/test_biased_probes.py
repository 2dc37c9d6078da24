"""Each way in which a card might get a bias wrong fails a probe."""

import math

import pytest

from tests.support.faults import wrapped
from vllm_ascend.cli.check import probes
from vllm_ascend.sim.ops import attention

pytestmark = pytest.mark.software_npu
WINDOW = "Biased attention: a window"
MERGED = "Biased attention: near and far keys, merged by their log-sum-exp"
NAMES = [name for name in probes.PROBES if "biased" in name.lower() or "Short conv" in name]


def first_rows_bias(real, *args, bias, lse):
    return real(*args, bias=bias[:, :1], lse=lse)


def first_heads_bias(real, *args, bias, lse):
    return real(*args, bias=bias[:1].expand_as(bias), lse=lse)


def near_lse_in_base_two(real, *args, bias, lse):
    output = real(*args, bias=bias, lse=lse)
    if bias is not None:
        lse /= math.log(2)
    return output


@pytest.mark.parametrize("name", NAMES)
def test_the_software_npu_passes(name):
    finding = probes.run(name)
    assert finding.status == "ok", finding.detail


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        (WINDOW, first_rows_bias),
        (WINDOW, first_heads_bias),
        (MERGED, near_lse_in_base_two),
        ("Graph: updates of biased attention's far keys", near_lse_in_base_two),
    ],
)
def test_a_fault_fails_its_probe(name, fault, monkeypatch):
    wrapped(attention, "attend", fault)(monkeypatch)
    assert "values are wrong" in probes.run(name).detail
