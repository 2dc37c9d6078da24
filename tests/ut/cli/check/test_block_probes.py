"""Each way in which a card's indexer might differ from its source fails a probe."""

import pytest
import torch

from tests.support.faults import wrapped
from vllm_ascend.cli.check import probes
from vllm_ascend.sim.ops import sparse

pytestmark = pytest.mark.software_npu
NAMES = [name for name in probes.PROBES if "block-sparse" in name.lower()]
RANKING = "Block-sparse attention: the indexer ranks signed scores, the best first"


def scored(change):
    return wrapped(sparse, "scores", lambda real, *args: change(real(*args)))


def listed(change):
    def fault(real, name, compute):
        def changed(output, *args):
            compute(output, *args)
            output.copy_(change(output))

        return real(name, changed)

    return wrapped(sparse, "Operator", fault)


FAULTS = {
    "no negative scores": scored(torch.relu),
    "keys by position": listed(lambda ranking: ranking.sort(descending=True).values),
    "only the first half": listed(lambda ranking: ranking[..., :1024].repeat(1, 1, 2)),
}


@pytest.mark.parametrize("name", NAMES)
def test_the_software_npu_passes(name):
    finding = probes.run(name)
    assert finding.status == "ok", finding.detail


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_fails_the_probe(fault, monkeypatch):
    FAULTS[fault](monkeypatch)
    assert "values are wrong" in probes.run(RANKING).detail
