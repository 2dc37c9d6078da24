"""What a steady step costs the host. `make bench` reports the same counts on a deeper model."""

import pytest

from tests.support.engine import Engine
from tools.bench.counts import CUDA_DRAFT_LAUNCHES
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
        # vLLM itself blanks the unused context rows of a padded or shortened step.
        assert step["draft_launches"] <= CUDA_DRAFT_LAUNCHES + 1


def test_flash_attention_needs_no_read_or_update(checkpoints):
    for step in costs(checkpoints, "dflash-window", attention_backend="FLASH_ATTN")[1]:
        assert step["blocking_reads"] == step["task_updates"] == 0
