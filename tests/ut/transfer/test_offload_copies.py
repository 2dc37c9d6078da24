"""Batches of copies, and the rules that the software NPU holds them to."""

import numpy as np
import pytest
import torch

from vllm_ascend.cli.check import probes
from vllm_ascend.cli.check.probes.transfer import offload_copy, random_bytes
from vllm_ascend.sim import copies
from vllm_ascend.transfer import offload_copies

PROBE = "Offloading: scattered pages go to pinned memory and back"


@pytest.mark.parametrize("seed", range(5))
def test_runs_copy_the_bytes_that_their_pages_would(seed):
    generator = np.random.default_rng(seed)
    sources = np.flatnonzero(generator.random(60) < 0.8)
    targets = sources + np.cumsum(generator.random(len(sources)) < 0.2)
    order = generator.permutation(len(sources))
    pages = np.stack((sources * 8, targets * 8, generator.choice([8, 8, 5], len(sources))))

    def bytes_of(rows):
        return sorted((source + i, target + i) for source, target, n in rows for i in range(n))

    runs = offload_copies._runs(*pages[:, order])
    assert bytes_of(runs) == bytes_of(pages.T) and len(runs) < len(sources)


def test_the_probe_passes():
    assert probes.run(PROBE).status == "ok"


@pytest.mark.software_npu
def test_a_dropped_copy_fails_the_probe(monkeypatch):
    copy_each = torch._foreach_copy_

    def all_but_the_last(targets, sources, **options):
        copy_each(targets[:-1] or targets, sources[:-1] or sources, **options)

    monkeypatch.setattr(torch, "_foreach_copy_", all_but_the_last)
    assert "values are wrong" in probes.run(PROBE).detail


@pytest.mark.software_npu
def test_a_batch_is_hidden_until_it_is_awaited():
    pages = random_bytes(3, 64)
    host = torch.zeros_like(pages).pin_memory()
    torch._foreach_copy_(list(host), list(pages.to("npu")), non_blocking=True)
    assert not torch.equal(host, pages)
    torch.npu.synchronize()
    assert torch.equal(host, pages)


@pytest.mark.software_npu
def test_the_rules_of_a_batch():
    cache = random_bytes(4, 64).to("npu")
    host = torch.zeros(4, 64, dtype=torch.int8)
    rows = torch.arange(4)
    with pytest.raises(RuntimeError, match="unpinned"):
        offload_copy(cache, rows, host, rows)
    host = host.pin_memory()
    with pytest.raises(RuntimeError, match="outside the device's memory"):
        offload_copy(cache, rows + 1, host, rows)
    with pytest.raises(RuntimeError, match="ignores strides"):
        torch._foreach_copy_([host[:, 0]], [cache[:, 0]], non_blocking=True)
    count = copies.MAX_BATCH + 1
    with pytest.raises(RuntimeError, match="stack"):
        torch._foreach_copy_([host[0]] * count, [cache[0]] * count, non_blocking=True)
