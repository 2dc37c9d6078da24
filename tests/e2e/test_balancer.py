"""--enable-eplb: experts move while requests run, and no answer changes."""

import collections
import itertools

import pytest
import torch

from tests.e2e.test_quantisation import reload
from tests.support import (
    balancing,
    deepseek_v4,
    four_bit,
    hybrids,
    inkling,
    kimi,
    latent,
    noise,
    probe,
    routed,
)
from tests.support.engine import EXACT, Engine, greedy
from tests.support.marks import nightly
from tests.support.noise import MOST_EXCESS, Judge
from tests.support.quantised import W4A8
from tests.support.reference import assert_greedy, random_prompts, tolerance, worst_draft_error
from tests.support.speculative_options import UNBALANCED_DRAFT

PROMPTS = random_prompts([9, 30, 4], seed=5)
TP2 = dict(tensor_parallel_size=2)
DP2 = dict(data_parallel_size=2)
INTERVAL = 24  # vLLM first rearranges after a quarter of it.
TOP_K = 2  # An A2 uses MC2 only with as many ranks.


def options(**eplb_config):
    usual = dict(
        num_redundant_experts=4, window_size=INTERVAL, step_interval=INTERVAL, use_async=False
    )
    return dict(
        enable_expert_parallel=True,
        enable_eplb=True,
        eplb_config=usual | eplb_config,
        max_num_seqs=4,
        max_num_batched_tokens=64,
        compilation_config={
            "decode_cudagraph_capture_request_sizes": [4],
            "prefill_cudagraph_capture_token_sizes": [16],
        },
    )


def moves_beside_requests(engine):
    ranks = engine.on_workers(lambda worker: worker.requests_at_moves)
    return sum(any(requests) for requests in zip(*ranks, strict=False))


@pytest.fixture(
    scope="module",
    params=[("glm-air", DP2), nightly(("v3", DP2 | TP2))],
    ids=["two ranks", "four ranks, sequence parallel"],
)
def skewed(checkpoints, request):
    """An engine that has served requests on its first replica, while the other was idle."""
    family, layout = request.param
    sizes = dict(seed=7, num_experts_per_tok=TOP_K)
    if family == "glm-air":
        target = routed.write(checkpoints, family, **sizes)
    else:
        target = latent.write(checkpoints, family, **sizes, **latent.ONE_GROUP)
    beyond_mc2 = 256 * layout.get("tensor_parallel_size", 1) + 1
    settings = layout | options() | dict(max_model_len=640, max_num_batched_tokens=beyond_mc2 + 31)
    speculation, draft = routed.speculation(checkpoints, "mtp", target, tokens=2)
    balancing.skew(target, checkpoints.models[target], *draft.args)
    with Engine(target, speculative_config=speculation, **settings) as engine:
        engine.watch()
        engine.on_workers(probe.watch_dispatch)
        if EXACT:
            engine.on_workers(balancing.count_rows_by_layer)
        engine.on_workers(balancing.watch_moves)
        engine.first_contents = balancing.all_contents(engine)
        engine.first_placements, *_ = engine.on_workers(balancing.placements)
        engine.prompts = random_prompts([beyond_mc2, 9, 4], seed=5)
        engine.answers = engine.tokens(engine.prompts, greedy(24), ranks=[0, 0, 0])
        yield engine, checkpoints.models[target], draft


def test_the_targets_and_the_drafts_experts_move_and_no_answer_changes(skewed):
    engine, target, draft = skewed
    assert moves_beside_requests(engine)
    placements, *_ = engine.on_workers(balancing.placements)
    assert len(placements) == 3  # Two layers of the target, and the draft's.
    assert all(placements[layer] != engine.first_placements[layer] for layer in placements)
    assert balancing.all_contents(engine) == engine.first_contents
    assert_greedy(target, engine.prompts, engine.answers, EXACT)
    assert worst_draft_error(draft, target, engine.drafts()) < tolerance(EXACT)


def tokens_that_mc2_takes(worker):
    first_model, *_ = worker.model_runner.eplb_state.model_states.values()
    links = first_model.model.moe_layers[0].routed_experts.quant_method.links
    return links.mc2_rows * worker.parallel_config.tensor_parallel_size


def test_real_rows_count_once_by_either_dispatcher_and_padding_does_not(skewed):
    engine, *_ = skewed
    ranks = engine.on_workers(lambda worker: worker.rearrangements[0])
    steps = ranks[0]["steps"]
    mc2_tokens, *_ = engine.on_workers(tokens_that_mc2_takes)
    assert any(real < padded <= mc2_tokens for _, real, padded, _ in steps)
    assert any(real > mc2_tokens for _, real, _, _ in steps)
    real_rows = sum(real for _, real, _, _ in steps)
    later_passes = sum(len(requests) for *_, requests in steps)
    draft_load, target_load = map(sum, zip(*(rank["loads"] for rank in ranks), strict=True))
    assert target_load == 2 * TOP_K * real_rows
    assert draft_load == TOP_K * (real_rows + later_passes)


@pytest.mark.software_npu
def test_the_busiest_rank_ends_near_the_mean(skewed):
    """The rows are those that the grouped products got, for prompts that the balancer never saw.

    A placement suits only traffic like that which was counted. A tiny model writes a few tokens
    over and over, which route otherwise than random prompts, so the traffic changes twice here.
    """
    engine, target, _ = skewed
    seeds = itertools.count(6)
    batches = []

    def serve_a_batch(lengths, max_tokens):
        prompts = random_prompts(lengths, next(seeds))
        assert_greedy(target, prompts, engine.tokens(prompts, greedy(max_tokens)), EXACT)
        batches.append(balancing.take_rows(engine))
        return balancing.busiest_over_mean_by_layer(batches[-1])

    def num_rearrangements():
        return engine.on_workers(lambda worker: len(worker.rearrangements))[0]

    first_rows = balancing.as_matrix(engine.on_workers(lambda w: w.rearrangements[0]["rows"]))
    batches.append(balancing.take_rows(engine) - first_rows)
    ratios = {
        "unbalanced": balancing.busiest_over_mean_by_layer(first_rows),
        "decodes, placed by a prompt": balancing.busiest_over_mean_by_layer(batches[0]),
        "a mixture, placed by decodes": serve_a_batch([40, 7, 21, 12], 8),
        "prompts, while the placement follows": [],
    }
    enough = num_rearrangements() + 2  # The first of those counts some earlier traffic too.
    while num_rearrangements() < enough:
        ratios["prompts, while the placement follows"].append(serve_a_batch([40] * 8, 2))
    settled = ratios["prompts, placed by prompts"] = [serve_a_batch([40] * 8, 2) for _ in range(3)]
    overall = balancing.busiest_over_mean_by_layer(*batches)
    ratios["every batch since the first move"] = overall
    print(*(f"{name}: {by_layer}" for name, by_layer in ratios.items()), sep="\n")
    assert len(ratios["unbalanced"]) == 3 and min(ratios["unbalanced"]) > 1.25
    assert max(overall) < 1.25 and max(map(max, settled)) < 1.25


def buffers_held_and_planned(worker):
    held = 0
    for state in worker.model_runner.eplb_state.model_states.values():
        tensors = [*state.expert_buffer, state.expert_load_window, state.logical_to_physical_map]
        tensors += [balancer._table for balancer in state.model.balancers]
        held += sum(tensor.nbytes for tensor in tensors)
    return held, worker._account.skeleton.balancer.buffers


def test_the_plan_has_the_buffers(skewed):
    for held, planned in skewed[0].on_workers(buffers_held_and_planned):
        assert planned == pytest.approx(held, rel=0.01)


def try_to_reload(worker):
    with pytest.raises(ValueError, match="cannot be reloaded under --enable-eplb"):
        reload(worker)


def test_a_reload_is_refused(skewed):
    skewed[0].on_workers(try_to_reload)


def serve_until_all_have_moved(engine, check):
    """vLLM's thread moves one layer at a time, and takes as many steps as it needs."""
    engine.on_workers(balancing.watch_moves)
    contents = balancing.all_contents(engine)
    for _ in range(10):
        check(engine.tokens(PROMPTS, greedy(30)))
        if min(engine.on_workers(lambda worker: len(worker.rearrangements))) > 1:
            break
    assert moves_beside_requests(engine)
    assert balancing.all_contents(engine) == contents


@pytest.mark.nightly
def test_vllms_thread_moves_w8a8_and_w4a8_layers_of_one_model(checkpoints):
    source = latent.write(checkpoints, "v3", seed=8, **latent.ONE_GROUP)
    draft = latent.Mtp(checkpoints, source)
    balancing.skew(source, checkpoints.models[source], draft.layer)
    recipe = {r"layers\.2\.mlp\.experts\.": W4A8} | latent.RECIPE
    target = noise.write_w8a8(checkpoints, source, draft, recipe, torch.bfloat16)
    judge = Judge(checkpoints.models[target], torch.bfloat16)
    speculation, _ = routed.speculation(checkpoints, "mtp", source, tokens=2)
    settings = options(use_async=True, enable_migration_batching=True, log_balancedness=True)
    with Engine(
        target, dtype="bfloat16", speculative_config=speculation, **TP2, **settings
    ) as engine:

        def check(answers):
            assert judge.logprob_excess(PROMPTS, answers) <= MOST_EXCESS
            assert judge.draft_excess(engine.drafts()) <= MOST_EXCESS

        engine.watch()
        first, _ = engine.on_workers(balancing.placements)
        serve_until_all_have_moved(engine, check)
        last, _ = engine.on_workers(balancing.placements)
        assert len(last) == 3 and all(last[layer] != first[layer] for layer in last)


@pytest.mark.nightly
def test_w4a16_under_the_official_plugins_key(checkpoints):
    source = latent.write(checkpoints, "kimi", seed=8)
    balancing.skew(source, checkpoints.models[source])
    target = four_bit.as_kimi_k25(four_bit.packed(checkpoints, source))
    judge = Judge(checkpoints.models[target], torch.bfloat16)
    official = dict(
        dynamic_eplb=True,
        expert_heat_collection_interval=20,
        algorithm_execution_interval=4,
        num_redundant_experts=2,
    )
    settings = options() | dict(
        enable_eplb=False,
        eplb_config={"use_async": False},
        additional_config={"eplb_config": official},
    )
    with Engine(target, dtype="auto", language_model_only=True, **TP2, **settings) as engine:

        def check(answers):
            assert judge.logprob_excess(PROMPTS, answers) <= MOST_EXCESS

        serve_until_all_have_moved(engine, check)


@pytest.mark.nightly
@pytest.mark.parametrize("family", ["v4", "qwen3_5_moe", "glm-flash", "k3", "inkling", "minimax"])
def test_other_families(checkpoints, family):
    settings = TP2 | options(draft_num_redundant_experts=2)
    method = "mtp"
    if family == "v4":
        method = "dspark"
        target = deepseek_v4.write(checkpoints, method)
    elif family == "qwen3_5_moe":
        target = hybrids.write(checkpoints, family, num_experts=12)
        settings.update(language_model_only=True)
    elif family == "glm-flash":
        target = latent.write(checkpoints, family, num_attention_heads=4, num_key_value_heads=4)
        settings = TP2 | options()
    elif family == "inkling":
        target = inkling.write(checkpoints)
        settings = TP2 | options() | dict(language_model_only=True)
    elif family == "k3":
        method = None
        target = kimi.write(checkpoints)
        settings = TP2 | options() | kimi.ENGINE_OPTIONS
    else:
        method = None
        target = routed.write(checkpoints, family)
        settings = TP2 | options() | dict(pipeline_parallel_size=2)
    speculation = None
    if method:
        speculation = dict(
            method=method, num_speculative_tokens=3, draft_sample_method="probabilistic"
        )
    if family == "glm-flash":
        speculation |= UNBALANCED_DRAFT
    model = checkpoints.models[target]
    with Engine(target, speculative_config=speculation, **settings) as engine:

        def check(answers):
            assert_greedy(model, PROMPTS, answers, EXACT)
            if method:
                draft = checkpoints.models[target, method]
                assert worst_draft_error(draft, model, engine.drafts()) < tolerance(EXACT)

        engine.watch()
        serve_until_all_have_moved(engine, check)
        placements, *_ = engine.on_workers(balancing.placements)
    if "draft_num_redundant_experts" in settings["eplb_config"]:
        redundant = {len(slots) - len(set(slots)) for slots in placements.values()}
        assert redundant == {2, 4}
    elif family == "glm-flash":
        assert len(placements) == 2


def start_recording(worker):
    from vllm_ascend.sim import trace

    worker.recording = trace.record()
    worker.events = worker.recording.__enter__()


def counts_of_events(worker):
    """A replay names the tasks of its graph."""
    counts = collections.Counter(event.kind for event in worker.events)
    # Not the waits of the outputs' thread, whose last may be yet to come.
    counts["wait"] = probe.reads_in_steps(worker)
    counts["tasks"] = sum(len(event.details.get("tasks", ())) for event in worker.events)
    return counts


@pytest.mark.nightly
@pytest.mark.software_npu
def test_an_ordinary_step_has_no_further_read_or_task_update(checkpoints):
    target = routed.write(checkpoints, "glm-air")
    speculation, _ = routed.speculation(checkpoints, "mtp", target, tokens=2)

    def counts(**changes):
        settings = options(window_size=1000, step_interval=3000) | changes
        with Engine(target, speculative_config=speculation, **TP2, **settings) as engine:
            engine.on_workers(start_recording)
            engine.on_workers(probe.watch_step_costs)
            engine.tokens(PROMPTS[:1], greedy(20))
            return engine.on_workers(counts_of_events)[0]

    balanced, plain = counts(), counts(enable_eplb=False, eplb_config={})
    print(f"With the balancer: {balanced}. Without: {plain}.")
    assert balanced["tasks"] > plain["tasks"]
    assert balanced["update"] == plain["update"] > 0
    assert balanced["wait"] == plain["wait"] > 0
