"""A card whose latent operators differ from our sources fails the right probe."""

import pytest
import torch

from tests.support.faults import lose_updates, wrapped
from vllm_ascend.attention.latent import fused, packed_rows
from vllm_ascend.cli.check import probes
from vllm_ascend.sim.ops import latent, sparse

pytestmark = pytest.mark.software_npu
NAMES = [name for name in probes.PROBES if "atent attention" in name or "Sparse" in name]


def base_two(real, *args):
    output, lse = real(*args)
    return output, lse / 0.693


def one_key_fewer(real, query, keys, selected, *rest):
    return real(query, keys, selected[:, :-1], *rest)


def next_tiles_scale(real, rows, dtype):
    return real(torch.cat([rows[:, :-16], rows[:, -16:].roll(4, dims=1)], dim=1), dtype)


def one_scale_for_two_tiles(monkeypatch):
    monkeypatch.setattr(packed_rows, "TILE_SIZE", 256)


FAULTS = {
    "Sparse attention, int8 cache: padded batches in one graph": wrapped(
        sparse, "dequantize_keys", next_tiles_scale
    ),
    "Kernel: latent attention's inputs, int8 cache": one_scale_for_two_tiles,
    "Latent attention: 1 to 16 rows for each request": wrapped(
        latent, "hidden_keys", lambda real, rows, keys, *reach: real(rows, keys + 1, *reach)[:, :-1]
    ),
    "Latent attention: a draft's block, not causal": wrapped(
        latent, "attend", lambda real, *args: real(*args[:-1], (latent.UNLIMITED, 0))
    ),
    "Latent attention: a draft's window, not causal": wrapped(
        latent, "hidden_keys", lambda real, rows, keys, before, after: real(rows, keys, before)
    ),
    "Latent attention: expanded, in several calls": wrapped(latent, "attend", base_two),
    "Graph: updates of latent attention": wrapped(torch.npu, "graph_task_update_end", lose_updates),
    "Sparse attention: padded batches in one graph": wrapped(
        sparse, "attend_to_selected", one_key_fewer
    ),
    "Sparse attention: 32 indexer heads, fp16": wrapped(
        sparse, "scores", lambda real, query, weights, keys: real(query, weights.abs(), keys)
    ),
}


@pytest.mark.parametrize("name", NAMES)
def test_a_probe_passes_and_a_fault_fails_it(name, monkeypatch):
    finding = probes.run(name)
    assert finding.status == "ok", finding.detail
    if name in FAULTS:
        FAULTS[name](monkeypatch)
        assert "values are wrong" in probes.run(name).detail


def test_the_planes_lie_as_far_into_their_storage_as_an_engines(monkeypatch):
    monkeypatch.setattr(fused, "_operator_view", lambda plane: plane[:, None])
    assert "storage offset" in probes.run("Latent attention: one head").detail


def test_every_fault_has_its_probe():
    assert FAULTS.keys() < set(NAMES)
