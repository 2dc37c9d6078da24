"""Each kind of draft under graphs, against an implementation that we did not write.

Every draft here has its own rotary base, and a table shorter than the longer prompts.
"""

import pytest
import torch

from tests.support import probe
from tests.support.checkpoints import MASK, TARGET_LAYERS
from tests.support.engine import EXACT, Engine, greedy
from tests.support.reference import assert_greedy, draft_logits, tolerance, worst_draft_error
from vllm_ascend.attention.lengths import from_host, read_lengths_from


def assert_partly_accepted(engine):
    accepted = engine.counter("vllm:spec_decode_num_accepted_tokens")
    assert 0 < accepted < engine.counter("vllm:spec_decode_num_draft_tokens")


@pytest.mark.parametrize(
    ("kind", "draft", "shape", "options"),
    [
        # Its KV heads differ from the target's, so its windowed layer has another page size.
        ("llama", "dflash-window", {"num_key_value_heads": 4}, {}),
        ("qwen3", "dflash-band", {}, {"dtype": "float16"}),
        ("qwen3", "speculators-reduced", {}, {}),
        ("qwen3", "dspark-reduced", {}, {"dtype": "bfloat16"}),
        pytest.param("qwen3", "speculators", {}, {}, marks=pytest.mark.nightly),
        pytest.param(
            *("qwen3", "dflash-window", {}, {"attention_backend": "FLASH_ATTN"}),
            marks=pytest.mark.nightly,
        ),
    ],
)
def test_logits_equal_the_reference(checkpoints, prompts, kind, draft, shape, options):
    target = checkpoints.target(kind)
    folder = checkpoints.draft(draft, target, **shape)
    speculation = checkpoints.speculation(draft, target, model=folder)
    exact = EXACT and "dtype" not in options
    with Engine(target, speculative_config=speculation, **options) as engine:
        engine.watch()
        assert_greedy(checkpoints.models[target], prompts, engine.tokens(prompts), exact)
        assert_partly_accepted(engine)
        drafts = engine.drafts()
        proposer = engine.on_workers(lambda w: type(w.model_runner.speculator).__name__)
    assert proposer[0].startswith("Ascend")
    error = worst_draft_error(checkpoints.models[folder], checkpoints.models[target], drafts)
    assert error < tolerance(exact)


def causal_mask(worker, causal=True):
    for layer in worker.model_runner.speculator.model.model.layers:
        layer.self_attn.attn.impl.causal = causal


def shifted_positions(worker):
    model = worker.model_runner.speculator.model
    store = model.precompute_and_store_context_kv
    model.precompute_and_store_context_kv = lambda states, at, slots: store(states, at + 1, slots)


def upper_bound_lengths(worker):
    read_lengths_from(from_host, worker.model_runner.speculator.attn_groups)


def mend(worker):
    proposer = worker.model_runner.speculator
    causal_mask(worker, False)
    vars(proposer.model).pop("precompute_and_store_context_kv", None)
    read_lengths_from(worker.model_runner._ledger.draft_lengths, proposer.attn_groups)


def test_the_comparison_catches_a_broken_draft_that_the_text_hides(checkpoints, prompts):
    target = checkpoints.target("qwen3")
    speculation = checkpoints.speculation("dflash", target)
    models = checkpoints.models[speculation["model"]], checkpoints.models[target]
    with Engine(
        target, speculative_config=speculation, enforce_eager=True, enable_prefix_caching=False
    ) as engine:
        engine.on_workers(probe.watch_drafts)
        for fault in (causal_mask, shifted_positions, upper_bound_lengths, mend):
            engine.on_workers(mend)
            engine.on_workers(fault)
            assert_greedy(models[1], prompts[:2], engine.tokens(prompts[:2]), EXACT)
            error = worst_draft_error(*models, engine.drafts())
            assert error < tolerance(EXACT) if fault is mend else error > tolerance(False), fault


@torch.no_grad()
def dflash2_tokens(draft, target, context, count=3):
    layers = target(torch.tensor([context[:-1]]), output_hidden_states=True).hidden_states
    block = torch.tensor([[context[-1], *[MASK] * count]])
    hidden = draft(
        position_ids=torch.arange(len(context) + count)[None],
        noise_embedding=target.get_input_embeddings()(block),
        target_hidden=torch.cat([layers[layer + 1] for layer in TARGET_LAYERS], dim=-1),
    )
    return draft.propose(hidden[:, 1:], block[:, 0], target.lm_head, 0)[0][0].tolist()


def test_dflash2_drafts_what_its_authors_do(checkpoints, prompts):
    target = checkpoints.target("qwen3")
    speculation = checkpoints.speculation("dflash2", target, draft_sample_method="greedy")
    models = checkpoints.models[speculation["model"]], checkpoints.models[target]
    with Engine(target, speculative_config=speculation) as engine:
        engine.watch()
        assert_greedy(models[1], prompts, engine.tokens(prompts), EXACT)
        assert_partly_accepted(engine)
        drafts = engine.drafts()
    same = [tokens == dflash2_tokens(*models, context) for context, (tokens, _) in drafts.items()]
    assert sum(same) >= len(same) * (1 if EXACT else 0.8)


def test_a_draft_and_a_verification_of_equal_rows_replay_their_own_graphs(checkpoints, prompts):
    """Twelve rows are three verifications, or four of this draft's blocks."""
    target = checkpoints.target("qwen3")
    speculation = checkpoints.speculation("dspark", target)
    models = checkpoints.models[speculation["model"]], checkpoints.models[target]
    with Engine(target, speculative_config=speculation, max_num_seqs=4) as engine:
        engine.watch()
        answers = engine.tokens(prompts[:4], [greedy(n) for n in (8, 30, 30, 30)])
        assert_greedy(models[1], prompts[:4], answers, EXACT)
        assert worst_draft_error(*models, engine.drafts()) < tolerance(EXACT)
        ((captured, _),) = engine.on_workers(probe.captured_and_planned)
    assert 12 in captured[0] and 12 in captured[1]


def test_ngram_with_more_than_sixteen_drafts(checkpoints, prompts):
    target = checkpoints.target("qwen3")
    speculation = checkpoints.speculation("ngram", target, tokens=20)
    with Engine(target, speculative_config=speculation, async_scheduling=False) as engine:
        engine.on_workers(probe.poison_cache)
        assert_greedy(checkpoints.models[target], prompts, engine.tokens(prompts), EXACT)
        assert_partly_accepted(engine)


@pytest.mark.parametrize(
    "kind", ["eagle3-reduced", pytest.param("speculators-reduced", marks=pytest.mark.nightly)]
)
def test_greedy_drafts_of_a_reduced_vocabulary_are_the_references(checkpoints, prompts, kind):
    target = checkpoints.target("qwen3")
    speculation = checkpoints.speculation(kind, target, draft_sample_method="greedy")
    models = checkpoints.models[speculation["model"]], checkpoints.models[target]
    with Engine(target, speculative_config=speculation, max_num_seqs=3) as engine:
        engine.watch()
        assert_greedy(models[1], prompts[:3], engine.tokens(prompts[:3]), EXACT)
        drafts = engine.drafts()
    same = [
        tokens == draft_logits(*models, list(context), tokens).argmax(-1).tolist()
        for context, (tokens, _) in drafts.items()
    ]
    assert same and sum(same) >= len(same) * (1 if EXACT else 0.8)
