"""Inkling and its eight MTP modules, against transformers."""

import functools

import httpx
import pytest

from tests.e2e import test_planned_memory
from tests.support import inkling, probe, releases
from tests.support.engine import EXACT, Engine, greedy
from tests.support.marks import nightly
from tests.support.noise import MOST_EXCESS
from tests.support.planning import Deployment, flags_of
from tests.support.reference import (
    assert_greedy,
    assert_same_drafts,
    random_prompts,
    tolerance,
    worst_draft_error,
)
from tools.bench.steps import measure
from tools.server import serve

MTP = dict(method="mtp", draft_sample_method="probabilistic")
OPTIONS = dict(
    language_model_only=True,
    max_model_len=768,
    max_num_seqs=4,
    max_num_batched_tokens=200,
    compilation_config={
        "decode_cudagraph_capture_request_sizes": [2, 4],
        "prefill_cudagraph_capture_token_sizes": [48],
    },
)
# One token; one that decodes into a second block; one that gains far keys; and five times the
# bias's reach, in chunks.
PROMPTS = random_prompts([1, 121, 215, 500, 30])


def assert_right(engine, model, prompts, max_tokens=14, ranks=None):
    """Returns the drafts, if there are any."""
    answers = engine.tokens(prompts, greedy(max_tokens), ranks)
    assert_greedy(model, prompts, answers, EXACT)
    drafts = inkling.after_prompts(engine.drafts(), prompts)
    assert worst_draft_error(model.draft.logits, model, drafts) < tolerance(EXACT)
    return drafts


@pytest.fixture(scope="module")
def folder(checkpoints):
    return inkling.write(checkpoints)


@pytest.fixture(scope="module")
def model(checkpoints, folder):
    return checkpoints.models[folder]


@pytest.fixture(scope="module")
def engine(folder):
    with Engine(folder, speculative_config=MTP, **OPTIONS) as engine:
        engine.watch()
        engine.on_workers(probe.watch_dispatch)
        yield engine


def test_text_and_each_modules_logits(engine, model):
    drafts = assert_right(engine, model, PROMPTS)
    assert {len(tokens) for tokens, _ in drafts.values()} == {inkling.NUM_MODULES}
    assert_right(engine, model, random_prompts([5, 215], seed=2), max_tokens=4)
    (steps,) = engine.on_workers(probe.take_steps)
    assert {mode for mode, *_ in steps} == {"NONE", "PIECEWISE", "FULL"}
    assert any(mode == "FULL" and real < padded for mode, real, padded, _ in steps)
    assert probe.pads_a_prompt_in_pieces(steps, verify_len=1 + inkling.NUM_MODULES)
    assert engine.counter("vllm:spec_decode_num_accepted_tokens") > 0
    assert engine.on_workers(probe.null_blocks_are_finite) == [True]

    first_module_alone = functools.partial(model.draft.logits, modules=[0] * inkling.NUM_MODULES)
    shortest = min(drafts, key=len)
    assert worst_draft_error(first_module_alone, model, {shortest: drafts[shortest]}) > 2


def test_a_prefix_hit_resumes_the_convolutions(engine, model):
    first, ending = random_prompts([290, 7], seed=3)
    engine.tokens([first], greedy(2))
    engine.drafts()
    hits = engine.counter("vllm:prefix_cache_hits")
    assert_right(engine, model, [first[:270] + ending], max_tokens=4)
    assert engine.counter("vllm:prefix_cache_hits") - hits == 256


def test_the_plan_has_the_captured_graphs(engine):
    ((captured, planned),) = engine.on_workers(probe.captured_and_planned)
    assert captured == planned


@pytest.mark.software_npu
def test_a_step_reads_once_and_updates_only_the_global_layers(engine):
    step = engine.call(measure, 3)
    engine.drafts()
    global_modules = inkling.NUM_MODULES - len(inkling.LOCAL_MODULES)
    assert (step["blocking_reads"], step["idle_reads"]) == (1, 0)
    assert step["task_updates"] == inkling.GLOBAL_LAYERS + global_modules


@pytest.mark.nightly
def test_preemption(folder, model):
    prompts = random_prompts([245, 250, 120, 240], seed=4)
    options = OPTIONS | dict(max_model_len=384, num_gpu_blocks_override=27)
    with Engine(folder, speculative_config=MTP, **options) as engine:
        engine.watch()
        assert_right(engine, model, prompts, max_tokens=24)
        assert engine.counter("vllm:num_preemptions") > 0


@pytest.mark.nightly
@pytest.mark.parametrize(
    "speculation",
    [
        None,
        dict(method="ngram", num_speculative_tokens=5, prompt_lookup_max=3),
        MTP | dict(num_speculative_tokens_per_batch_size=[[1, 2, 8], [3, 4, 2]]),
    ],
    ids=["no draft", "ngram", "K by batch size"],
)
def test_the_published_reach_and_window(checkpoints, speculation):
    folder = inkling.write(checkpoints, rel_extent=1024, sliding_window_size=512)
    prompts = random_prompts([2300, 1140, 630, 3])
    options = OPTIONS | dict(max_model_len=2560, max_num_batched_tokens=700)
    with Engine(folder, speculative_config=speculation, **options) as engine:
        engine.on_workers(probe.poison_cache)
        assert_greedy(checkpoints.models[folder], prompts, engine.tokens(prompts), EXACT)


@pytest.mark.nightly
@pytest.mark.parametrize("num_tokens", [1, 3])
def test_fewer_modules_with_a_norm_between_them(checkpoints, num_tokens):
    folder = inkling.write(checkpoints, chain_norm=True)
    speculation = MTP | dict(num_speculative_tokens=num_tokens)
    with Engine(folder, speculative_config=speculation, **OPTIONS) as engine:
        engine.watch()
        assert_right(engine, checkpoints.models[folder], PROMPTS[:3])


@pytest.mark.parametrize(
    "options",
    [
        nightly(dict(enable_expert_parallel=True)),
        nightly(dict(enable_expert_parallel=True, enforce_eager=True)),
        nightly({}),
    ],
    ids=["graphs", "eager", "graphs, experts cut by columns"],
)
def test_tp2_dp2_beside_an_idle_rank_drafts_as_one_rank_does(folder, model, engine, options):
    prompts = random_prompts([6, 260, 37], seed=5)
    options = OPTIONS | options | dict(tensor_parallel_size=2, data_parallel_size=2)
    accepted = "vllm:spec_decode_num_accepted_tokens"
    engine.call(lambda llm: llm.reset_prefix_cache())
    before = engine.counter(accepted)
    expected = assert_right(engine, model, prompts)
    with Engine(folder, speculative_config=MTP, **options) as ranks:
        ranks.watch()
        assert_same_drafts(assert_right(ranks, model, prompts, ranks=[1, 1, 1]), expected, EXACT)
        assert ranks.counter(accepted) == engine.counter(accepted) - before > 0 or not EXACT
        # One rank decodes, while the other takes a prompt and then has fewer requests.
        assert_right(ranks, model, random_prompts([4, 9, 3, 330], seed=6), ranks=[0, 0, 0, 1])


@pytest.mark.nightly
@pytest.mark.parametrize("tp_size", [1, 2])
def test_the_nvfp4_release_in_bf16(folder, tmp_path, tp_size):
    release, reference = inkling.write_nvfp4(folder, tmp_path / "nvfp4")
    prompts = PROMPTS[1:]
    options = OPTIONS | dict(dtype="bfloat16", tensor_parallel_size=tp_size)
    with Engine(release, speculative_config=MTP, **options) as engine:
        engine.watch()
        answers = engine.tokens(prompts)
        drafts = inkling.after_prompts(engine.drafts(), prompts)
        dtypes = engine.on_workers(
            lambda worker: [
                str(layer.mlp.experts.routed_experts.w2_weight.dtype)
                for layer in worker.get_model().model.layers[1:]
            ]
        )
    assert dtypes[0] == ["torch.bfloat16", "torch.int8", "torch.int8"]
    judge = releases.Judge(reference)
    excess = judge.logprob_excess(prompts, answers), judge.draft_excess(drafts)
    assert max(excess) < MOST_EXCESS


@pytest.mark.nightly
def test_plan_foresees_the_engines_memory(folder):
    speculation = dict(method="mtp", num_speculative_tokens=3)
    deployment = Deployment(folder, gib=2, speculative_config=speculation, **OPTIONS)
    test_planned_memory.assert_as_the_manual_says(test_planned_memory.compare(deployment))


@pytest.mark.nightly
def test_a_server_chats_and_refuses_a_picture(folder):
    options = OPTIONS | dict(
        speculative_config={"method": "mtp"},
        reasoning_parser="inkling",
        kv_cache_memory_bytes=64 << 20,
    )
    picture = [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]
    with serve(folder, *flags_of(options)) as server:

        def chat(content):
            request = {"messages": [{"role": "user", "content": content}], "max_tokens": 20}
            request["ignore_eos"] = True  # The model is random, and is sampled.
            return httpx.post(f"{server.url}/v1/chat/completions", json=request, timeout=120)

        assert chat("Hello").json()["usage"]["completion_tokens"] == 20
        refusal = chat(picture)
        assert refusal.status_code == 400 and "image" in refusal.text
