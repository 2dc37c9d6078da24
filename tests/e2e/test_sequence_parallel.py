"""DP2 x TP2 with expert parallelism: each rank takes half of its replica's rows to the experts.

A verification has 3 rows and the graphs 3 and 9, so the halves need padding of their own.
"""

import pytest

from tests.support import probe, routed
from tests.support.engine import EXACT, Engine, greedy
from tests.support.reference import assert_greedy, random_prompts, tolerance, worst_draft_error

TARGETS = {"dflash": lambda checkpoints: checkpoints.target("qwen3_moe")}
NIGHTLY = pytest.mark.nightly


@pytest.fixture(
    scope="module",
    params=[
        ("dflash", "FULL_AND_PIECEWISE"),
        pytest.param(("dflash", "FULL_DECODE_ONLY"), marks=NIGHTLY),
    ],
    ids="-".join,
)
def served(checkpoints, request):
    kind, mode = request.param
    target = TARGETS[kind](checkpoints)
    speculation, draft = routed.speculation(checkpoints, kind, target, tokens=2)
    with Engine(
        target,
        speculative_config=speculation,
        data_parallel_size=2,
        tensor_parallel_size=2,
        enable_expert_parallel=True,
        max_num_seqs=4,
        max_num_batched_tokens=45,
        compilation_config={
            "cudagraph_mode": mode,
            "decode_cudagraph_capture_request_sizes": [1, 3],
            "prefill_cudagraph_capture_token_sizes": [5, 11],
        },
    ) as engine:
        engine.watch()
        engine.on_workers(probe.watch_dispatch)
        yield engine, checkpoints.models[target], draft


def watch_rows(worker):
    """Records how many rows each layer of experts is given by its own rank."""
    from vllm.model_executor.layers.fused_moe import MoERunner

    runner, worker.expert_inputs = worker.model_runner, []

    def note(layer, args, kwargs):
        worker.expert_inputs.append(len(kwargs.get("hidden_states", *args[:1])))

    for model in (runner.get_model(), runner.get_draft_model()):
        for layer in model.modules():
            if isinstance(layer, MoERunner):
                assert layer.moe_config.sp_size == 2
                layer.register_forward_pre_hook(note, with_kwargs=True)


def test_it_is_on(served):
    engine, *_ = served
    engine.on_workers(watch_rows)
    engine.tokens(random_prompts([13]), greedy(1), ranks=[0])
    rows = engine.on_workers(lambda worker: worker.expert_inputs)
    assert 7 in rows[0] and 7 in rows[1] and 13 not in rows[0]


@pytest.mark.parametrize(
    ("lengths", "ranks", "a_step"),
    [
        ([1], [1], ("FULL", 3, 3)),
        ([5, 2], [0, 0], ("FULL", 6, 9)),
        ([3, 101], [0, 1], ("NONE", 45, 45)),
        ([4, 5, 6, 7, 8], [1, 1, 1, 1, 0], ("NONE", 12, 12)),
    ],
    ids=["an idle rank", "padded beside an idle rank", "decode and prefill", "above the graphs"],
)
def test_text_and_drafts(served, lengths, ranks, a_step):
    engine, target, draft = served
    prompts = random_prompts(lengths, seed=len(lengths))
    engine.drafts(), engine.on_workers(probe.take_steps)
    assert_greedy(target, prompts, engine.tokens(prompts, greedy(16), ranks), EXACT)
    assert worst_draft_error(draft, target, engine.drafts()) < tolerance(EXACT)
    assert a_step in {step[:3] for steps in engine.on_workers(probe.take_steps) for step in steps}


def test_a_prompt_in_pieces_of_an_odd_size_beside_an_idle_rank(served):
    engine, target, draft = served
    prompts = random_prompts([7], seed=4)
    engine.drafts(), engine.on_workers(probe.take_steps)
    assert_greedy(target, prompts, engine.tokens(prompts, greedy(4), ranks=[1]), EXACT)
    assert worst_draft_error(draft, target, engine.drafts()) < tolerance(EXACT)
    mode, *_ = engine.on_workers(lambda worker: worker.compilation_config.cudagraph_mode)
    steps = engine.on_workers(probe.take_steps)[-1]
    assert probe.pads_a_prompt_in_pieces(steps) == mode.has_piecewise_cudagraphs()


@pytest.mark.software_npu
def test_no_kind_of_padding_reaches_an_expert(served):
    """A graph's, the idle rank's, or the row that makes the halves even."""
    engine, target, _ = served
    engine.on_workers(probe.take_steps)
    engine.on_workers(routed.count_expert_rows)
    engine.tokens(random_prompts([6, 3], seed=10), greedy(8), ranks=[0, 0])
    real = sum(rows for _, rows, _, _ in engine.on_workers(probe.take_steps)[0])
    layers = sum(hasattr(layer.mlp, "experts") for layer in target.model.layers)
    products = 2 * layers * target.config.num_experts_per_tok
    assert sum(engine.on_workers(lambda worker: sum(worker.expert_rows))) == real * products


def streams_taken_and_planned(worker):
    from vllm_ascend.deployment.plan.config import plan_of
    from vllm_ascend.device.runtime import current_chip
    from vllm_ascend.sim import graphs

    return graphs._in_use["streams"], plan_of(worker.vllm_config, current_chip()).streams


@pytest.mark.software_npu
def test_the_plan_covers_the_streams(served):
    for taken, planned in served[0].on_workers(streams_taken_and_planned):
        assert 0 < taken <= planned
