"""MiniMax-M3 and M3.1 with their DSpark drafts, against transformers."""

import copy

import pytest

from tests.support import minimax_m3, probe
from tests.support.engine import EXACT, Engine, greedy
from tests.support.minimax_m3 import alike_prompts
from tests.support.reference import assert_greedy, random_prompts, tolerance, worst_draft_error
from tools.bench.steps import measure

OWN_DRAFT = dict(method="dspark", draft_sample_method="probabilistic")
OPTIONS = dict(
    language_model_only=True,
    max_model_len=1280,
    max_num_seqs=4,
    max_num_batched_tokens=300,
    compilation_config={
        "decode_cudagraph_capture_request_sizes": [2, 4],
        "prefill_cudagraph_capture_token_sizes": [48],
    },
)
# A row keeps three blocks. These have three times that, in chunks; one token; the first block to
# drop while decoding; a new block while decoding; and a short prompt beside the others' decodes.
PROMPTS = alike_prompts([1100, 1, 378, 635, 20])


def assert_right(engine, model, draft, prompts, max_tokens=14, ranks=None):
    answers = engine.tokens(prompts, greedy(max_tokens), ranks)
    assert_greedy(model, prompts, answers, EXACT)
    assert worst_draft_error(draft, model, engine.drafts()) < tolerance(EXACT)
    return answers


@pytest.fixture(scope="module")
def folder(checkpoints):
    return minimax_m3.write(checkpoints)


@pytest.fixture(scope="module")
def model(checkpoints, folder):
    return checkpoints.models[folder]


@pytest.fixture(scope="module")
def draft(checkpoints, folder):
    return checkpoints.models[folder, "dspark"].logits


@pytest.fixture(scope="module")
def engine(folder):
    with Engine(folder, speculative_config=OWN_DRAFT, **OPTIONS) as engine:
        engine.watch()
        engine.on_workers(probe.watch_dispatch)
        yield engine


def test_text_and_draft_logits(engine, model, draft):
    answers = assert_right(engine, model, draft, PROMPTS)
    (steps,) = engine.on_workers(probe.take_steps)
    assert {mode for mode, *_ in steps} == {"NONE", "PIECEWISE", "FULL"}
    assert any(mode == "FULL" and real < padded for mode, real, padded, _ in steps)
    assert probe.pads_a_prompt_in_pieces(steps, verify_len=4)
    accepted = engine.counter("vllm:spec_decode_num_accepted_tokens")
    assert 0 < accepted < engine.counter("vllm:spec_decode_num_draft_tokens")
    assert engine.on_workers(probe.null_blocks_are_finite) == [True]

    with_one_block_fewer = copy.deepcopy(model)
    for layer in with_one_block_fewer.model.language_model.layers[1:]:
        layer.self_attn.indexer.topk_blocks -= 1
    with pytest.raises(AssertionError):
        assert_greedy(with_one_block_fewer, PROMPTS[:1], answers[:1], exact=True)


def test_a_prefix_hit_has_its_index_keys(engine, model, draft):
    (first,), (ending,) = alike_prompts([700], seed=3), random_prompts([7])
    engine.tokens([first], greedy(1))
    engine.drafts()
    hits = engine.counter("vllm:prefix_cache_hits")
    assert_right(engine, model, draft, [first[:660] + ending], max_tokens=4)
    assert engine.counter("vllm:prefix_cache_hits") - hits >= 512


def test_the_plan_has_the_captured_graphs(engine):
    ((captured, planned),) = engine.on_workers(probe.captured_and_planned)
    assert captured == planned


@pytest.mark.software_npu
def test_a_step_reads_once_and_updates_each_layer_once(engine):
    step = engine.call(measure, 3)
    engine.drafts()
    assert (step["blocking_reads"], step["idle_reads"]) == (1, 0)
    layers = minimax_m3.TEXT["num_hidden_layers"] + minimax_m3.DRAFT["num_hidden_layers"]
    assert step["task_updates"] == layers
