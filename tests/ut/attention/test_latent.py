"""Latent attention under vLLM's padding, and what a prefill costs as its context grows."""

import itertools
import random
from collections import Counter

import pytest
import torch
from vllm.v1.attention.backend import CommonAttentionMetadata

from tests.support import latent
from vllm_ascend.attention.backend import Step
from vllm_ascend.attention.latent import fused, limits, sparse
from vllm_ascend.cli.check.probes.base import difference, noise, npu
from vllm_ascend.cli.check.probes.latent import LatentLayer
from vllm_ascend.sim import trace

pytestmark = pytest.mark.software_npu


def as_vllm_gives_it(layer, requests, rows=None):
    starts = torch.tensor([0, *itertools.accumulate(n for n, _ in requests)], dtype=torch.int32)
    return CommonAttentionMetadata(
        query_start_loc=npu(starts),
        query_start_loc_cpu=starts,
        seq_lens=npu([length for _, length in requests], torch.int32),
        num_reqs=len(requests),
        num_actual_tokens=rows or int(starts[-1]),
        max_query_len=max(n for n, _ in requests),
        max_seq_len=max(length for _, length in requests),
        block_table_tensor=layer.buffers.table[: len(requests)],
        slot_mapping=None,
    )


def eagerly(layer, query):
    return layer.attend(query)


def as_pieces_do(layer, query):
    return layer.impl.attend_in_pieces(layer, lambda: layer.latest, *layer.parts(query))


@pytest.mark.parametrize("attend", [eagerly, as_pieces_do])
def test_any_batch_outside_whole_graphs_equals_plain_attention(attend):
    chance, forms = random.Random(0), Counter()
    layer = LatentLayer(heads=1, width=6, token_budget=300)
    for _ in range(60):
        counts = chance.choices([1, 4, 16, 17, 191, 192, 200], k=chance.randint(1, 4))
        counts = sorted(counts) if chance.random() < 0.8 else counts
        requests = [(n, n + chance.choice([0, 1, 128, 400, 401, 560])) for n in counts]
        layer.schedule(requests)
        result = attend(layer, npu(query := layer.queries(sum(counts) + chance.choice([0, 7]))))
        assert difference(result[: sum(counts)], layer.reference(query, requests)) is None, requests
        assert not result[sum(counts) :].any()
        forms.update((len(g.key_ends) > 1, bool(g.earlier)) for g in layer.latest.parts(True)[1])
    assert len(forms) == 3  # One request, several in a call, and one in several calls.


def test_fillers_stay_within_the_operators_rows(configure, checkpoints):
    """A graph keyed by rows may have every request real, and many rows to spare."""
    target = latent.write(checkpoints, "v2-lite")
    speculation = checkpoints.speculation("dspark", target, 15, enable_adaptive_verification=True)
    config, layer = (
        configure(target, speculative_config=speculation, max_num_seqs=8),
        LatentLayer(1),
    )
    builder = fused.LatentMetadataBuilder(None, [], config, torch.device("npu"))
    ends = builder.build(0, as_vllm_gives_it(layer, [(2, 9)] * 8, 128)).arguments(128)[
        "actual_seq_lengths"
    ]
    assert ends[-1] == 128 and max(b - a for a, b in itertools.pairwise(ends)) == limits.MAX_ROWS


def attend_once(layer, rows, context):
    """Its launches, and the peak of its memory."""
    requests, parts = [(rows, context + rows)], layer.parts(npu(layer.queries(rows)))
    scoring = npu(noise(rows, 2, 128)), npu(noise(rows, 2))
    step = Step(as_vllm_gives_it(layer, requests))
    layer.schedule(requests)
    torch.npu.reset_peak_memory_stats()
    before = torch.npu.memory_allocated()
    with trace.record() as events:
        if layer.impl.is_sparse:
            chosen = sparse.best_keys(*scoring, layer.planes[2], sparse.Batch.of(step), 64)
            layer.impl.attend(layer, *parts, step, chosen)
        else:
            layer.impl.attend(layer, *parts, layer.latest)
    return sum(e.kind == "launch" for e in events), torch.npu.max_memory_allocated() - before


@pytest.mark.parametrize(
    ("shape", "growth"),
    [
        ({}, 10),
        (dict(qk_nope_head_dim=192, v_head_dim=256), 1),
        (dict(kind=sparse.SparseLatentAttention), 1),
    ],
    ids=["expanded", "pieces", "sparse"],
)
def test_ten_times_the_context(shape, growth):
    rows, layer = 256, LatentLayer(heads=2, width=102, token_budget=256, **shape)
    workspace = attend_once(layer, 1, 1280)[1]
    (launches, peak), (more, later) = (attend_once(layer, rows, n) for n in (1280, 12800))
    print(f"Launches {launches} and {more}; {peak - workspace} and {later - workspace} bytes")
    assert more <= growth * launches
    assert later - peak < 8 * 12800  # Only the slots of the keys grow.
    assert workspace < limits.WORKSPACE_BYTES  # The profile claims these two.
    assert later - workspace < 2 * rows * layer.impl.row_width()
