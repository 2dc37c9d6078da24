"""DeepSeek, Kimi-K2 and GLM on latent and sparse attention, against transformers."""

import pytest

from tests.support import latent, probe
from tests.support.engine import EXACT, Engine, greedy
from tests.support.reference import (
    Answer,
    assert_greedy,
    random_prompts,
    tolerance,
    worst_draft_error,
)
from tests.support.routed import speculation

nightly = pytest.mark.nightly
LONG, *SHORT = random_prompts([740, 5, 40, 1, 17], seed=3)
# The long ones pass the token budget and ten times an indexer's top-k, and share two blocks.
PROMPTS = [SHORT[0], LONG[:300], *SHORT[1:], LONG[:280]]
# The expanded form: after a cached prefix, and with more keys than one call takes.
EXPANDED = [SHORT[0], LONG, *SHORT[1:], LONG[:300] + random_prompts([200])[0]]


def graphs(mode):
    """Few sizes, so that nearly every step is padded."""
    return dict(
        compilation_config={
            "cudagraph_mode": mode,
            "decode_cudagraph_capture_request_sizes": [2, 7],
            "prefill_cudagraph_capture_token_sizes": [11, 64],
        },
        max_num_seqs=7,
        max_model_len=768,
        max_num_batched_tokens=256,
    )


def join_one_by_one(llm, prompts, params):
    """A request arrives at every other step. Returns the answers and the tokens found cached."""
    core, waiting, outputs = llm.llm_engine, list(enumerate(prompts)), {}
    while len(outputs) < len(prompts):
        if waiting:
            index, prompt = waiting.pop(0)
            core.add_request(str(index), {"prompt_token_ids": prompt}, params)
        outputs.update((int(o.request_id), o) for _ in range(2) for o in core.step() if o.finished)
    ordered = [outputs[index] for index in range(len(prompts))]
    return [*map(Answer.of_output, ordered)], sum(output.num_cached_tokens for output in ordered)


@pytest.mark.parametrize(
    ("case", "draft", "mode"),
    [
        ("v3", "mtp", "FULL_DECODE_ONLY"),
        ("v2-lite", "eagle3", "FULL_AND_PIECEWISE"),
        ("glm-flash", "mtp", "FULL_DECODE_ONLY"),
        ("v3.2", "mtp", "FULL_AND_PIECEWISE"),
        ("glm-5", "mtp", "FULL"),
        pytest.param("v2", "dspark", "NONE", marks=nightly),
        pytest.param("kimi", "dflash", "FULL_DECODE_ONLY", marks=nightly),
        pytest.param("v3", "dflash-window", "PIECEWISE", marks=nightly),
        pytest.param("v3", "ngram", "FULL_DECODE_ONLY", marks=nightly),
        pytest.param("v3.2", "dflash", "FULL_DECODE_ONLY", marks=nightly),
        pytest.param("v3.2", "eagle3", "NONE", marks=nightly),
        pytest.param("glm-5-shared", "dspark", "FULL_AND_PIECEWISE", marks=nightly),
    ],
)
def test_a_family_and_its_draft_equal_their_references(checkpoints, case, draft, mode):
    target, prompts = latent.write(checkpoints, case), EXPANDED if case == "v3" else PROMPTS
    config, reference = speculation(checkpoints, draft, target)
    with Engine(target, speculative_config=config, **graphs(mode)) as engine:
        engine.watch()
        engine.on_workers(probe.watch_dispatch)
        answers, cached = engine.call(join_one_by_one, prompts, greedy(6))
        drafts, steps = engine.drafts(), engine.on_workers(probe.take_steps)[0]
        captured, planned = engine.on_workers(probe.captured_and_planned)[0]
    model = checkpoints.models[target]
    assert_greedy(model, prompts, answers, EXACT)
    assert cached >= 128 and captured == planned
    assert {step[0] for step in steps} - {"NONE"} == {m for m in ("FULL", "PIECEWISE") if m in mode}
    if reference is not None:
        assert worst_draft_error(reference, model, drafts) < tolerance(EXACT)
