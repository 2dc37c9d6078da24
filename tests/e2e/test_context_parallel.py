"""--decode-context-parallel-size, against transformers and against engines without it."""

import pytest

from tests.e2e import test_endurance, test_hybrids, test_memory, test_planned_memory
from tests.support import kimi, latent, latent_drafts, probe, routed, shards
from tests.support.engine import EXACT, Engine, greedy
from tests.support.latent import few_graphs
from tests.support.placeholders import block_and_one
from tests.support.planning import Deployment
from tests.support.quantiles import assert_as_close_as_transformers
from tests.support.reference import assert_greedy, random_prompts, tolerance, worst_draft_error
from tests.support.shards import sharded
from tests.support.speculative_options import SHARDED_DRAFT

nightly = pytest.mark.nightly
LONG, *SHORT = random_prompts([740, 5, 1, 125, 251], seed=3)
# Rank 1 has no key of the second. Answers cross a turn of 128 tokens, and a block of two ranks.
# The long one has more keys than one expanded call takes, and the last two hit its blocks.
PROMPTS = [*SHORT, LONG, LONG[:520] + random_prompts([200])[0], LONG[:530]]
ARRIVALS = list(zip([0, 1, 2, 3, 4, 10, 12], PROMPTS, strict=True))
# With the usual seed, two experts' scores for one token are so close that rounding decides.
FOUR_HEADS = dict(num_attention_heads=4, num_key_value_heads=4, seed=2)
MANY_HEADS = dict(num_attention_heads=32, num_key_value_heads=32)


def kimi_k3_steps(checkpoints, target, speculation, reference, cached, joining, **options):
    """Each of `joining` arrives alone, while two requests verify. `cached` were served before.

    Returns all steps, their costs, and the tokens of each joining request that were cache hits.
    """
    model = checkpoints.models[target]
    running = random_prompts([9, 120], seed=7)
    arrivals = [(0, prompt) for prompt in running]
    arrivals += [(4 + 4 * index, prompt) for index, prompt in enumerate(joining)]
    params = [greedy(12 * len(joining))] * len(running) + [greedy(3)] * len(joining)
    with test_hybrids.start(target, speculation, **kimi.ENGINE_OPTIONS, **options) as engine:
        for prompt in cached:
            engine.tokens([prompt], greedy(1))
        engine.on_workers(probe.take_steps)
        engine.on_workers(shards.watch_steps)
        answers, hits = shards.answers_on_schedule(engine, arrivals, params)
        steps, costs = engine.on_workers(shards.take_steps)[0]
        test_hybrids.assert_drafts(reference, model, engine, every=8)
    assert_greedy(model, running + joining, answers, EXACT)
    return steps, costs, hits[len(running) :]


def joining_steps(steps, count):
    """The first step of each joining request, in which both running requests must verify."""
    found = [next(step for step in steps if str(2 + index) in step.rows) for index in range(count)]
    assert all((step.rows["0"], step.rows["1"]) == (4, 4) for step in found)
    return [
        (step.mode, step.rows[str(2 + index)], step.accepted[str(2 + index)])
        for index, step in enumerate(found)
    ]


@pytest.mark.parametrize(
    ("draft", "size", "shape"),
    [("eagle3", 2, {}), pytest.param("dspark", 4, dict(kda=(("num_heads", 4),)), marks=nightly)],
    ids=["eagle3", "dspark-on-four"],
)
def test_kimi_k3s_last_prompt_tokens_and_short_prefills_join_verifications(
    checkpoints, draft, size, shape
):
    target = kimi.write(checkpoints, **shape)
    speculation, reference = latent_drafts.speculation(checkpoints, draft, target)
    # A block of states ends at 128, halfway through a block of two ranks' keys. Both end at 256.
    # The target follows these prompts with the token that placeholders hold.
    tails = [block_and_one(checkpoints.models[target], block) for block in (128, 256)]
    # These have as many rows to prefill as a verification has.
    short, more = random_prompts([4, 3], seed=8)
    joining = [*tails, short, tails[0] + more]
    scene = checkpoints, target, speculation, reference, tails, joining

    ranks = dict(tensor_parallel_size=size, decode_context_parallel_size=size)
    steps, costs, hits = kimi_k3_steps(*scene, **ranks)
    assert hits == [128, 256, 0, 128]
    assert joining_steps(steps, len(joining)) == [
        ("FULL", 4, 0),
        ("FULL", 4, 0),
        ("PIECEWISE", 4, 0),
        ("PIECEWISE", 4, 0),
    ]
    assert {count for step in steps for count in step.accepted.values()} >= {0, 1, 2}
    if EXACT:
        whole_steps, whole_costs, _ = kimi_k3_steps(*scene)
        assert steps == whole_steps
        assert 0 < costs["wait"] <= len(steps) and 0 < costs["update"] == whole_costs["update"]


@nightly
def test_kimi_k3s_placeholders_stop_at_a_block_of_states(checkpoints):
    """Blocks are larger than the operator's here, as the published model's are."""
    target = kimi.write(checkpoints)
    speculation, reference = latent_drafts.speculation(checkpoints, "eagle3", target)
    # The first one's placeholders would cross the block's end, and the second's just reach it.
    tails = [block_and_one(checkpoints.models[target], block) for block in (254, 252, 256)]
    scene = checkpoints, target, speculation, reference, tails, tails
    blocks = dict(block_size=256, prefix_match_unit=2, max_model_len=1024)

    steps, _, hits = kimi_k3_steps(*scene, **blocks, **sharded(cp_kv_cache_interleave_size=128))
    assert hits == [254, 252, 256]
    assert joining_steps(steps, 3) == [("PIECEWISE", 1, 0), ("FULL", 4, 0), ("FULL", 4, 0)]
    if EXACT:
        assert steps == kimi_k3_steps(*scene, **blocks, tensor_parallel_size=2)[0]


@nightly
def test_kimi_k3_in_the_manuals_layout_with_a_replica_that_idles(checkpoints):
    target = kimi.write(checkpoints)
    model = checkpoints.models[target]
    speculation, reference = latent_drafts.speculation(checkpoints, "dspark", target, tokens=7)
    layout = sharded(data_parallel_size=2, enable_expert_parallel=True)
    tail, short = block_and_one(model), random_prompts([8], seed=8)[0]
    with test_hybrids.start(target, speculation, **kimi.ENGINE_OPTIONS, **layout) as engine:
        answers = engine.tokens([tail], greedy(4), ranks=[0])
        engine.on_workers(probe.take_steps)
        # One replica pads a last prompt token, and the other has as many rows to prefill.
        answers += engine.tokens([tail, short], greedy(6), ranks=[0, 1])
        steps = engine.on_workers(probe.take_steps)
        test_hybrids.assert_drafts(reference, model, engine, every=2)
    assert_greedy(model, [tail, tail, short], answers, EXACT)
    (*_, tail_rows), (short_mode, *_, short_rows) = steps[0][0], steps[-1][0]
    assert (tail_rows, short_rows, short_mode) == ([8], [8], "PIECEWISE")


@nightly
def test_kimi_k3_in_two_stages_of_two_ranks(checkpoints):
    """A stage's ranks each send a slice of the blocks' sums, which have three dimensions."""
    target = kimi.write(checkpoints)
    model = checkpoints.models[target]
    speculation, reference = latent_drafts.speculation(checkpoints, "eagle3", target)
    layout = sharded(pipeline_parallel_size=2)
    with test_hybrids.start(target, speculation, **kimi.ENGINE_OPTIONS, **layout) as engine:
        test_hybrids.assert_joining(model, engine, random_prompts([125, 1, 20]), tokens=6)
        test_hybrids.assert_drafts(reference, model, engine)


def serve(checkpoints, target, reference, **options):
    """Holds an engine to the references. Returns its steps, their costs, and a token's bytes."""
    model = checkpoints.models[target]
    with Engine(target, jit_monitor_mode="error", **options) as engine:
        engine.watch()
        engine.on_workers(probe.watch_dispatch)
        engine.on_workers(shards.watch_steps)
        params = [greedy(10)] * len(ARRIVALS)
        answers, hits = shards.answers_on_schedule(engine, ARRIVALS, params)
        steps, costs = engine.on_workers(shards.take_steps)[-1]
        drafts = engine.drafts()
        captured, planned = engine.on_workers(probe.captured_and_planned)[-1]
        token_bytes = shards.bytes_for_each_token(engine)
    assert_greedy(model, PROMPTS, answers, EXACT)
    assert min(hits[-2:]) >= 256 and captured == planned
    if reference is not None:
        assert worst_draft_error(reference, model, drafts) < tolerance(EXACT)
    return steps, costs, token_bytes


@nightly
def test_deepseek_with_mtp_takes_the_same_steps_on_half_the_cache(checkpoints):
    target = latent.write(checkpoints, "v3")
    config, reference = routed.speculation(checkpoints, "mtp", target)
    graphs = few_graphs("FULL_AND_PIECEWISE")
    steps, costs, token_bytes = serve(
        checkpoints,
        target,
        reference,
        speculative_config=config | SHARDED_DRAFT,
        **graphs | sharded(),
    )
    assert {step.mode for step in steps} == {"FULL", "PIECEWISE", "NONE"}
    *whole, whole_bytes = serve(
        checkpoints, target, reference, speculative_config=config, tensor_parallel_size=2, **graphs
    )
    print(len(steps), costs, token_bytes, whole_bytes)
    assert token_bytes == pytest.approx(whole_bytes / 2, rel=0.05)
    if EXACT:
        assert [steps, costs] == whole


@nightly
@pytest.mark.parametrize(
    ("case", "shape", "draft", "mode", "options"),
    [
        ("v3", {}, "ngram", "FULL_DECODE_ONLY", sharded(cp_kv_cache_interleave_size=128)),
        ("kimi", {}, "dspark", "FULL_AND_PIECEWISE", sharded(cp_kv_cache_interleave_size=2)),
        # Its prefills stay in the absorbed form, and each rank's three heads are padded.
        (
            "glm-flash",
            dict(num_attention_heads=6, num_key_value_heads=6),
            None,
            "PIECEWISE",
            sharded(),
        ),
        ("v3", FOUR_HEADS, "mtp", "FULL_DECODE_ONLY", sharded(tensor_parallel_size=4)),
        ("v3", {}, "mtp", "FULL_DECODE_ONLY", sharded(pipeline_parallel_size=2)),
    ],
    ids=["ngram", "dspark", "glm-flash", "two-groups", "two-stages"],
)
def test_other_drafts_and_layouts(checkpoints, case, shape, draft, mode, options):
    target = latent.write(checkpoints, case, **shape)
    config, reference = None, None
    if draft == "dspark":
        config, reference = latent_drafts.speculation(checkpoints, draft, target)
    elif draft is not None:
        config, reference = routed.speculation(checkpoints, draft, target)
    options = few_graphs(mode) | options
    steps, _, _ = serve(checkpoints, target, reference, speculative_config=config, **options)
    assert {step.mode for step in steps} - {"NONE"} == {
        name for name in ("FULL", "PIECEWISE") if name in mode
    }


@nightly
def test_bf16_in_two_replicas_of_which_one_may_idle(checkpoints):
    target = latent.write(checkpoints, "v3")
    config, _ = routed.speculation(checkpoints, "mtp", target, tokens=2)
    prompts = random_prompts([*range(5, 75, 10), 200])
    options = sharded(data_parallel_size=2, enable_expert_parallel=True)
    options |= few_graphs("FULL_AND_PIECEWISE")
    with Engine(target, dtype="bfloat16", speculative_config=config, **options) as engine:
        answers = engine.tokens(prompts[:4], greedy(32), ranks=[0] * 4)
        answers += engine.tokens(prompts[4:], greedy(32), ranks=[0, 1, 0, 1])
    assert_as_close_as_transformers(checkpoints.models[target], prompts, answers)


@nightly
def test_preemption_and_aborts(checkpoints):
    target = latent.write(checkpoints, "v3")
    config, _ = routed.speculation(checkpoints, "mtp", target)
    options = sharded(num_gpu_blocks_override=6) | few_graphs("FULL_DECODE_ONLY")
    with Engine(target, speculative_config=config, **options) as engine:
        engine.watch()
        *_, survivors = engine.call(test_endurance.churn, 0, 40)
        assert engine.counter("vllm:num_preemptions") > 0
    assert_greedy(checkpoints.models[target], *zip(*survivors, strict=True), EXACT)


@nightly
def test_the_plan_counts_what_an_engine_takes(checkpoints, monkeypatch):
    """With many heads and rows, so that attention decides the activations."""
    monkeypatch.setenv("HCCL_BUFFSIZE", "1")  # The software NPU has no such buffers.
    target = latent.write(checkpoints, "v3", **MANY_HEADS)
    deployment = Deployment(
        target,
        gib=2.5,
        speculative_config=routed.speculation(checkpoints, "mtp", target)[0],
        max_num_batched_tokens=1024,
        compilation_config={
            "decode_cudagraph_capture_request_sizes": [8],
            "prefill_cudagraph_capture_token_sizes": [64],
        },
        **sharded(),
    )
    test_planned_memory.assert_as_the_manual_says(test_planned_memory.compare(deployment))


@nightly
def test_a_full_step_of_either_form_takes_no_more_than_was_set_aside(checkpoints):
    target = latent.write(checkpoints, "v3", **MANY_HEADS)
    options = sharded(max_model_len=2560, max_num_batched_tokens=1024, enforce_eager=True)
    deployment = Deployment(target, gib=0.75, cp_kv_cache_interleave_size=128, **options)
    with deployment.start() as engine:
        engine.tokens(random_prompts([128] * 8), greedy(1))
        engine.tokens(random_prompts([2500], seed=1), greedy(1))
        peak, allowance = engine.on_workers(test_memory.peak_and_allowance)[0]
    print(peak, allowance)
    assert peak <= allowance + test_memory.BLOCK_TABLES
