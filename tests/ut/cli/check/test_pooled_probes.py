"""A card on which attention by pooled keys differs from ours fails its probe."""

import re

import pytest

from tests.support.faults import wrapped
from vllm_ascend.cli.check import probes
from vllm_ascend.sim.ops import sparse

pytestmark = pytest.mark.software_npu
NAMES = [name for name in probes.PROBES if re.search("^Pooled keys|n-gram(s| layer)|Qwen4", name)]


def in_pages_of_128(real, cache, blocks, length):
    """As an operator would that found a row in its page by a mask of bits."""
    rows = real(cache, blocks, length)
    if cache.shape[-1] != 512:
        return rows
    pages = rows.view(-1, cache.shape[1], 512)
    return pages[:, [row % 128 for row in range(cache.shape[1])]].flatten(0, 1)


FAULTS = {
    "Pooled keys: a mean, 4 index heads, 2 KV heads": wrapped(sparse, "paged", in_pages_of_128),
    "Pooled keys: a softmax, 32 index heads, fp16": wrapped(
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
