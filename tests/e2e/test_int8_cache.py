"""`--kv-cache-dtype int8`, against transformers with the same rounding of its latents."""

import json

import numpy as np
import pytest
import torch

from tests.e2e import test_four_bit, test_planned_memory, test_serve
from tests.support import int8_cache, latent, noise, probe
from tests.support.engine import Engine, greedy
from tests.support.latent import few_graphs
from tests.support.noise import MOST_EXCESS, Judge
from tests.support.planning import Deployment
from tests.support.reference import (
    assert_greedy,
    random_prompts,
    tolerance,
    without_near_ties,
    worst_draft_error,
)
from tests.support.routed import answers_joining, speculation
from tests.support.speculative_options import INT8_CACHE
from tools.bench.steps import measure
from tools.server import serve

nightly = pytest.mark.nightly
pytestmark = pytest.mark.software_npu  # The references follow the rows that its operator reads.
SHARED, *OWN = random_prompts([256, 44, 5, 40, 1, 24], seed=3)
# The long ones pass the token budget and ten times an indexer's top-k, and share two blocks.
PROMPTS = [OWN[1], SHARED + OWN[0], OWN[2], OWN[3], SHARED + OWN[4]]


def start(target, config, mode="FULL_AND_PIECEWISE", **options):
    options = few_graphs(mode) | options
    engine = Engine(target, kv_cache_dtype="int8", speculative_config=config, **options)
    engine.watch()
    engine.on_workers(int8_cache.watch_rows)
    return engine


def references(checkpoints, target, kind, draft, rows):
    """The target's and the draft's. Of the drafts, only MTP has latents."""
    model = checkpoints.models[target]
    if kind != "mtp":
        return int8_cache.with_the_engines_ties(model, rows), draft
    both = noise.with_draft(model, latent.Mtp(checkpoints, target))
    both = int8_cache.with_the_engines_ties(both, rows)
    return both, both.draft.logits


@torch.no_grad()
def logprob_errors(model, prompts, answers):
    """The median and the worst, over tokens, of the worst among their likeliest."""
    errors = []
    for prompt, answer in zip(prompts, answers, strict=True):
        logits = model(torch.tensor([prompt + answer[:-1]])).logits[0, len(prompt) - 1 :]
        for expected, top in zip(logits.log_softmax(-1), answer.logprobs, strict=True):
            errors.append((expected[list(top)] - torch.tensor([*top.values()])).abs().max().item())
    return np.quantile(errors, [0.5, 1])


@pytest.mark.parametrize(
    ("case", "draft", "mode"),
    [
        ("glm-5", "mtp", "FULL_AND_PIECEWISE"),
        pytest.param("v3.2", "dflash-window", "FULL_DECODE_ONLY", marks=nightly),
        pytest.param("v3.2", "dspark", "NONE", marks=nightly),
        pytest.param("glm-5-shared", "eagle3", "FULL", marks=nightly),
    ],
)
def test_a_family_and_its_draft_equal_their_references(checkpoints, case, draft, mode):
    target = latent.write(checkpoints, case)
    config, draft_reference = speculation(checkpoints, draft, target)
    with start(target, config, mode) as engine:
        engine.on_workers(probe.watch_dispatch)
        answers, cached = answers_joining(engine, PROMPTS, greedy(6))
        drafts, rows = engine.drafts(), int8_cache.rows_of(engine)
        steps = engine.on_workers(probe.take_steps)[0]
        costs = engine.call(measure, 2)
        engine.on_workers(int8_cache.swap_two_tiles_scales)
        faulty = engine.tokens(PROMPTS[:1], greedy(6))
    model, draft_reference = references(checkpoints, target, draft, draft_reference, rows)
    errors = logprob_errors(model, PROMPTS, answers)
    distances = logprob_errors(checkpoints.models[target], PROMPTS, answers)
    faulty_errors = logprob_errors(model, PROMPTS[:1], faulty)
    drafts = without_near_ties(draft_reference, model, drafts)
    draft_error = worst_draft_error(draft_reference, model, drafts)
    print(f"{errors=}, unquantised {distances=}, {faulty_errors=}, {draft_error=}")
    assert_greedy(model, PROMPTS, answers, exact=True)
    assert draft_error < tolerance(exact=True)
    assert distances[0] > tolerance(exact=True)  # So a 16-bit cache would not have passed.
    assert faulty_errors[0] > 10 * tolerance(exact=True)
    assert cached >= 128
    assert mode == "NONE" or any(padded > real for _, real, padded, _ in steps)
    assert "PIECEWISE" not in mode or probe.pads_a_prompt_in_pieces(steps)
    if draft == "mtp":
        assert costs["blocking_reads"] == costs["task_updates"] == 0


@nightly
@pytest.mark.parametrize(
    "options",
    [
        dict(tensor_parallel_size=2),
        dict(pipeline_parallel_size=2),
        dict(data_parallel_size=2, enable_expert_parallel=True),
    ],
    ids=["tp2", "pp2", "dp2"],
)
def test_two_ranks(checkpoints, options):
    """Under data parallelism, one rank idles at first."""
    target, prompts = latent.write(checkpoints, "v3.2"), random_prompts([5, 70, 1, 40, 17])
    config, draft_reference = speculation(checkpoints, "mtp", target, tokens=2)
    with start(target, config, **options) as engine:
        answers = engine.tokens(prompts[:2], greedy(6), ranks=[0, 0])
        answers += engine.tokens(prompts[2:], greedy(6), ranks=[1, 0, 1])
        drafts, rows = engine.drafts(), int8_cache.rows_of(engine)
    model, draft_reference = references(checkpoints, target, "mtp", draft_reference, rows)
    assert_greedy(model, prompts, answers, exact=True)
    assert worst_draft_error(draft_reference, model, drafts) < tolerance(exact=True)


@nightly
def test_preempted_requests_go_on_as_before(checkpoints):
    """Each needs a second block, and there are three for two."""
    target, prompts = latent.write(checkpoints, "v3.2"), random_prompts([120, 122])
    config, draft_reference = speculation(checkpoints, "mtp", target, tokens=2)
    config |= INT8_CACHE  # It changes nothing to name what the draft would inherit.
    with start(target, config, num_gpu_blocks_override=4, max_model_len=256) as engine:
        answers = engine.tokens(prompts, greedy(14))
        assert engine.counter("vllm:num_preemptions") > 0
        drafts, rows = engine.drafts(), int8_cache.rows_of(engine)
    model, draft_reference = references(checkpoints, target, "mtp", draft_reference, rows)
    assert_greedy(model, prompts, answers, exact=True)
    assert worst_draft_error(draft_reference, model, drafts) < tolerance(exact=True)


@pytest.mark.parametrize(
    ("case", "recipe"),
    [
        ("glm-5", latent.GLM_RECIPE),
        pytest.param("v3.2", None, marks=nightly),
    ],
    ids=["glm-5-w8a8c8", "v3.2-bf16"],
)
def test_in_bf16_with_mtp(checkpoints, case, recipe):
    target = source = latent.write(checkpoints, case, index_topk=48)
    draft = latent.Mtp(checkpoints, source)
    if recipe:
        target = noise.write_w8a8(checkpoints, source, draft, recipe, torch.bfloat16)
        latent.mark_as_c8(target)
        reference = checkpoints.models[target]
    else:
        reference = noise.with_draft(checkpoints.models[source], draft)
    judge = Judge(int8_cache.with_int8_latents(reference), torch.bfloat16)
    config, _ = speculation(checkpoints, "mtp", source, tokens=2)
    # An indexer keeps every key of the short ones, so that no swapped key adds to their noise.
    short, long = random_prompts([*range(5, 33, 4)] * 2), random_prompts(range(80, 115, 5), seed=1)
    with start(target, config, dtype="bfloat16") as engine:
        answers = engine.tokens(short[:7], greedy(14))
        assert judge.draft_excess(engine.drafts()) <= MOST_EXCESS
        answers += engine.tokens(short[7:], greedy(14))
        assert judge.logprob_excess(short, answers) <= MOST_EXCESS
        assert judge.logprob_excess(long, engine.tokens(long, greedy(14))) <= MOST_EXCESS
        engine.on_workers(int8_cache.swap_two_tiles_scales)
        assert judge.logprob_excess(short[:7], engine.tokens(short[:7], greedy(8))) > MOST_EXCESS


@nightly
def test_a_server_of_glm_5_w4a8c8_with_the_official_plugins_flags(checkpoints):
    target = test_four_bit.write_with_mtp(checkpoints, "glm-5")
    latent.mark_as_c8(target)
    judge = Judge(int8_cache.with_int8_latents(checkpoints.models[target]), torch.bfloat16)
    flags = """--quantization ascend --kv-cache-dtype int8 --attention_config.indexer_kv_dtype int8
        --dtype bfloat16 --max-model-len 512 --max-num-seqs 4 --max-num-batched-tokens 64
        --kv-cache-memory-bytes 4669440"""
    mtp = json.dumps({"method": "deepseek_mtp", "num_speculative_tokens": 2})
    prompts = random_prompts([*range(5, 33, 4), 70, 110])
    with serve(target, *flags.split(), "--speculative-config", mtp) as server:
        create = test_serve.client_of(server).completions.create
        reply = create(model=target, prompt=prompts, max_tokens=14, **test_serve.SCORED)
        log = server.log
    assert judge.logprob_excess(prompts, test_serve.answers_in(reply)) <= MOST_EXCESS
    assert "The indexers' keys stay in bfloat16." in log
    assert "1,280 tokens" in log  # Those bytes hold 128 x 10 x 4 layers x (656 + 256).


@nightly
def test_the_plan_counts_what_an_engine_takes(checkpoints):
    """With many heads and rows, so that attention decides the activations."""
    target = latent.write(checkpoints, "glm-5", num_attention_heads=16, num_key_value_heads=16)
    deployment = Deployment(
        target,
        kv_cache_dtype="int8",
        speculative_config=speculation(checkpoints, "mtp", target)[0],
        max_num_batched_tokens=2048,
        # Only whole graphs hold the operator's workspace.
        compilation_config={
            "cudagraph_mode": "FULL_DECODE_ONLY",
            "decode_cudagraph_capture_request_sizes": [8],
        },
    )
    test_planned_memory.assert_as_the_manual_says(test_planned_memory.compare(deployment))
