"""Whatever the scheduler does to a batch, lengths stay exact and each step finds its graph."""

import pytest

from tests.support import placeholders, probe
from tests.support.engine import EXACT, Engine, greedy
from tests.support.reference import assert_greedy, random_prompts, tolerance, worst_draft_error

K = 3


@pytest.fixture(scope="module")
def target(checkpoints):
    return checkpoints.target("qwen3")


@pytest.fixture(scope="module")
def started(checkpoints, target):
    with Engine(
        target,
        speculative_config=checkpoints.speculation("dflash", target, K),
        compilation_config={"decode_cudagraph_capture_request_sizes": [8]},
        max_num_batched_tokens=64,
        num_gpu_blocks_override=10,
        per_request_spec_decode_metrics="detailed",
    ) as engine:
        engine.on_workers(probe.watch_drafts)
        engine.on_workers(probe.watch_dispatch)
        yield engine


@pytest.fixture
def engine(started):
    assert started.call(lambda llm: llm.reset_prefix_cache())
    started.on_workers(probe.poison_cache)
    started.on_workers(probe.take_steps)
    started.drafts()
    return started


@pytest.fixture
def check(checkpoints, target):
    def check(engine, prompts, params=None, draft="dflash"):
        answers = engine.tokens(prompts, params)
        assert_greedy(checkpoints.models[target], prompts, answers, EXACT)
        models = checkpoints.models[checkpoints.draft(draft, target)], checkpoints.models[target]
        assert worst_draft_error(*models, engine.drafts()) < tolerance(EXACT)
        return engine.on_workers(probe.take_steps)[0]

    return check


def test_one_graph_serves_a_batch_that_drains_and_refills(engine, check):
    prompts = random_prompts([6] * 12)
    lengths = [6] * 5 + [20, 20, 100] + [4, 30, 4, 4]
    steps = check(engine, prompts, [greedy(n) for n in lengths])
    steps += check(engine, prompts[:8])
    sizes = [len(rows) for mode, _, _, rows in steps if mode == "FULL"]
    assert {8, 1} < set(sizes) and 8 in sizes[sizes.index(1) :]


def test_chunked_prefill_beside_decodes(engine, check):
    steps = check(engine, random_prompts([3, 200, 7, 150]))
    assert any(K + 1 in rows and max(rows) > 32 for *_, rows in steps)
    assert probe.pads_a_prompt_in_pieces(steps, verify_len=K + 1)


def test_preemption_and_slot_reuse(engine, check):
    before = engine.counter("vllm:num_preemptions")
    check(engine, random_prompts([110] * 8), greedy(60))
    assert engine.counter("vllm:num_preemptions") > before


@pytest.mark.parametrize("lengths", [[K + 1], [60, K + 1]], ids=["alone", "beside a decode"])
def test_a_fresh_prompt_of_a_verifications_length_is_not_verified(engine, check, lengths):
    def late_arrival(llm, prompts):
        core = llm.llm_engine
        for index, prompt in enumerate(prompts):
            core.add_request(str(index), {"prompt_token_ids": prompt}, greedy())
            for _ in range(3):
                core.step()
        while core.has_unfinished_requests():
            core.step()

    engine.call(late_arrival, random_prompts(lengths))
    steps = engine.on_workers(probe.take_steps)[0]
    first = next(step for step in steps if step[3] == [K + 1] * len(lengths))
    assert first[0] == "PIECEWISE"
    assert steps[-1][0] == "FULL"


def test_placeholders_after_a_prefix_hit_are_not_accepted_or_counted(checkpoints, target, engine):
    prompt = placeholders.assert_rejected_and_uncounted(engine, checkpoints.models[target], K)
    before = engine.counter(placeholders.DRAFTS)
    (output,) = engine.generate([prompt])
    steps = sum(output.outputs[0].spec_decode_metrics.histogram)
    assert output.num_cached_tokens and steps == engine.counter(placeholders.DRAFTS) - before > 0


def test_a_request_runs_up_to_the_models_length(checkpoints, target, engine):
    prompts = random_prompts([500, 509])
    answers = engine.tokens(prompts)
    assert [len(answer) for answer in answers] == [12, 3]
    assert_greedy(checkpoints.models[target], prompts, answers, EXACT)


def test_a_budget_too_small_for_every_draft_and_a_low_prefill_threshold(checkpoints, target, check):
    """Also the legacy size option, with sizes that are no multiple of a verification."""
    with Engine(
        target,
        speculative_config=checkpoints.speculation("dspark", target, 8),
        max_num_batched_tokens=40,
        long_prefill_token_threshold=4,
        compilation_config={"cudagraph_capture_sizes": [4, 8, 16, 32, 40]},
    ) as engine:
        engine.watch()
        engine.on_workers(probe.watch_dispatch)
        steps = check(engine, random_prompts([5, 9, 13, 1] * 3), draft="dspark")
    assert max(len(rows) for *_, rows in steps) == 40 // 9


def test_dummy_requests_longer_than_the_model(checkpoints, target):
    options = {"cudagraph_mode": "FULL", "prefill_cudagraph_capture_token_sizes": [31]}
    with Engine(target, max_model_len=8, max_num_seqs=16, compilation_config=options) as engine:
        prompts = random_prompts([1, 2, 3, 4] * 4)
        assert_greedy(checkpoints.models[target], prompts, engine.tokens(prompts), EXACT)


def test_every_batch_has_graphs_when_draft_length_follows_the_load(checkpoints, target):
    schedule = [[1, 2, 3], [3, 8, 1], [9, 12, 0]]
    speculation = checkpoints.speculation(
        "dflash", target, K, num_speculative_tokens_per_batch_size=schedule
    )
    prompts = random_prompts([5] * 12)
    params = [greedy(n) for n in [8] * 4 + [20] * 6 + [40] * 2]
    with Engine(target, speculative_config=speculation, max_num_seqs=12) as engine:
        engine.watch()
        engine.on_workers(probe.watch_dispatch)
        assert_greedy(checkpoints.models[target], prompts, engine.tokens(prompts, params), EXACT)
        steps, drafts = engine.on_workers(probe.take_steps)[0], engine.drafts()
        ((captured, planned),) = engine.on_workers(probe.captured_and_planned)
    models = checkpoints.models[speculation["model"]], checkpoints.models[target]
    assert worst_draft_error(*models, drafts) < tolerance(EXACT)
    replayed = {(len(rows), rows[0]) for mode, *_, rows in steps if mode == "FULL"}
    assert {(12, 1), (8, 2), (2, 4)} <= replayed
    assert captured == planned and captured[1][-1] >= 8 * (K + 1)
