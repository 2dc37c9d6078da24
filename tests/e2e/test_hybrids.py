"""Qwen's hybrids against transformers. Their states decay slowly, so a stale one shows."""

import contextlib

import numpy as np
import pytest
import torch

from tests.e2e.test_adaptive import make_rows_costly, take_budgets, watch_budgets
from tests.e2e.test_drafts import dflash2_tokens
from tests.support import hybrids, probe, quantiles, quantised, routed
from tests.support.engine import EXACT, Engine, greedy
from tests.support.reference import (
    NEAR_TIE,
    assert_greedy,
    random_prompts,
    tolerance,
    worst_draft_error,
)
from tools.bench.steps import measure
from vllm_ascend.attention.lengths import from_host, read_lengths_from

NIGHTLY = pytest.mark.nightly
GRAPHS = {"decode_cudagraph_capture_request_sizes": [1, 4]}
# The published head size. A state then outgrows 128 tokens of keys, and vLLM enlarges the blocks.
WIDE = dict(linear_key_head_dim=128, linear_value_head_dim=128, num_key_value_heads=1)


@contextlib.contextmanager
def start(target, speculation=None, mode="FULL_AND_PIECEWISE", **options):
    graphs = GRAPHS | {"cudagraph_mode": mode, "prefill_cudagraph_capture_token_sizes": [24, 144]}
    usual = dict(max_num_seqs=4, max_num_batched_tokens=160, kv_cache_memory_bytes=256 << 20)
    usual.update(compilation_config=graphs, language_model_only=True, jit_monitor_mode="error")
    with Engine(target, speculative_config=speculation, **usual | options) as engine:
        engine.on_workers(probe.watch_dispatch)
        engine.watch()
        yield engine


def assert_joining(model, engine, prompts, tokens=16):
    """Returns the steps, and how many tokens came from the cache."""
    engine.on_workers(probe.take_steps)
    answers, cached = routed.answers_joining(engine, prompts, greedy(tokens))
    assert_greedy(model, prompts, answers, EXACT)
    return engine.on_workers(probe.take_steps)[0], cached


def assert_drafts(reference, model, engine, every=3):
    drafts = dict([*engine.drafts().items()][::every])
    assert worst_draft_error(reference, model, drafts) < tolerance(EXACT)


@pytest.fixture(scope="module")
def dense(checkpoints):
    """Qwen3.5 with MTP, and states for four requests but too few blocks for all to grow."""
    target = hybrids.write(checkpoints)
    speculation, reference = routed.speculation(checkpoints, "mtp", target)
    with start(target, speculation, max_num_seqs=8, num_gpu_blocks_override=58) as engine:
        yield checkpoints.models[target], reference, engine


def test_mtp_with_requests_joining_and_crossing_blocks(dense):
    model, reference, engine = dense
    steps, _ = assert_joining(model, engine, random_prompts([120, 1, 250, 40, 3]))
    assert_drafts(reference, model, engine)
    assert any(mode == "FULL" and real < padded for mode, real, padded, _ in steps)
    assert probe.pads_a_prompt_in_pieces(steps, verify_len=4)
    assert engine.on_workers(probe.null_blocks_are_finite) == [True]
    # The chunk operator has run, between pieces.
    assert any(mode == "PIECEWISE" and max(rows) > 64 for mode, *_, rows in steps)
    accepted = engine.counter("vllm:spec_decode_num_accepted_tokens")
    assert 0 < accepted < engine.counter("vllm:spec_decode_num_draft_tokens")


def test_no_graph_is_beyond_what_the_states_admit(dense):
    model, _, engine = dense
    steps, _ = assert_joining(model, engine, random_prompts([5] * 6, seed=1), tokens=40)
    most = max(len(rows) for *_, rows in steps)
    ((captured, planned),) = engine.on_workers(probe.captured_and_planned)
    assert 1 < most < 6 and captured == planned
    first_passes = sorted([4, 4 * most, 24, 144])
    assert captured == (first_passes, sorted([*range(1, most + 1), *first_passes]))


def test_preemption_and_prefix_hits(dense):
    model, reference, engine = dense
    shared, *others = random_prompts([256, 110, 112, 114, 116, 9], seed=2)
    engine.drafts()
    prompts = [*others[:4], shared + others[0], shared + others[4]]
    _, cached = assert_joining(model, engine, prompts, tokens=32)
    assert_drafts(reference, model, engine, every=8)
    assert cached and engine.counter("vllm:num_preemptions") > 0


@pytest.mark.software_npu
def test_a_step_reads_once_and_updates_only_attention(dense):
    step = dense[2].call(measure, 2)
    attention_layers, mtp_passes = 1, 3
    assert (step["blocking_reads"], step["task_updates"]) == (1, attention_layers + mtp_passes)
    assert 0 < step["draft_launches"] - probe.WATCHING_LAUNCHES <= 6


def largest_decode_graph(worker):
    return max(batch.num_reqs for batch in worker.model_runner.cudagraph_manager.graphs)


@NIGHTLY
@pytest.mark.parametrize("mode", ["direct", "layerwise"])
def test_default_graphs_beside_a_profiled_cache_and_after_a_reload(checkpoints, mode):
    """The norms' factors and the convolution's taps are kept in forms of our own."""
    target, prompts = hybrids.write(checkpoints, "qwen3_next", **WIDE), random_prompts([5, 70, 1])
    options = dict(gpu_memory_utilization=0.15, kv_cache_memory_bytes=None, max_num_seqs=256)
    env = {"VLLM_RELOAD_MODE": mode} if mode == "layerwise" else {}
    with Engine(target, env, load_format="dummy", max_num_batched_tokens=256, **options) as engine:
        engine.on_workers(probe.captured_and_planned)
        (blocks,) = engine.on_workers(lambda worker: worker.model_runner.kv_cache_config.num_blocks)
        (most,) = engine.on_workers(largest_decode_graph)
        assert most == (blocks - 1) // len(hybrids.TEXT["layer_types"]) < 256
        engine.on_workers(lambda worker: setattr(worker.load_config, "load_format", "auto"))
        engine.on_workers(lambda worker: worker.reload_weights(weights_path=target))
        assert_greedy(checkpoints.models[target], prompts, engine.tokens(prompts), EXACT)


def test_qwen3_next_with_fifteen_tokens_of_dflash2(checkpoints):
    target = hybrids.write(checkpoints, "qwen3_next", **WIDE)
    speculation = checkpoints.speculation("dflash2", target, 15, draft_sample_method="greedy")
    model, draft = checkpoints.models[target], checkpoints.models[speculation["model"]]
    with start(target, speculation) as engine:
        assert engine.on_workers(lambda worker: worker.cache_config.block_size)[0] > 128
        steps, _ = assert_joining(model, engine, random_prompts([245, 1, 30, 70], seed=3))
        drafts = [*engine.drafts().items()][::2]
        engine.on_workers(probe.captured_and_planned)
    assert {mode for mode, *_ in steps} == {"FULL", "PIECEWISE", "NONE"}
    same = [tokens == dflash2_tokens(draft, model, context, 15) for context, (tokens, _) in drafts]
    assert same and sum(same) >= len(same) * (1 if EXACT else 0.8)


@pytest.fixture(scope="module")
def eager(checkpoints):
    """Prefix hits land every second token, so a cached prompt can end anywhere in a block."""
    target = hybrids.write(checkpoints)
    speculation, reference = routed.speculation(checkpoints, "dflash", target)
    with start(
        target, speculation, "NONE", prefix_match_unit=2, num_gpu_blocks_override=71
    ) as engine:
        yield checkpoints.models[target], reference, engine


@pytest.mark.parametrize(("length", "rows"), [(101, 4), (129, 4), (127, 1)])
def test_a_cached_prompts_last_token_joins_verifications(eager, length, rows):
    """It is padded with placeholders, unless they would cross the end of a block of states."""
    model, reference, engine = eager
    running, prompt = random_prompts([9, length], seed=length)
    engine.tokens([prompt], greedy(1))
    steps, cached = assert_joining(model, engine, [running, prompt])
    assert cached == length - 1
    assert sorted(next(each for *_, each in steps if len(each) == 2)) == [rows, 4]
    assert_drafts(reference, model, engine)


def placeholders_count_as_prompt(worker):
    """As in vLLM, where a request without context is a prefill."""
    runner, prepare = worker.model_runner, worker.model_runner.prepare_inputs

    def faulty(*args):
        batch = prepare(*args)
        scored = np.diff(batch.cu_num_logits_np, prepend=0)
        scored[1:][batch.num_computed_tokens_np == 0] = 1
        for builder in runner._logit_start_readers:
            builder.logit_starts = torch.tensor(scored.cumsum()).int().to(runner.device)
        return batch

    runner.prepare_inputs = faulty
    worker.mend = lambda: setattr(runner, "prepare_inputs", prepare)


def upper_bound_lengths(worker):
    runner = worker.model_runner
    read_lengths_from(from_host, runner.attn_groups)
    worker.mend = lambda: read_lengths_from(runner._ledger.target_lengths, runner.attn_groups)


def keys_and_values_in_planes(worker):
    """The layout of every other model, over the same memory. It cannot be mended."""
    runner = worker.model_runner
    for layer in runner.compilation_config.static_forward_context.values():
        if torch.is_tensor(cache := getattr(layer, "kv_cache", None)):
            layer.kv_cache = cache.view(2, -1, *cache.shape[2:]).transpose(0, 1)
            assert layer.impl._pairs_blocks
            layer.impl._pairs_blocks = False
    for groups in runner.attn_groups + runner.speculator.attn_groups:
        for group in groups:
            group.metadata_builders[0]._pairs_blocks = False
    worker.mend = lambda: None


@pytest.mark.software_npu
@pytest.mark.parametrize(
    "trap", [placeholders_count_as_prompt, upper_bound_lengths, keys_and_values_in_planes]
)
def test_each_silent_trap_shows_without_its_cure(eager, trap):
    model, _, engine = eager
    prompts = random_prompts([30, 1, 140, 200], seed=4)
    engine.on_workers(
        lambda worker: [cache.zero_() is None for cache in worker.model_runner.kv_caches]
    )
    assert_joining(model, engine, prompts)
    engine.call(lambda llm: llm.reset_prefix_cache())
    engine.on_workers(trap)
    answers, _ = routed.answers_joining(engine, prompts, greedy(16))
    engine.on_workers(lambda worker: worker.mend())
    engine.call(lambda llm: llm.reset_prefix_cache())
    with pytest.raises(AssertionError):
        assert_greedy(model, prompts, answers, EXACT)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("mtp", dict(enable_expert_parallel=True)),
        pytest.param("dflash", dict(mode="PIECEWISE"), marks=NIGHTLY),
    ],
)
def test_two_data_parallel_ranks_of_which_one_idles(checkpoints, kind, options):
    target = hybrids.write(checkpoints, "qwen3_5_moe")
    speculation, reference = routed.speculation(checkpoints, kind, target)
    model, (cached, *others) = checkpoints.models[target], random_prompts([270, 6, 1, 90], seed=5)
    with start(target, speculation, data_parallel_size=2, **options) as engine:
        for prompts, ranks in [([cached], [0]), (others, [1, 1, 1]), ([cached, others[0]], [0, 1])]:
            assert_greedy(model, prompts, engine.tokens(prompts, greedy(12), ranks), EXACT)
        assert_drafts(reference, model, engine)
        # This DFlash draft has fewer keys, so its blocks are longer than the prompt.
        assert (engine.generate([cached], ranks=[0])[0].num_cached_tokens > 0) == (kind == "mtp")


@pytest.mark.parametrize("kind", ["dspark", pytest.param("mtp", marks=NIGHTLY)])
def test_adaptive_verification(checkpoints, kind):
    target = hybrids.write(checkpoints)
    speculation, reference = routed.speculation(checkpoints, kind, target)
    speculation |= dict(enable_adaptive_verification=True)
    env = {"VLLM_ADAPTIVE_VERIFICATION_PROFILE_CONTEXT_LEN": "16"}
    with start(target, speculation, env=env) as engine:
        engine.on_workers(make_rows_costly), engine.on_workers(watch_budgets)
        assert_joining(checkpoints.models[target], engine, random_prompts([120, 1, 90, 7], seed=6))
        assert_drafts(reference, checkpoints.models[target], engine)
        assert any(np.ptp(budget) > 0 for budget in engine.on_workers(take_budgets)[0])


@NIGHTLY
@pytest.mark.parametrize(
    ("family", "kind", "tokens", "options"),
    [
        ("qwen3_5", None, 0, dict(mode="FULL")),
        ("qwen3_5", "eagle3", 3, dict(tensor_parallel_size=2)),
        ("qwen3_5", "ngram", 20, dict(async_scheduling=False, mode="PIECEWISE")),
        ("qwen3_5", "mtp", 1, dict(enable_prefix_caching=False, mode="FULL")),
        ("qwen3_5_moe", "dflash-window", 3, dict(tensor_parallel_size=2, block_size=256)),
        ("qwen3_next", "mtp", 9, dict(tensor_parallel_size=2, enable_expert_parallel=True)),
    ],
)
def test_other_methods_modes_and_ranks(checkpoints, family, kind, tokens, options):
    target = hybrids.write(checkpoints, family)
    drafting = routed.speculation(checkpoints, kind, target, tokens) if kind else (None, None)
    with start(target, drafting[0], **options) as engine:
        assert_joining(
            checkpoints.models[target], engine, random_prompts([120, 1, 260, 80], seed=7)
        )
        if drafting[1]:
            assert_drafts(drafting[1], checkpoints.models[target], engine)
        engine.on_workers(probe.captured_and_planned)


@pytest.mark.parametrize(
    ("family", "dtype"),
    [
        ("qwen3_5", "bfloat16"),
        pytest.param("qwen3_next", "bfloat16", marks=NIGHTLY),
        pytest.param("qwen3_5", "float16", marks=NIGHTLY),
    ],
)
def test_half_precision_errs_at_most_twice_as_much_as_transformers(checkpoints, family, dtype):
    target, prompts = hybrids.write(checkpoints, family), random_prompts([5, 70, 150, 300])
    with start(target, routed.speculation(checkpoints, "mtp", target)[0], dtype=dtype) as engine:
        answers = engine.tokens(prompts, greedy(56))
    quantiles.assert_as_close_as_transformers(checkpoints.models[target], prompts, answers)


@pytest.mark.parametrize(
    "family", ["qwen3_5", *(pytest.param(f, marks=NIGHTLY) for f in ("qwen3_5_moe", "qwen3_next"))]
)
def test_w8a8_with_its_quantised_mtp_layer(checkpoints, family):
    """The layers that ModelSlim's recipes quantise."""
    layers = r"self_attn\.\w+_proj|mlp\.(experts\.\d+\.)?\w+_proj|in_proj_(qkv|z)"
    source = hybrids.write(checkpoints, family)
    target = quantised.modelslim(checkpoints, source, {layers: quantised.DYNAMIC})
    speculation, reference = routed.speculation(checkpoints, "mtp", source)
    prompts = random_prompts([5, 1, 70, 150])
    with start(target, speculation, dtype="float16") as engine:
        answers, drafts = engine.tokens(prompts), [*engine.drafts().items()][::4]
    ours, unrounded = (
        quantised.logprob_errors(checkpoints.models[each], prompts, answers)
        for each in (target, source)
    )
    assert ours[0] < NEAR_TIE and (ours < unrounded).all()
    errors = [worst_draft_error(reference, checkpoints.models[target], dict([d])) for d in drafts]
    assert np.median(errors) < tolerance(exact=False)
