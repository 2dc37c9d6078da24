"""Decode context parallelism within one process. tests/e2e/test_context_parallel.py has engines."""

import random

import pytest
import torch
import torch_npu

from tests.support.faults import lose_updates, wrapped
from vllm_ascend.attention.latent import expanded, sharded
from vllm_ascend.attention.latent.shards import Shards
from vllm_ascend.cli.check import probes
from vllm_ascend.cli.check.probes.base import difference, npu
from vllm_ascend.cli.check.probes.shards import ShardedLayer
from vllm_ascend.sim.ops import latent

pytestmark = pytest.mark.software_npu
NIGHTLY = pytest.mark.nightly


def owners(length, shards):
    return torch.arange(length) // shards.interleave % shards.size


@pytest.mark.parametrize("interleave", [1, 4, 128])
def test_local_lengths_count_a_ranks_tokens(interleave):
    for rank in range(4):
        shards = Shards(4, interleave, rank)
        counts = (owners(1100, shards) == rank).cumsum(0).tolist()
        assert [shards.local_len(length) for length in range(1101)] == [0, *counts]


@pytest.mark.parametrize(("ranks", "interleave"), [(4, 2), pytest.param(2, 128, marks=NIGHTLY)])
def test_any_batch_equals_attention_without_shards(ranks, interleave):
    chance = random.Random(0)
    layer = ShardedLayer(heads=ranks, ranks=ranks, interleave=interleave, token_budget=80)
    for _ in range(20):
        counts = chance.choices([1, 2, 4, 16, 17, 40], k=chance.randint(1, 4))
        contexts = chance.choices([0, 1, 2, 120, 127, 128, 250, 255, 256, 470], k=len(counts))
        requests = [(rows, rows + context) for rows, context in zip(counts, contexts, strict=True)]
        layer.schedule(requests)
        query = layer.queries(sum(counts))
        result = layer.attend(npu(query))
        assert difference(result, layer.reference(query, requests)) is None, requests


@pytest.mark.parametrize(("ranks", "interleave"), [(2, 1), (4, 8), (4, 128)])
def test_gathered_keys_come_back_in_order(ranks, interleave):
    """Each key is a number that names its request and position."""
    shards = Shards(ranks, interleave)
    length = 3 * 128 * ranks
    block_table = torch.randperm(9, dtype=torch.int32).view(3, 3)
    keys = torch.arange(3 * length).view(3, length)
    planes = torch.zeros(ranks, 9, 128, dtype=torch.int64)
    for rank, plane in enumerate(planes):
        plane[block_table] = keys[:, owners(length, shards) == rank].view(3, 3, 128)
    chance = random.Random(0)
    for _ in range(30):
        runs = [
            (request, range(*sorted(chance.sample(range(length + 1), 2))))
            for request in range(chance.randint(0, 2), 3)
        ]
        located = sharded._locate_in_shards(shards, block_table, runs)
        gathered = torch.cat([located.local.read(plane) for plane in planes])
        expected = torch.cat([keys[request, positions] for request, positions in runs])
        assert torch.equal(gathered[located.order], expected)
        assert len(gathered) < len(expected) + 2 * shards.period * len(runs)


def test_a_call_finds_the_slots_of_its_own_keys_alone():
    block_table = torch.arange(1000, dtype=torch.int32)[None]
    keys = expanded.locate(block_table, [(0, range(100_000, 100_500))])
    assert keys.slots.tolist() == list(range(100_000, 100_500))
    assert keys.slots.untyped_storage().nbytes() <= 4 * (500 + 2 * 128)


def base_two(real, *args):
    output, lse = real(*args)
    return output, lse / 0.693


def always_causal(real, query, key, value, scale, reach):
    return real(query, key, value, scale, (latent.UNLIMITED, 0))


NAMES = [name for name in probes.PROBES if "harded keys" in name]
FAULTS = {
    "Sharded keys: several rows without a mask, and a log-sum-exp": wrapped(
        latent, "attend", base_two
    ),
    "Sharded keys: a draft's block, not causal": wrapped(latent, "attend", always_causal),
    "Graph: updates of attention to sharded keys": wrapped(
        torch.npu, "graph_task_update_end", lose_updates
    ),
}


@pytest.mark.parametrize(
    "name", [name if name in FAULTS else pytest.param(name, marks=NIGHTLY) for name in NAMES]
)
def test_a_probe_passes_and_a_fault_fails_it(name, monkeypatch):
    assert FAULTS.keys() < set(NAMES)
    finding = probes.run(name)
    assert finding.status == "ok", finding.detail
    if name in FAULTS:
        FAULTS[name](monkeypatch)
        assert "values are wrong" in probes.run(name).detail


def absorbed_call(kv_lens, lse, **options):
    query = npu(torch.randn(4, 1, 512), torch.bfloat16)
    cache = npu(torch.randn(1, 1, 128, 512), torch.bfloat16)
    torch_npu.npu_fused_infer_attention_score.out(
        query,
        cache,
        cache,
        query_rope=query[..., :64].contiguous(),
        key_rope=cache[..., :64].contiguous(),
        block_table=npu([[0], [0]], torch.int32),
        actual_seq_lengths=[2, 4],
        actual_seq_lengths_kv=kv_lens,
        num_key_value_heads=1,
        input_layout="TND",
        block_size=128,
        softmax_lse_flag=True,
        out=[torch.empty_like(query), lse],
        **options,
    )
    return lse.cpu().flatten()


def test_the_operator_gives_no_log_sum_exp_for_a_request_without_keys():
    lse = absorbed_call([0, 1], npu(torch.zeros(4, 1, 1)))
    assert lse.isfinite().tolist() == [False, False, True, True]


def test_the_operator_refuses_another_shape_of_log_sum_exp_and_the_tree_mask():
    with pytest.raises(RuntimeError, match="log-sum-exp"):
        absorbed_call([2, 2], npu(torch.zeros(4, 1)))
    with pytest.raises(RuntimeError, match="sparse_mode"):
        mask = npu(torch.zeros(8), torch.bool)
        absorbed_call([2, 2], npu(torch.zeros(4, 1, 1)), sparse_mode=9, atten_mask=mask)
