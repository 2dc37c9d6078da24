from dataclasses import replace

import numpy as np
import pytest
import torch
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.worker.gpu.input_batch import InputBatch, InputBuffers

from vllm_ascend.attention.lengths.ledger import LengthLedger, MultiModuleLedger

BOUND = 99  # What vLLM's upper bound says.


class Step:
    def __init__(self, ledger, slots, rows, verifying):
        self.ledger = ledger
        self.batch = replace(
            InputBatch.make_dummy(len(slots), sum(rows), InputBuffers(4, 64, torch.device("npu"))),
            idx_mapping_np=np.array(slots),
            num_scheduled_tokens=np.array(rows),
            num_draft_tokens_per_req=np.array(rows) - 1 if verifying else None,
        )
        ledger.begin_step(self.batch)
        self.target = ledger.target_lengths(self.common(rows))

    def common(self, rows):
        starts = torch.tensor([0, *rows]).cumsum(0)
        return CommonAttentionMetadata(
            *(starts.to("npu"), starts, None, len(rows), sum(rows), max(rows), 32, None, None),
            seq_lens_cpu_upper_bound=torch.full((len(rows),), BOUND),
        )

    def end(self, computed_on_device):
        self.ledger.end_step(torch.tensor(computed_on_device, dtype=torch.int32, device="npu"))

    def draft(self, block):
        common = self.common([block] * self.batch.num_reqs)
        return self.ledger.draft_lengths(common)()[1]


@pytest.fixture
def ledger():
    ledger = LengthLedger(4)
    ledger.admit(0, 10)
    ledger.admit(2, 27)
    return ledger


def test_one_read_serves_the_draft_and_the_next_target(ledger):
    step = Step(ledger, [2, 0], [4, 4], verifying=True)
    assert step.target() == ([4, 8], [31, 14])
    step.end([11, 0, 31, 0])
    assert step.draft(3) == [32, 14]  # The first is cut at the model's length.
    assert Step(ledger, [0], [4], verifying=True).target()[1] == [15]


def test_a_slot_reused_while_its_read_is_pending(ledger):
    Step(ledger, [0, 2], [4, 4], verifying=True).end([12, 0, 28, 0])
    ledger.admit(0, 0)
    assert Step(ledger, [2, 0], [1, 7], verifying=False).target()[1] == [29, 7]


def test_a_step_without_drafts_ignores_the_device(ledger):
    step = Step(ledger, [0], [6], verifying=False)
    step.end([-1] * 4)
    assert step.draft(3) == [19]


def test_the_targets_lengths_do_not_move_when_they_are_first_asked_for_late(ledger):
    step = Step(ledger, [0], [4], verifying=True)
    step.end([12, 0, 27, 0])
    assert step.target()[1] == [14]


def test_a_dummy_batch_is_not_taken_for_the_last_real_one(ledger):
    step = Step(ledger, [0], [4], verifying=True)
    ledger.begin_dummy_step(None)
    assert ledger.target_lengths(step.common([4]))()[1] == [BOUND]
    assert step.draft(3) == [BOUND]


def test_each_pass_of_a_draft_follows_those_before_it(ledger):
    step = Step(ledger, [2, 0], [4, 4], verifying=True)
    step.end([11, 0, 30, 0])
    assert [step.draft(1) for _ in range(3)] == [[31, 12], [32, 13], [32, 14]]
    step = Step(ledger, [0], [4], verifying=True)
    step.end([13, 0, 30, 0])
    assert step.draft(1) == [14]


def test_a_captured_pass_gets_the_lengths_of_each_later_step(ledger):
    step = Step(ledger, [2, 0], [4, 4], verifying=True)
    captured = step.common([1] * 4)
    step.end([11, 0, 28, 0])
    assert ledger.draft_pass_lengths(captured, 3) == ([1, 2], [31, 14])
    Step(ledger, [0], [4], verifying=True).end([13, 0, 28, 0])
    assert ledger.draft_pass_lengths(captured, 3) == ([1], [16])


def test_a_dummy_steps_draft_has_its_context_and_fits_its_graph(ledger):
    step = Step(ledger, [2, 0, 1], [4, 4, 4], verifying=True)
    bounds = torch.tensor([20, 21, 22])
    ledger.begin_dummy_step(replace(step.batch, seq_lens_cpu_upper_bound=bounds))
    assert ledger.draft_pass_lengths(step.common([1, 1]), 2) == ([1, 2], [22, 23])


@pytest.mark.parametrize("is_asked", [True, False])
def test_modules_move_back_only_over_the_inputs_that_were_kept(is_asked):
    """A request that resumes from a prefix hit has none, and gains some with every step."""
    ledger = MultiModuleLedger(4, num_modules=4)
    ledger.admit(0, 10)
    for computed, kv_len in ((11, 15), (12, 15)):
        step = Step(ledger, [0], [5], verifying=True)
        step.end([computed, 0, 0, 0])
        if is_asked:
            assert step.draft(5) == [kv_len]
    step = Step(ledger, [0], [5], verifying=True)
    step.end([13, 0, 0, 0])
    assert step.draft(5) == [15]
    ledger.admit(0, 20)
    step = Step(ledger, [0], [5], verifying=True)
    step.end([21, 0, 0, 0])
    assert step.draft(5) == [25]
