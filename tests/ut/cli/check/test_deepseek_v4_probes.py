"""A card on which DeepSeek-V4's operators or kernels differ from ours fails the right probe."""

import pytest

from tests.support.faults import wrapped
from vllm_ascend.cli.check import probes
from vllm_ascend.sim.ops import sparse

pytestmark = pytest.mark.software_npu
KERNELS = "the compressor", "hyper-connections", "DeepSeek-V4", "Clamped"
NAMES = [name for name in probes.PROBES if any(part in name for part in ("Compressed", *KERNELS))]


def without_the_sink(real, query, keys, selected, *rest):
    return real(query, keys, selected.where(selected != 0, selected[:, 1:2]), *rest)


FAULTS = {
    "Compressed attention: a draft's block, fp16": wrapped(
        sparse, "attend_to_selected", without_the_sink
    ),
    "Compressed attention: all entries of 128 tokens, 64 heads": wrapped(
        sparse, "attend_to_selected", lambda real, *args: real(*args[:4], True)
    ),
    "Compressed attention: the indexer's entries of 4 tokens": wrapped(
        sparse, "scores", lambda real, query, weights, keys: real(query, weights.abs(), keys)
    ),
}


@pytest.mark.nightly
@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_fails_its_probe(name, monkeypatch):
    FAULTS[name](monkeypatch)
    assert "values are wrong" in probes.run(name).detail


@pytest.mark.parametrize("name", NAMES)
def test_a_probe_passes(name):
    finding = probes.run(name)
    assert finding.status == "ok", finding.detail
