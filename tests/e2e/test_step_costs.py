"""What a steady step costs the host. `make bench` holds the same counts to the manual."""

import json
import subprocess
import sys

import pytest

from tests.support.engine import Engine
from tools.bench import timeline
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
        assert step["layer_operators"] == 10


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
        assert 0 < step["draft_launches"] <= groups + 2
        assert "task updates" in timeline.draw(step["outline"])


def test_flash_attention_needs_no_read_or_update(checkpoints):
    for step in costs(checkpoints, "dflash-window", attention_backend="FLASH_ATTN")[1]:
        assert step["blocking_reads"] == step["task_updates"] == 0


def test_eagle3s_passes_take_few_launches(checkpoints):
    for step in costs(checkpoints, "eagle3")[1]:
        assert (step["blocking_reads"], step["idle_reads"]) == (1, 0)
        assert 0 < step["draft_launches"] <= 6


@pytest.mark.nightly
def test_one_read_for_ngram(checkpoints):
    assert [step["blocking_reads"] for step in costs(checkpoints, "ngram")[1]] == [1, 1]


@pytest.mark.parametrize(
    "arguments",
    ["", "--official --models dense --modes breakable --sampling default --requests 8"],
    ids=["software", "official"],
)
@pytest.mark.nightly
@pytest.mark.timeout(2400)
def test_no_count_is_worse_than_the_manual_states(arguments, tmp_path):
    command = [sys.executable, "-m", "tools.bench", "--output", tmp_path, *arguments.split()]
    subprocess.run(command, check=True)
    (report,) = tmp_path.glob("*.json")
    assert all(row["launches"] and row["layer_operators"] for row in json.loads(report.read_text()))
