"""Two ranks of a mixture of experts step together, however unevenly they are loaded."""

import pytest

from tests.support import probe, routed
from tests.support.engine import EXACT, Engine, greedy
from tests.support.reference import assert_greedy, random_prompts, tolerance, worst_draft_error

MAX_LEN = 320
OTHER_MODES = ("NONE", "PIECEWISE", "FULL_DECODE_ONLY", "FULL")


@pytest.fixture(
    scope="module",
    params=[None, *(pytest.param(m, marks=pytest.mark.nightly) for m in OTHER_MODES)],
    ids=lambda mode: mode or "default",
)
def engine(checkpoints, request):
    target = checkpoints.target("qwen3_moe")
    graphs = {
        "decode_cudagraph_capture_request_sizes": [1, 3],
        "prefill_cudagraph_capture_token_sizes": [5, 13, 48],
    }
    if request.param:
        graphs["cudagraph_mode"] = request.param
    with Engine(
        target,
        speculative_config=checkpoints.speculation("dflash", target),
        data_parallel_size=2,
        enable_expert_parallel=True,
        max_model_len=MAX_LEN,
        max_num_seqs=4,
        max_num_batched_tokens=64,
        kv_cache_memory_bytes=None,  # So that memory is profiled, with the draft.
        gpu_memory_utilization=0.1,
        compilation_config=graphs,
    ) as engine:
        engine.watch()
        engine.on_workers(probe.watch_dispatch)
        yield engine


@pytest.mark.parametrize(
    ("lengths", "ranks"),
    [
        ([5, 9, 2, 7], [0, 0, 0, 1]),
        ([6], [1]),
        ([3, 250], [0, 1]),
        ([3, 64 + 64 + 37], [0, 1]),
        ([4, 5, 6, 7, 8], [1, 1, 1, 1, 0]),
    ],
    ids=[
        "3 and 1",
        "1 and 0",
        "decode and prefill",
        "decode and a short chunk",
        "above the largest decode graph",
    ],
)
def test_uneven_loads_give_one_cards_text_and_drafts(checkpoints, engine, lengths, ranks):
    target = checkpoints.target("qwen3_moe")
    models = checkpoints.models[checkpoints.draft("dflash", target)], checkpoints.models[target]
    prompts = random_prompts(lengths, seed=len(lengths))
    engine.drafts()
    engine.on_workers(probe.take_steps)
    assert_greedy(models[1], prompts, engine.tokens(prompts, ranks=ranks), EXACT)
    assert worst_draft_error(*models, engine.drafts()) < tolerance(EXACT)
    (mode, _) = engine.on_workers(lambda worker: worker.compilation_config.cudagraph_mode)
    steps = [step for rank in engine.on_workers(probe.take_steps) for step in rank]
    if max(lengths) < 250:  # That one's chunks are all too long for a graph.
        assert probe.pads_a_prompt_in_pieces(steps) == mode.has_piecewise_cudagraphs()


def cache_bytes(worker):
    return [hash(cache.cpu().float().numpy().tobytes()) for cache in worker.model_runner.kv_caches]


def test_an_idle_ranks_dummy_steps_leave_its_cache_alone(engine):
    cached, other = random_prompts([260, 9], seed=8)
    first = engine.generate([cached], ranks=[0])[0]
    before = engine.on_workers(cache_bytes)
    engine.tokens([other], ranks=[1])
    after = engine.on_workers(cache_bytes)
    assert after[0] == before[0] and after[1] != before[1]
    again = engine.generate([cached], ranks=[0])[0]
    assert again.num_cached_tokens > 0
    assert again.outputs[0].token_ids == first.outputs[0].token_ids or not EXACT


def test_one_rank_at_the_length_limit_keeps_in_step(checkpoints, engine):
    prompts = random_prompts([MAX_LEN - 3, 4], seed=9)
    answers = engine.tokens(prompts, greedy(40), ranks=[0, 1])
    assert [len(answer) for answer in answers] == [3, 40]
    assert_greedy(checkpoints.models[checkpoints.target("qwen3_moe")], prompts, answers, EXACT)


@pytest.mark.software_npu
def test_padding_rows_reach_no_expert(engine):
    """Two requests run in the graph for three, beside a rank that has only dummy rows."""
    engine.on_workers(probe.take_steps)
    engine.on_workers(routed.count_expert_rows)
    engine.tokens(random_prompts([6, 3], seed=10), ranks=[0, 0])
    steps = engine.on_workers(probe.take_steps)[0]
    reached = sum(engine.on_workers(lambda worker: sum(worker.expert_rows)))
    layers, experts_per_row, products = 3, 2, 2
    assert reached == sum(real for _, real, _, _ in steps) * layers * experts_per_row * products
