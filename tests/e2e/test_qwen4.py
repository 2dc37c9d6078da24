"""Qwen4 against transformers, with contexts of up to ten times what its indexer keeps."""

import pytest

from tests.e2e.test_hybrids import assert_drafts, assert_joining, start
from tests.support import probe, qwen4, routed
from tests.support.checkpoints import EOS
from tests.support.engine import EXACT, greedy
from tests.support.reference import assert_greedy, random_prompts
from tools.bench.steps import measure

NIGHTLY = pytest.mark.nightly


@pytest.fixture(scope="module")
def served(checkpoints):
    """With MTP, and states for four requests but too few blocks for all to grow."""
    target = qwen4.write(checkpoints)
    speculation, reference = routed.speculation(checkpoints, "mtp", target)
    with start(target, speculation, num_gpu_blocks_override=58) as engine:
        yield checkpoints.models[target], reference, engine


def test_mtp_with_requests_joining_and_crossing_blocks(served):
    """Chunks and drafts end anywhere in a group, and a text's end falls within n-grams."""
    model, reference, engine = served
    prompts = random_prompts([121, 1, 250, 39, 2])
    prompts[0][-2] = prompts[3][-1] = prompts[2][100] = EOS
    steps, _ = assert_joining(model, engine, prompts)
    assert_drafts(reference, model, engine)
    assert any(mode == "FULL" and real < padded for mode, real, padded, _ in steps)
    assert probe.pads_a_prompt_in_pieces(steps, verify_len=4)
    assert engine.on_workers(probe.null_blocks_are_finite) == [True]
    accepted = engine.counter("vllm:spec_decode_num_accepted_tokens")
    assert 0 < accepted < engine.counter("vllm:spec_decode_num_draft_tokens")
    ((captured, planned),) = engine.on_workers(probe.captured_and_planned)
    assert captured == planned


def test_preemption_and_prefix_hits(served):
    model, reference, engine = served
    shared, *others = random_prompts([256, 110, 111, 113, 116, 9], seed=2)
    engine.drafts()
    assert_joining(model, engine, others[:4], tokens=32)
    assert engine.counter("vllm:num_preemptions") > 0
    _, cached = assert_joining(model, engine, [shared + others[0], shared + others[4]])
    assert cached
    assert_drafts(reference, model, engine, every=8)


@pytest.mark.software_npu
def test_one_group_fewer_would_show(served):
    """Each group repeats one token, so that its keys are alike."""
    model, _, engine = served
    prompts = [[token for token in prompt for _ in range(4)] for prompt in random_prompts([75, 9])]
    answers = engine.tokens(prompts, greedy(8))
    assert_greedy(model, prompts, answers, EXACT)
    fewer = qwen4.keeping(model, qwen4.TEXT["indexer_budget"] - 4)
    for prompt, answer in zip(prompts, answers, strict=True):
        with pytest.raises(AssertionError):
            assert_greedy(fewer, [prompt], [answer], EXACT)


@pytest.mark.software_npu
def test_a_step_reads_at_most_once_and_updates_no_task(served):
    step = served[2].call(measure, 2)
    print(step)
    assert step["blocking_reads"] <= 1 and step["task_updates"] == 0
