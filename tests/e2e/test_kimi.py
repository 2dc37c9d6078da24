"""Kimi-Linear against transformers, and Kimi-K3 against a reference built around that."""

import pytest
import torch

from tests.e2e.test_four_bit import drop_the_bias, excess, in_each_layer
from tests.e2e.test_hybrids import assert_drafts, assert_joining, start
from tests.e2e.test_planned_memory import assert_as_the_manual_says, compare
from tests.e2e.test_quantisation import reload
from tests.e2e.test_releases import judge_of
from tests.support import kimi, probe, quantiles, quantised, releases, routed
from tests.support.engine import EXACT, greedy
from tests.support.noise import MOST_EXCESS, Judge
from tests.support.planning import Deployment
from tests.support.reference import assert_greedy, random_prompts
from tools.bench.steps import measure

NIGHTLY = pytest.mark.nightly
TP2 = dict(tensor_parallel_size=2)
DP2 = dict(data_parallel_size=2)
PP2 = dict(pipeline_parallel_size=2)
EXPERT_PARALLEL = dict(enable_expert_parallel=True)
# The published head sizes. A state then outgrows 128 latents, and long prompts expand their keys.
WIDE = dict(kda=(("head_dim", 128),), qk_nope_head_dim=128, v_head_dim=128)
SHARED, *TAILS = random_prompts([260, 5, 1, 70, 9], seed=3)
WITH_A_HIT = [SHARED + TAILS[0], *TAILS[1:], SHARED + TAILS[-1]]


@pytest.fixture(scope="module")
def k3(checkpoints):
    """K3 with a DFlash draft, and too few blocks for all its requests to grow."""
    target = kimi.write(checkpoints)
    speculation, reference = routed.speculation(checkpoints, "dflash", target)
    with start(target, speculation, num_gpu_blocks_override=58, **kimi.ENGINE_OPTIONS) as engine:
        yield checkpoints.models[target], reference, engine


def count_chunked_rows(worker):
    from vllm_ascend.attention.recurrent import kda

    chunked_kda, worker.chunked_rows = kda.chunked_kda, []

    def counting(inputs, chunks, *others):
        worker.chunked_rows.append((chunks.starts[-1] - chunks.starts[0]).item())
        chunked_kda(inputs, chunks, *others)

    kda.chunked_kda = counting
    worker.mend = lambda: setattr(kda, "chunked_kda", chunked_kda)


def test_k3_with_requests_joining_and_crossing_blocks(k3):
    model, reference, engine = k3
    engine.on_workers(count_chunked_rows)
    steps, _ = assert_joining(model, engine, random_prompts([120, 1, 250, 40, 3]))
    assert_drafts(reference, model, engine)
    assert any(mode == "FULL" and real < padded for mode, real, padded, _ in steps)
    assert probe.pads_a_prompt_in_pieces(steps, verify_len=4)
    # No long prompt went row by row, in any KDA layer.
    long_rows = sum(count for *_, rows in steps for count in rows if count > 64)
    (chunked_rows,) = engine.on_workers(lambda worker: worker.mend() or worker.chunked_rows)
    assert sum(chunked_rows) == long_rows * len(kimi.KDA["kda_layers"]) > 0


@NIGHTLY
def test_preemption_and_prefix_hits(k3):
    model, reference, engine = k3
    shared, *others = random_prompts([256, 110, 112, 114, 116, 9], seed=2)
    engine.drafts()
    assert_joining(model, engine, others[:4], tokens=32)
    assert engine.counter("vllm:num_preemptions") > 0
    _, cached = assert_joining(model, engine, [shared + others[0], shared + others[4]])
    assert cached
    assert_drafts(reference, model, engine, every=8)


@pytest.mark.software_npu
def test_a_step_reads_once_and_updates_no_task_for_kda(k3):
    step = k3[2].call(measure, 2)
    latent_layers, draft_layers = len(kimi.KDA["full_attn_layers"]), 2
    assert (step["blocking_reads"], step["task_updates"]) == (1, latent_layers + draft_layers)


def test_the_narrow_planes_lie_after_the_pool_in_their_latents_groups(k3):
    (cache,) = k3[2].on_workers(lambda worker: worker.model_runner.kv_cache_config)
    for group in cache.kv_cache_groups:
        planes = {name for name in group.layer_names if name.endswith(".rope_cache")}
        assert {name.replace("rope_cache", "attn") for name in planes} <= {*group.layer_names}
    (planes_start,) = {t.offset for t in cache.kv_cache_tensors if "rope_cache" in t.layers[0]}
    assert cache.kv_cache_tensors[0].size == planes_start * 9 // 8


def prefix_hit_is_right(checkpoints, **options):
    """The second prompt resumes from a state that lies inside the first one's only step."""
    target = kimi.write(checkpoints, "linear")
    prompts = [SHARED + TAILS[2], SHARED + TAILS[3]]
    with start(target, mode="NONE", max_num_batched_tokens=512, **options) as engine:
        answers, cached = routed.answers_joining(engine, prompts, greedy(4), every=8)
    assert cached == 256
    try:
        assert_greedy(checkpoints.models[target], prompts, answers, EXACT)
    except AssertionError:
        return False
    return True


@NIGHTLY
def test_a_promise_of_states_in_mid_prefill_would_spoil_prefix_hits(checkpoints):
    assert prefix_hit_is_right(checkpoints)
    worker = "tests.support.promising_worker.PromisingWorker"
    assert not prefix_hit_is_right(checkpoints, worker_cls=worker)


@NIGHTLY
def test_kimi_linear_with_ngram_and_hits_inside_a_block(checkpoints):
    """Such a hit copies the block, and so must copy its narrow plane too."""
    target = kimi.write(checkpoints, "linear")
    model, speculation = checkpoints.models[target], checkpoints.speculation("ngram", target)
    with start(target, speculation, "FULL_DECODE_ONLY", prefix_match_unit=2) as engine:
        _, cached = assert_joining(model, engine, WITH_A_HIT, tokens=8)
        assert cached
        engine.tokens([TAILS[2]], greedy(1))
        _, cached = assert_joining(model, engine, [TAILS[2] + TAILS[0]], tokens=8)
        assert cached % 128


@NIGHTLY
def test_kimi_linear_as_transformers_and_others_save_it(checkpoints, tmp_path):
    source = kimi.write(checkpoints, "linear")
    model, saved = checkpoints.models[source], tmp_path / "saved"
    model.save_pretrained(saved)
    flat = releases.edited(
        source,
        tmp_path / "flat",
        lambda _, tensor: tensor.squeeze(1) if tensor.dim() == 3 else tensor,
    )
    lacking = releases.edited(
        source, tmp_path / "lacking", lambda name, tensor: None if "dt_bias" in name else tensor
    )
    with start(str(saved), mode="NONE", skip_tokenizer_init=True) as engine:
        assert_greedy(model, TAILS, engine.tokens(TAILS, greedy(4)), EXACT)
        engine.on_workers(lambda worker: worker.reload_weights(weights_path=flat))
        assert_greedy(model, TAILS, engine.tokens(TAILS, greedy(4)), EXACT)
    with pytest.raises(RuntimeError, match="It lacks .*dt_bias"), start(lacking, mode="NONE"):
        pass


@NIGHTLY
@pytest.mark.parametrize(
    ("kind", "draft", "options"),
    [
        ("k3", "dflash", TP2),
        ("linear", None, TP2 | EXPERT_PARALLEL | dict(enable_batch_sharded_sampling=True)),
        ("k3", "ngram", PP2),
    ],
    ids=["tensor", "experts", "pipeline"],
)
def test_two_ranks(checkpoints, kind, draft, options):
    target = kimi.write(checkpoints, kind)
    speculation, reference = draft and checkpoints.speculation(draft, target), None
    if draft == "dflash":  # With fewer keys on a rank, its blocks would be longer than the prompts.
        speculation["model"] = checkpoints.draft(draft, target, num_key_value_heads=4)
        reference = checkpoints.models[speculation["model"]]
    with start(target, speculation, **kimi.ENGINE_OPTIONS, **options) as engine:
        routed.assert_serves(checkpoints, engine, target, reference)
        engine.on_workers(probe.captured_and_planned)


@NIGHTLY
@pytest.mark.parametrize("options", [{}, TP2 | EXPERT_PARALLEL], ids=["DP2", "DP2 TP2 EP"])
def test_data_parallel_ranks_of_which_one_idles(checkpoints, options):
    target = kimi.write(checkpoints, "k3-text")
    first, *others = random_prompts([150, 6, 1, 90], seed=5)
    with start(target, **DP2, **options) as engine:
        for prompts, ranks in [([first], [0]), (others, [1, 1, 1]), ([first, others[0]], [0, 1])]:
            answers = engine.tokens(prompts, greedy(8), ranks)
            assert_greedy(checkpoints.models[target], prompts, answers, EXACT)


@NIGHTLY
def test_kimi_linear_in_bf16_errs_at_most_twice_as_much_as_transformers(checkpoints):
    target, prompts = kimi.write(checkpoints, "linear"), random_prompts([5, 70, 150, 300])
    with start(target, dtype="bfloat16") as engine:
        answers = engine.tokens(prompts, greedy(56))
    quantiles.assert_as_close_as_transformers(checkpoints.models[target], prompts, answers)


@NIGHTLY
def test_k3_in_bf16_with_the_published_head_sizes(checkpoints):
    target, prompts = kimi.write(checkpoints, **WIDE), random_prompts([5, 70, 150, 420])
    options = kimi.ENGINE_OPTIONS | dict(dtype="bfloat16", max_num_batched_tokens=400)
    with start(target, **options) as engine:
        assert engine.on_workers(lambda worker: worker.cache_config.block_size)[0] > 128
        answers = engine.tokens(prompts, greedy(40))
    judge = Judge(checkpoints.models[target], torch.bfloat16)
    assert judge.logprob_excess(prompts, answers) <= MOST_EXCESS


def int8_layers(worker):
    parameters = worker.model_runner.get_model().named_parameters()
    return {name.split(".")[-2] for name, weight in parameters if weight.dtype == torch.int8}


@NIGHTLY
@pytest.mark.parametrize("options", [{}, TP2 | EXPERT_PARALLEL], ids=["one", "two"])
def test_k3_in_w4a8_with_float_gates_beside_int8_projections(checkpoints, options):
    source = kimi.write(checkpoints)
    target = quantised.modelslim(checkpoints, source, kimi.RECIPE, dtype=torch.bfloat16)
    judge = Judge(checkpoints.models[target], torch.bfloat16)
    with start(target, dtype="bfloat16", **kimi.ENGINE_OPTIONS, **options) as engine:
        in_int8 = engine.on_workers(int8_layers)[0]
        assert {"in_proj_qkv", "fused_qkv_a_proj", "routed_expert_up_proj"} <= in_int8
        assert not {"in_proj_gates", "g_proj"} & in_int8
        assert excess(judge, engine) <= MOST_EXCESS
        engine.on_workers(in_each_layer(drop_the_bias))
        assert excess(judge, engine) > MOST_EXCESS
        if options:
            engine.on_workers(reload)
            assert excess(judge, engine) <= MOST_EXCESS


@NIGHTLY
def test_kimi_linear_with_every_projection_in_int8_on_two_ranks(checkpoints):
    """The norms then quantise for KDA too, and each rank needs all the scales of a low rank."""
    source, recipe = kimi.write(checkpoints, "linear"), {r"_proj|\.experts\.": quantised.DYNAMIC}
    target = quantised.modelslim(checkpoints, source, recipe, dtype=torch.bfloat16)
    with start(target, mode="NONE", dtype="bfloat16", **TP2, **EXPERT_PARALLEL) as engine:
        assert "in_proj_gates" in engine.on_workers(int8_layers)[0]
        assert excess(Judge(checkpoints.models[target], torch.bfloat16), engine) <= MOST_EXCESS


@NIGHTLY
def test_k3s_mxfp4_release_is_converted(checkpoints, tmp_path):
    source = kimi.write(checkpoints)
    all_but_experts = r"^(?!.*\.experts\.)"
    release = releases.write(source, tmp_path / "release", releases.MXFP4, all_but_experts)
    with start(release.folder, dtype="bfloat16", **kimi.ENGINE_OPTIONS) as engine:
        assert excess(judge_of(checkpoints, source, release), engine) <= MOST_EXCESS


@NIGHTLY
def test_plan_foresees_k3s_memory(checkpoints):
    target = kimi.write(checkpoints, "k3-text", **WIDE)
    assert_as_the_manual_says(compare(Deployment(target, enforce_eager=True)))
