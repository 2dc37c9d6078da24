"""Biased attention's tiles, and what its bias costs."""

import random

import pytest
import torch

from tests.support.faults import wrapped
from vllm_ascend.attention.biased import attend
from vllm_ascend.attention.biased.tiles import cut
from vllm_ascend.cli.check.probes.base import npu
from vllm_ascend.cli.check.probes.biased import VERIFIED, BiasedLayer


@pytest.mark.parametrize("seed", range(20))
def test_tiles_hold_each_row_once_and_keep_to_the_budget(seed):
    generator = random.Random(seed)
    query_lens = generator.choices([1, 4, 9, 10, 127, 128, 129, 300], k=generator.randint(1, 8))
    starts = torch.tensor([0, *query_lens, 0, 0]).cumsum(0).tolist()
    rows = torch.arange(starts[-1], dtype=torch.float32, device="npu")[:, None]
    restored = torch.full_like(rows, -1)
    for tiles in cut(starts, decode_rows=9, max_rows=starts[-1], device=rows.device):
        tiled = tiles.gather(rows)
        assert tiled.numel() <= starts[-1]
        assert len({query_lens[request] > 9 for request in tiles.requests}) == 1
        first_rows = [starts[request] for request in tiles.requests] + tiles.offsets
        assert tiled[:, 0, 0].tolist() == first_rows.tolist()
        tiles.scatter(tiled, restored)
    assert restored.tolist() == rows.tolist()


@pytest.mark.parametrize(("is_window", "num_keys"), [(True, 768), (False, 1280)])
def test_a_rows_bias_is_the_same_at_ten_times_the_context(is_window, num_keys, monkeypatch):
    built = []

    def recording(real, *args):
        built.append(real(*args))
        return built[-1]

    wrapped(attend, "near_bias", recording)(monkeypatch)
    layer = BiasedLayer(is_window, max_len=12_800)
    for kv_len in (1280, 12_800):
        layer.schedule([(VERIFIED, kv_len)])
        layer.attend(*map(npu, layer.inputs(VERIFIED)))
    assert [bias.shape[2:] for bias in built] == [(VERIFIED, num_keys)] * 2
