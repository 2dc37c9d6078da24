"""What a steady step costs the host. `make bench` reports the same counts on a deeper model."""

import json

import pytest

from tests.support.engine import Engine
from tools.bench import serving, timeline
from tools.bench.steps import measure

pytestmark = pytest.mark.software_npu
LAYERS, DRAFT_LAYERS = 3, 2


def costs(checkpoints, draft, speculation=None, **options):
    target = checkpoints.target("qwen3")
    config = draft and checkpoints.speculation(
        draft, target, draft_sample_method="greedy", **speculation or {}
    )
    with Engine(target, speculative_config=config, dtype="bfloat16", **options) as engine:
        groups = engine.on_workers(lambda worker: len(worker.model_runner.attn_groups))[0]
        return groups, [engine.call(measure, requests) for requests in (1, 7)]


def test_no_read_without_speculation(checkpoints):
    for step in costs(checkpoints, None)[1]:
        assert step["blocking_reads"] == 0
        assert step["task_updates"] == LAYERS
        assert step["kernels_per_layer"] <= 10


@pytest.mark.parametrize(
    ("draft", "speculation"),
    [
        ("dflash-window", {}),
        ("dspark", {"num_speculative_tokens_per_batch_size": [[1, 2, 3], [3, 8, 1]]}),
    ],
)
def test_one_read_with_the_draft_queued_behind_it(checkpoints, draft, speculation):
    groups, steps = costs(checkpoints, draft, speculation)
    assert (groups > 1) == (draft == "dflash-window")
    for step in steps:
        assert (step["blocking_reads"], step["idle_reads"]) == (1, 0)
        assert step["runnable_during_read"] >= 10
        assert step["task_updates"] == LAYERS + DRAFT_LAYERS
        assert step["draft_launches"] > step["draft_launches_beyond_cuda"] == 0
        assert "task updates" in timeline.draw(step["outline"])


def test_flash_attention_needs_no_read_or_update(checkpoints):
    for step in costs(checkpoints, "dflash-window", attention_backend="FLASH_ATTN")[1]:
        assert step["blocking_reads"] == step["task_updates"] == 0


@pytest.mark.parametrize(("draft", "reads"), [("ngram", 1), ("eagle3", 2)])
@pytest.mark.nightly
def test_reads_of_the_other_drafts(checkpoints, draft, reads):
    """At K = 3. EAGLE3's first pass has the target's lengths, and each later pass reads its own."""
    assert [step["blocking_reads"] for step in costs(checkpoints, draft)[1]] == [reads] * 2


@pytest.mark.nightly
def test_the_benchmark_for_a_card(checkpoints, tmp_path, capsys):
    target = checkpoints.target("qwen3")
    flags = ["--max-num-seqs", "2", "--max-model-len", "512", "--kv-cache-memory-bytes", "64M"]
    serving.run(tmp_path, target, json.dumps(checkpoints.speculation("dflash", target)), [2], flags)
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[-2:]]
    assert [row[:2] for row in rows] == [["off", "2"], ["on", "2"]]
    assert all(float(figure) > 0 for row in rows for figure in row[2:])
