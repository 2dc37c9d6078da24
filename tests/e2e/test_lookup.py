"""Lookup beside each draft: the target's text and distribution, and every step by its rule."""

import math
import random
import re
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from vllm import SamplingParams
from vllm.sampling_params import StructuredOutputsParams

from tests.e2e import test_sampling as sampling
from tests.e2e.test_images import assert_sees, scenes_for
from tests.e2e.test_metrics import series
from tests.support import (
    deepseek_v4,
    hybrids,
    latent,
    lookup,
    media,
    placeholders,
    probe,
    routed,
)
from tests.support.checkpoints import FAVOURITES, VOCAB, byte_tokenizer
from tests.support.engine import EXACT, Engine, greedy
from tests.support.marks import nightly
from tests.support.planning import Deployment
from tests.support.reference import assert_greedy, random_prompts
from tools.bench.steps import measure
from vllm_ascend.kernels.runner.lookup import LONG_MATCH, SHORT_MATCH

N, K = 3, 7
GREEDY_DRAFTS = dict(draft_sample_method="greedy")
# Text of two tokens has matches of every length, and at this temperature few copies are sure.
TWO_TOKENS, TEMPERATURE = list(FAVOURITES[:2]), 2.0
COOLER_DRAFTS = dict(draft_temperature_scale=0.25)  # So that they mostly sample those two.
MOST_DEVIATIONS = 3.9  # A normal variable strays further once in 10,000 times.
TARGETS = {
    "qwen3": lambda checkpoints: checkpoints.target("qwen3"),
    "qwen3_moe": lambda checkpoints: checkpoints.target("qwen3_moe"),
    "qwen3_5": hybrids.write,
    "glm-5": lambda checkpoints: latent.write(checkpoints, "glm-5"),
}


def start(target, speculation, **options):
    usual = dict(
        max_num_seqs=4,
        max_num_batched_tokens=160,
        kv_cache_memory_bytes=256 << 20,
        compilation_config={
            "decode_cudagraph_capture_request_sizes": [1, 4],
            "prefill_cudagraph_capture_token_sizes": [24],
        },
        jit_monitor_mode="error",
    )
    engine = Engine(target, speculative_config=speculation, **usual | options)
    engine.on_workers(probe.poison_cache)
    engine.on_workers(lookup.watch)
    for captured, planned in engine.on_workers(probe.captured_and_planned):
        assert captured == planned
    return engine


def assert_keeps_the_grammar(engine):
    """Rows after the last proposal have no mask, and the grammar forbids their filler."""
    grammar = StructuredOutputsParams(regex="(AB|BBA){6}")
    params = [SamplingParams(max_tokens=24, seed=i, structured_outputs=grammar) for i in range(4)]
    texts = byte_tokenizer().batch_decode(engine.tokens(random_prompts([3] * 4), params))
    assert all(re.fullmatch("(AB|BBA){6}<eos>", text) for text in texts), texts


def excess_of_copies(prompt, answers, model, proposals):
    """In standard deviations, how much more often than the target the answers go on with a copy.

    Chi-squared hardly sees that, since a copy is as often the likelier token as the other. There
    is a figure for each kind of match: where a step starts with it, and inside a step.
    """
    probabilities = (sampling.reference_logits(model, prompt, answers) / TEMPERATURE).softmax(-1)
    step_starts = {tuple(each.context) for each in proposals}
    excess, variance = Counter(), Counter()
    for answer, distributions in zip(answers, probabilities, strict=True):
        for done in range(1, len(answer)):
            context = prompt + answer[:done]
            length, source = lookup.best_match(context)
            if length >= SHORT_MATCH:
                kind = length >= LONG_MATCH, tuple(context) in step_starts
                chance = distributions[done, context[source]].item()
                excess[kind] += (answer[done] == context[source]) - chance
                variance[kind] += chance * (1 - chance)
    return [excess[kind] / math.sqrt(variance[kind]) for kind in excess]


def assert_unbiased(engine, model, two_tokens=TWO_TOKENS):
    prompt = random.Random(0).choices(two_tokens, k=40)

    def restricted(tokens):
        mask = torch.full((VOCAB,), -torch.inf).index_fill(0, torch.tensor(two_tokens), 0)
        return SimpleNamespace(logits=model(tokens).logits + mask)

    answers = sampling.seeded_answers(
        engine, prompt, temperature=TEMPERATURE, allowed_token_ids=two_tokens
    )
    proposals = lookup.checked_proposals(engine)
    deviations = excess_of_copies(prompt, answers, restricted, proposals)
    assert max(map(abs, deviations)) < MOST_DEVIATIONS, "biased towards or against copies"
    chi_squared, ruled_out = sampling.misfit_of(
        answers, restricted, prompt, temperature=TEMPERATURE
    )
    assert chi_squared < sampling.CRITICAL and ruled_out == 0
    assert {0, 1} <= {each.start for each in proposals if len(each.tokens) == K}
    assert any(len(each.tokens) < K for each in proposals)
    return proposals


@pytest.fixture(scope="module")
def model(checkpoints):
    return checkpoints.models[checkpoints.target()]


@pytest.fixture(scope="module")
def dflash(checkpoints):
    target = checkpoints.target()
    speculation = lookup.with_lookup(
        checkpoints.speculation("dflash", target, N, **COOLER_DRAFTS), K
    )
    with start(
        target,
        speculation,
        max_num_seqs=12,
        max_num_batched_tokens=112,
        num_gpu_blocks_override=13,
        compilation_config={"decode_cudagraph_capture_request_sizes": [12]},
        per_request_spec_decode_metrics="detailed",
    ) as engine:
        engine.draft = checkpoints.models[speculation["model"]]
        yield engine


def test_chunks_prefix_hits_and_preemption(dflash, model):
    shared, *others = random_prompts([260, 5, 1, 40])
    prompts = [shared, *others, shared + others[0]]
    answers, cached = routed.answers_joining(dflash, prompts, greedy(30))
    assert_greedy(model, prompts, answers, EXACT)
    crowd = random_prompts([110] * 10, seed=1)
    assert_greedy(model, crowd, dflash.tokens(crowd, greedy(50)), EXACT)
    assert cached and dflash.counter("vllm:num_preemptions")
    lookup.assert_model_drafts(dflash.draft, model, lookup.checked_proposals(dflash))


def test_structured_output(dflash):
    assert_keeps_the_grammar(dflash)
    lookup.checked_proposals(dflash)


def test_placeholders_are_still_rejected(dflash, model):
    dflash.on_workers(probe.watch_dispatch)
    placeholders.assert_rejected_and_uncounted(dflash, model, drafts=K)


def forget_that_copies_are_certain(worker):
    """tests/ut/kernels/test_lookup.py plants a subtler fault, and has the samples to see it."""
    proposer = worker.model_runner.speculator
    propose = worker.unbiased = proposer.propose

    @torch.inference_mode()
    def biased(*args, **kwargs):
        tokens = propose(*args, **kwargs)
        proposer.draft_logits.values.nan_to_num_(neginf=0)
        return tokens

    proposer.propose = biased


def test_probabilistic_drafts_keep_the_distribution(dflash, model):
    assert_unbiased(dflash, model)
    dflash.on_workers(forget_that_copies_are_certain)
    with pytest.raises(AssertionError, match="biased towards or against copies"):
        assert_unbiased(dflash, model)
    dflash.on_workers(lambda w: setattr(w.model_runner.speculator, "propose", w.unbiased))


@pytest.mark.parametrize(
    ("kind", "tokens", "options"),
    [
        ("dflash2", N, COOLER_DRAFTS),
        ("eagle3-reduced", 1, GREEDY_DRAFTS),
        nightly("eagle3-reduced", N, COOLER_DRAFTS),
        nightly("dspark-reduced", N, COOLER_DRAFTS | dict(rejection_sample_method="block")),
        nightly("dspark", N, GREEDY_DRAFTS | dict(rejection_sample_method="block")),
    ],
)
def test_other_drafts_keep_the_distribution(checkpoints, model, kind, tokens, options):
    target = checkpoints.target()
    speculation = lookup.with_lookup(checkpoints.speculation(kind, target, tokens, **options), K)
    graphs = {"cudagraph_mode": "FULL_DECODE_ONLY", "decode_cudagraph_capture_request_sizes": [12]}
    # A short match needs a draft that agrees with it, and this greedy one starts with the third.
    two_tokens = list(FAVOURITES[1:]) if kind == "dspark" else TWO_TOKENS
    with start(target, speculation, max_num_seqs=12, compilation_config=graphs) as engine:
        proposals = assert_unbiased(engine, model, two_tokens)
    if kind == "dflash2":  # It clears only its last candidates, which must include our token.
        for each in proposals:
            assert each.logits[: each.start].isfinite().sum(-1).tolist() == [4] * each.start


def watch_verification(worker):
    runner = worker.model_runner
    sample = runner.sample
    worker.verified = []

    def watched(hidden_states, batch, grammar):
        output = sample(hidden_states, batch, grammar)
        if batch.num_draft_tokens:
            for slot, rows, sampled in zip(
                batch.idx_mapping_np.tolist(),
                batch.num_draft_tokens_per_req.tolist(),
                output[1].tolist(),
                strict=True,
            ):
                length = runner.req_states.total_len.gpu[slot].item()
                context = runner.req_states.all_token_ids.gpu[slot, :length].tolist()
                if rows:
                    worker.verified.append((tuple(context), rows, sampled - 1))
        return output

    runner.sample = watched


def test_a_hybrid_with_mtp_and_its_metrics(checkpoints):
    """Scheduled in turn, so that no request is verified once more after it has finished."""
    target = hybrids.write(checkpoints)
    speculation, draft = routed.speculation(checkpoints, "mtp", target, 2)
    prompts = random_prompts([120, 1, 200, 40, 3])
    with start(
        target,
        lookup.with_lookup(speculation, K),
        language_model_only=True,
        asynchronous=True,
        async_scheduling=False,
    ) as engine:
        engine.on_workers(watch_verification)
        answers = engine.tokens(prompts, greedy(40))
        proposals = lookup.checked_proposals(engine)
        (steps,) = engine.on_workers(lambda worker: worker.verified)
        drafted = engine.counter("vllm:spec_decode_num_draft_tokens")
        ours = engine.call(series)
    assert_greedy(checkpoints.models[target], prompts, answers, EXACT)
    lookup.assert_model_drafts(draft, checkpoints.models[target], proposals)

    by_context = {tuple(each.context): each for each in proposals}
    steps.remove((tuple(prompts[1]), K, 0))  # A prompt of one token gets placeholders.
    steps = [(by_context[context], rows, accepted) for context, rows, accepted in steps]
    assert all(accepted <= len(each.tokens) for each, _, accepted in steps)
    assert 2 * len(steps) < drafted == sum(len(each.tokens) for each, *_ in steps) < K * len(steps)
    proposed = sum(len(each.tokens[each.start : rows]) for each, rows, _ in steps)
    accepted = sum(len(each.tokens[each.start : accepted]) for each, _, accepted in steps)
    assert ours["lookup_proposed_tokens_total", target, "0"] == proposed
    assert 0 < ours["lookup_accepted_tokens_total", target, "0"] == accepted < proposed


@pytest.mark.nightly
@pytest.mark.parametrize(
    ("family", "kind", "options"),
    [
        ("qwen3", "dspark", dict(tensor_parallel_size=2, enable_batch_sharded_sampling=True)),
        ("qwen3_moe", "dflash", dict(data_parallel_size=2, enable_expert_parallel=True)),
        ("qwen3_moe", "eagle3", dict(data_parallel_size=2)),
        ("qwen3_5", "mtp", dict(pipeline_parallel_size=2, language_model_only=True)),
        ("glm-5", "mtp", {}),
    ],
    ids=["TP2 in shards", "DP2 and EP", "DP2 with passes", "PP2 of a hybrid", "sparse attention"],
)
def test_ranks_and_kinds_of_attention(checkpoints, family, kind, options):
    target = TARGETS[family](checkpoints)
    speculation, draft = routed.speculation(checkpoints, kind, target, N)
    if family == "glm-5":  # As its reference does.
        speculation["index_share_for_mtp_iteration"] = False
    prompts = random_prompts([5, 200, 1, 40, 9])
    last_rank = options.get("data_parallel_size", 1) - 1
    # Only an asynchronous engine loads our series.
    with start(target, lookup.with_lookup(speculation, K), asynchronous=True, **options) as engine:
        # With two replicas, the second runs dummy steps for most of the time.
        answers = engine.tokens(prompts, greedy(30), ranks=[0, 0, 0, 0, last_rank])
        answers += engine.tokens(prompts[:1], greedy(30), ranks=[0])
        proposals = lookup.checked_proposals(engine)
        assert_keeps_the_grammar(engine)
        lookup.checked_proposals(engine)
        assert sum(v for k, v in engine.call(series).items() if "lookup_accepted" in k[0]) > 0
    assert_greedy(checkpoints.models[target], prompts + prompts[:1], answers, EXACT)
    lookup.assert_model_drafts(draft, checkpoints.models[target], proposals)


@pytest.mark.nightly
def test_deepseek_v4s_own_block(checkpoints):
    target, prompts = deepseek_v4.write(checkpoints, "dspark"), random_prompts([5, 43])
    speculation = deepseek_v4.speculation("dspark", N)
    with start(target, lookup.with_lookup(speculation, K)) as engine:
        answers = engine.tokens(prompts, greedy(24))
        proposals = lookup.checked_proposals(engine)
    model = checkpoints.models[target]
    assert_greedy(model, prompts, answers, EXACT)
    lookup.assert_model_drafts(checkpoints.models[target, "dspark"], model, proposals, most=8)


@pytest.mark.nightly
def test_images(checkpoints):
    target = media.write(checkpoints)
    speculation = checkpoints.speculation("dflash", target, N, **GREEDY_DRAFTS)
    scene = media.Scene(checkpoints, target, f"!bc{media.IMAGE}", [media.picture(48, 80)])
    with start(target, lookup.with_lookup(speculation, K)) as engine:
        assert_sees(engine, scenes_for(checkpoints, target)[:3], tokens=20)
        # Said once more, the start of the image is followed by its placeholders.
        marker = scene.prompt[3]
        params = greedy(12, logit_bias={marker: 100})
        request = scene.request
        (output,) = engine.call(lambda llm: llm.generate([request], params, use_tqdm=False))
        lookup.checked_proposals(engine)
    assert list(output.outputs[0].token_ids) == [marker] * 12


@pytest.mark.nightly
def test_a_schedule_of_k(checkpoints, model):
    """Above, below and without the model's N."""
    target, prompts = checkpoints.target(), random_prompts([5, 9, 14, 30])
    schedule = [[1, 1, K], [2, 2, 5], [3, 3, 2], [4, 4, 0]]
    speculation = checkpoints.speculation(
        "eagle3", target, N, num_speculative_tokens_per_batch_size=schedule
    )
    with start(target, lookup.with_lookup(speculation, K)) as engine:
        answers = engine.tokens(prompts, [greedy(length) for length in (6, 24, 60, 110)])
        proposals = lookup.checked_proposals(engine)
    assert_greedy(model, prompts, answers, EXACT)
    assert {each.positions for each in proposals} == {K, 5, 2}


@pytest.mark.nightly
@pytest.mark.software_npu
@pytest.mark.parametrize("kind", ["dflash", "eagle3"])
def test_it_costs_two_launches_and_no_read(checkpoints, kind):
    """The model's work is that of N tokens, which the task updates show for its passes."""
    target = checkpoints.target()
    alone = checkpoints.speculation(kind, target, N, **GREEDY_DRAFTS)
    costs = []
    for speculation in (alone, lookup.with_lookup(alone, K)):
        with Engine(target, speculative_config=speculation, max_num_seqs=2) as engine:
            costs.append(engine.call(measure, 2))
    without, beside = costs
    assert beside["launches"] == without["launches"] + 2
    for name in ("blocking_reads", "task_updates"):
        assert beside[name] == without[name]


@pytest.mark.nightly
@pytest.mark.software_npu
def test_the_plan_counts_its_memory(checkpoints):
    """With this vocabulary, the logits of K positions outweigh the draft's weights."""
    target = checkpoints.target(vocab_size=32768)
    speculation = checkpoints.speculation("dflash", target, N)
    speculation["model"] = checkpoints.draft("dflash", target, vocab_size=32768)
    deployment = Deployment(target, speculative_config=lookup.with_lookup(speculation, 15))
    planned = deployment.plan()["memory"]
    with deployment.start() as engine:
        (measured,) = engine.on_workers(lambda worker: worker.model_runner.model_memory_usage)
    assert (planned["weights_gib"] + planned["draft_gib"]) * 2**30 == pytest.approx(measured, 0.01)
