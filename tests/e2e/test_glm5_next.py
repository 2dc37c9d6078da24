"""GLM-5.3-Flash against transformers, and its MTP layer against a reference of their modules."""

import functools

import httpx
import pytest
import torch

from tests.e2e.test_endurance import churn, memory
from tests.e2e.test_hybrids import assert_drafts, assert_joining, start
from tests.e2e.test_images import answer_in, assert_sees, waits_in_embedding
from tests.e2e.test_int8_cache import logprob_errors
from tests.e2e.test_kimi import int8_layers
from tests.e2e.test_planned_memory import assert_as_the_manual_says, compare
from tests.e2e.test_releases import PROMPTS as SHORT_PROMPTS
from tests.e2e.test_releases import assert_serves, judge_of
from tests.support import glm5_next, int8_cache, latent, noise, planted, probe, releases, routed
from tests.support.engine import EXACT, greedy
from tests.support.indexers import choices_in_prefill
from tests.support.media import part, picture, png
from tests.support.noise import MOST_EXCESS, Judge
from tests.support.planning import Deployment
from tests.support.reference import assert_greedy, random_prompts, tolerance, worst_draft_error
from tools.bench.steps import measure
from tools.server import serve

NIGHTLY = pytest.mark.nightly
TP2_EP = dict(tensor_parallel_size=2, enable_expert_parallel=True)
# Each group's four tokens are one, so that its keys are alike.
IN_RUNS = [token for token in random_prompts([35], seed=8)[0] for _ in range(glm5_next.GROUP_SIZE)]


def mtp(**options):
    return (
        dict(method="mtp", num_speculative_tokens=3, draft_sample_method="probabilistic") | options
    )


@pytest.fixture(scope="module")
def flash(checkpoints):
    """With images and MTP, and too few blocks for all its requests to grow."""
    target = glm5_next.write(checkpoints)
    with start(target, mtp(), num_gpu_blocks_override=44, language_model_only=False) as engine:
        yield checkpoints.models[target], checkpoints.models[target, "mtp"], engine


def test_requests_joining_far_beyond_what_the_indexer_keeps(flash):
    """Drafts are rejected at every place in a group, and later rows choose among those groups."""
    model, reference, engine = flash
    prompts = [IN_RUNS, *random_prompts([1, 250, 43, 6])]
    answers, _ = routed.answers_joining(engine, prompts, greedy(16))
    steps, drafts = engine.on_workers(probe.take_steps)[0], engine.drafts()
    assert_greedy(model, prompts, answers, EXACT)
    assert any(mode == "FULL" and real < padded for mode, real, padded, _ in steps)
    assert probe.pads_a_prompt_in_pieces(steps, verify_len=4)
    assert engine.on_workers(probe.null_blocks_are_finite) == [True]
    ((captured, planned),) = engine.on_workers(probe.captured_and_planned)
    assert captured == planned
    assert rejected_places(prompts, answers, drafts) == {*range(glm5_next.GROUP_SIZE)}
    sample = dict([*drafts.items()][::3])
    assert worst_draft_error(reference, model, sample) < tolerance(EXACT)
    if EXACT:
        poorer = glm5_next.keeping_one_group_fewer(model)
        for index in (0, 2):
            with pytest.raises(AssertionError):
                assert_greedy(poorer, [prompts[index]], [answers[index]], exact=True)
        choosing_anew = functools.partial(reference, shares_choice=False)
        assert worst_draft_error(choosing_anew, model, dict([*sample.items()][:2])) > tolerance(
            True
        )


def rejected_places(prompts, answers, drafts):
    """The places within a group at which the first wrong draft of some step lay."""
    places = set()
    for text in map(list.__add__, prompts, answers):
        for context, (tokens, _) in drafts.items():
            if tuple(text[: len(context)]) == context:
                pairs = enumerate(zip(tokens, text[len(context) :], strict=False), len(context))
                wrong = [position for position, (drafted, true) in pairs if drafted != true]
                places.update(position % glm5_next.GROUP_SIZE for position in wrong[:1])
    return places


def test_preemption_and_prefix_hits(flash):
    model, reference, engine = flash
    # With MTP, a block's hash takes in the token after it.
    shared, *others = random_prompts([260, 110, 112, 114, 116, 9], seed=2)
    engine.drafts()
    assert_joining(model, engine, others[:4], tokens=32)
    assert engine.counter("vllm:num_preemptions") > 0
    engine.tokens([shared + others[0]], greedy(1))
    _, cached = assert_joining(model, engine, [shared + others[4]], tokens=8)
    assert cached == 256
    assert_drafts(reference, model, engine, every=12)


def scenes_for(checkpoints, target):
    scene = functools.partial(glm5_next.Scene, checkpoints.models[target], target)
    return [
        # One token, and sides that need padding.
        scene("A{}b{}?", [picture(8, 8), picture(21, 99)]),
        # Chunks and the cache's blocks end inside these, and only their pixels differ.
        scene("Look: {} and say.", [picture(128, 128, seed=1)]),
        scene("Look: {} and say.", [picture(128, 128, seed=2)]),
    ]


def test_pictures(checkpoints, flash):
    _, reference, engine = flash
    target = glm5_next.write(checkpoints)
    *scenes, twin = scenes_for(checkpoints, target)
    engine.drafts()
    assert_sees(engine, scenes, reference, tokens=4)
    again, other = assert_sees(engine, [scenes[-1], twin], tokens=2)
    assert again.num_cached_tokens > other.num_cached_tokens == 0
    if EXACT:
        unseen = {"prompt": glm5_next.IMAGE, "multi_modal_data": {"image": picture(16, 40, seed=9)}}
        assert engine.call(waits_in_embedding, unseen) == (0, glm5_next.TOWER["depth"])


@pytest.mark.software_npu
def test_a_step_neither_reads_nor_updates_a_task(flash):
    step = flash[2].call(measure, 2)
    assert (step["blocking_reads"], step["task_updates"]) == (0, 0)


def watch_keys_read(worker):
    """It sees the calls between pieces, which are those of prompts."""
    import torch_npu

    attend, worker.keys_read = torch_npu.npu_sparse_flash_attention, []

    def counting(query, key, value, sparse_indices, *args, **kwargs):
        worker.keys_read.append((sparse_indices >= 0).sum(-1).max().item())
        return attend(query, key, value, sparse_indices, *args, **kwargs)

    torch_npu.npu_sparse_flash_attention = counting
    worker.mend = lambda: setattr(torch_npu, "npu_sparse_flash_attention", attend)


@pytest.mark.parametrize("length", [48, 480])
def test_a_row_reads_as_many_keys_at_ten_times_the_context(flash, length):
    engine = flash[2]
    engine.on_workers(watch_keys_read)
    engine.tokens(random_prompts([length], seed=length), greedy(1))
    (keys_read,) = engine.on_workers(lambda worker: worker.mend() or worker.keys_read)
    assert max(keys_read) == glm5_next.TOP_K + glm5_next.GROUP_SIZE - 1


@pytest.mark.software_npu
@pytest.mark.parametrize(
    ("cache_dtype", "kda_heads"),
    [("int8", (2, 128)), pytest.param("auto", (6, 128), marks=NIGHTLY)],
)
def test_blocks_of_two_pages(checkpoints, cache_dtype, kda_heads):
    """With the published head size, a state outgrows a page, and vLLM enlarges the blocks."""
    target = glm5_next.write(checkpoints, kda_heads=kda_heads)
    model = checkpoints.models[target]
    both = noise.with_draft(model, glm5_next.mtp_of(checkpoints, target))
    shared, short, *ends = random_prompts([260, 6, 30, 3], seed=4)
    prompts = [short, shared + ends[0], shared + ends[1]]
    options = dict(kv_cache_dtype=cache_dtype, max_num_batched_tokens=272)
    with start(target, mtp(), "FULL_DECODE_ONLY", **options) as engine:
        engine.on_workers(int8_cache.watch_rows)
        assert engine.on_workers(lambda worker: worker.cache_config.block_size) == [256]
        answers = engine.tokens(prompts[:2], greedy(8))
        later, cached = routed.answers_joining(engine, prompts[2:], greedy(8))
        answers += later
        drafts, rows = engine.drafts(), int8_cache.rows_of(engine)
        costs = engine.call(measure, 2)
    if cache_dtype == "int8":
        both = int8_cache.with_the_engines_ties(both, rows)
        distance = logprob_errors(model, prompts[:1], answers[:1])[0]
        assert distance > tolerance(exact=True)  # So a 16-bit cache would not have passed.
    assert_greedy(both, prompts, answers, exact=True)
    sample = dict([*drafts.items()][::3])
    assert worst_draft_error(both.draft.logits, both, sample) < tolerance(exact=True)
    assert cached == 256
    assert costs["blocking_reads"] == costs["task_updates"] == 0


def peak_of_steps(target, max_model_len):
    def peak_so_far(worker):
        above_rest = torch.npu.max_memory_allocated() - torch.npu.memory_allocated()
        torch.npu.reset_peak_memory_stats()
        return above_rest

    with start(target, mtp(), "NONE", max_model_len=max_model_len) as engine:
        engine.on_workers(peak_so_far)
        engine.tokens(random_prompts([150, 9]), greedy(4))
        return engine.on_workers(peak_so_far)[0]


@NIGHTLY
def test_a_step_takes_as_much_memory_at_ten_times_the_longest_request(checkpoints):
    target = glm5_next.write(checkpoints)
    short, long = peak_of_steps(target, 512), peak_of_steps(target, 5120)
    print(short, long)
    assert 0 < long <= 1.001 * short  # Watching drafts copies the requests' tokens.


@NIGHTLY
def test_soak(flash):
    model, reference, engine = flash
    usage, ended = [], 0
    for seed in range(3):
        finished, aborted, survivors = engine.call(churn, seed, 30)
        ended += finished + aborted
        assert_greedy(model, *zip(*survivors, strict=True), EXACT)
        assert_drafts(reference, model, engine, every=40)
        usage += engine.on_workers(memory)
    assert ended == 90 and usage[-1][0] - usage[0][0] < 1 << 20


@NIGHTLY
def test_two_ranks_whose_draft_chooses_in_every_pass(checkpoints):
    target = glm5_next.write(checkpoints)
    speculation = mtp(index_share_for_mtp_iteration=False)
    reference = functools.partial(checkpoints.models[target, "mtp"], shares_choice=False)
    options = dict(enable_batch_sharded_sampling=True, language_model_only=False)
    with start(target, speculation, **options, **TP2_EP) as engine:
        assert_joining(checkpoints.models[target], engine, random_prompts([170, 1, 43]), tokens=8)
        assert_drafts(reference, checkpoints.models[target], engine)
        assert_sees(engine, scenes_for(checkpoints, target)[:1], reference, tokens=4)


@NIGHTLY
def test_data_parallel_ranks_of_which_one_idles(checkpoints):
    """With both kinds of rank, vLLM splits the streams by rows between the layers of attention."""
    target = glm5_next.write(checkpoints)
    model, (first, *others) = checkpoints.models[target], random_prompts([70, 6, 45], seed=5)
    with start(target, mtp(), "FULL_DECODE_ONLY", data_parallel_size=2, **TP2_EP) as engine:
        for prompts, ranks in [([first], [0]), (others, [1, 0])]:
            assert_greedy(model, prompts, engine.tokens(prompts, greedy(8), ranks), EXACT)
        assert_drafts(checkpoints.models[target, "mtp"], model, engine, every=2)


@NIGHTLY
def test_modelslims_w8a8_in_bf16(checkpoints):
    target = glm5_next.write_w8a8(checkpoints, glm5_next.write(checkpoints))
    judge = Judge(checkpoints.models[target], torch.bfloat16)
    # The official plugin's commands have these.
    options = dict(quantization="ascend", use_replayssm=True)
    options |= latent.few_graphs("FULL_AND_PIECEWISE")  # The longest prompts then run eagerly.
    with start(target, mtp(method="deepseek_mtp"), dtype="bfloat16", **options) as engine:
        assert {"in_proj_qkv", "fused_qkv_a_proj", "wq_b"} <= engine.on_workers(int8_layers)[0]
        assert_serves(engine, judge, has_draft=True)
        long = random_prompts(range(50, 120, 20))
        assert judge.logprob_excess(long, engine.tokens(long, greedy(16))) <= MOST_EXCESS
        choices = functools.partial(choices_in_prefill, engine, glm5_next.GROUP_SIZE)
        assert judge.choice_excess(choices()) <= MOST_EXCESS
        engine.on_workers(planted.reverse_scales("indexer.wq_b"))
        assert judge.choice_excess(choices()) > MOST_EXCESS
        engine.on_workers(planted.reverse_scales("layers.1.self_attn.fused_qkv_a_proj"))
        answers = engine.tokens(SHORT_PROMPTS, greedy(4))
        assert judge.logprob_excess(SHORT_PROMPTS, answers) > MOST_EXCESS


@NIGHTLY
def test_the_fp8_release_is_converted(checkpoints, tmp_path):
    """Every expert is chosen: a few that flip in rounding would decide the drafts' quartile."""
    source = glm5_next.write(checkpoints, num_experts_per_tok=glm5_next.TINY["n_routed_experts"])
    left_out = rf"{releases.LEFT_OUT}|compress|layers\.[02]\.self_attn"  # KDA stays in bf16.
    release = releases.write(source, tmp_path / "release", releases.FP8, left_out)
    judge = judge_of(checkpoints, source, release, glm5_next.mtp_of(checkpoints, source))
    with start(release.folder, mtp(), "NONE", dtype="bfloat16") as engine:
        assert_serves(engine, judge, has_draft=True)


@NIGHTLY
@pytest.mark.parametrize("cache_dtype", ["auto", "int8"])
def test_plan_foresees_the_memory(checkpoints, cache_dtype):
    options = dict(speculative_config=mtp(), language_model_only=True, enforce_eager=True)
    deployment = Deployment(glm5_next.write(checkpoints), kv_cache_dtype=cache_dtype, **options)
    assert_as_the_manual_says(compare(deployment))


@NIGHTLY
def test_plan_counts_the_tower(checkpoints):
    """With an eighth of its largest picture."""
    target = glm5_next.write(checkpoints, published_tower=True)
    options = dict(max_model_len=2048, max_num_batched_tokens=128, enforce_eager=True)
    print(ratios := compare(Deployment(target, **options)))
    assert ratios["models"] == pytest.approx(1, rel=0.01)
    assert 0.95 < ratios["activations"] < 1.25


@NIGHTLY
def test_a_server_with_the_official_plugins_flags(checkpoints):
    target = glm5_next.write_w8a8(checkpoints, glm5_next.write(checkpoints))
    model, shown = int8_cache.with_int8_latents(checkpoints.models[target]), picture(24, 16)

    def in_scene(model):
        return glm5_next.Scene(model, target, "user: {}Why?assistant:", [shown])

    good = part("image/png", png(shown))
    bad = {
        "cannot identify image file": [part("image/png", b"no picture")],
        "At most 1 image": [good] * 2,
        "At most 0 video": [part("video/mp4", b"no video")],
    }
    flags = """-tp 2 --enable-expert-parallel --quantization ascend --kv-cache-dtype int8
        --dtype bfloat16 --mamba-ssm-cache-dtype bfloat16 --use-replayssm --block-size 32
        --limit-mm-per-prompt {"image":1,"video":0} --mm-encoder-tp-mode data
        --speculative-config {"num_speculative_tokens":5,"method":"deepseek_mtp"}
        --compilation-config {"cudagraph_mode":"FULL_DECODE_ONLY"}
        --max-model-len 512 --max-num-seqs 1 --max-num-batched-tokens 144
        --kv-cache-memory-bytes 67108864"""
    with serve(target, *flags.split()) as server:
        for cause, parts in bad.items():
            with pytest.raises(httpx.HTTPStatusError, match="400 Bad Request") as refusal:
                server.ask(parts, 4)
            assert cause in refusal.value.response.json()["error"]["message"]
        answer = answer_in(server.ask([good, {"type": "text", "text": "Why?"}], 40))
        log = server.log
    assert "--use-replayssm" in log and "--block-size" in log
    judge = Judge(model, torch.bfloat16, in_scene)
    assert judge.logprob_excess([in_scene(model).prompt], [answer]) <= MOST_EXCESS
