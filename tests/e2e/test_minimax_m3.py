"""MiniMax-M3 and M3.1 with their DSpark drafts, against transformers."""

import copy
import functools
import gc
import json
import shutil

import httpx
import pytest
import torch

from tests.e2e import test_planned_memory
from tests.e2e.test_endurance import churn, memory
from tests.e2e.test_images import answer_in, assert_sees, waits_in_embedding
from tests.support import minimax_m3, noise, probe, quantised, releases
from tests.support.engine import EXACT, Engine, greedy
from tests.support.media import clip, lossless_video, part, picture, png
from tests.support.minimax_m3 import IMAGE, VIDEO, Scene, alike_prompts
from tests.support.noise import MOST_EXCESS
from tests.support.planning import Deployment
from tests.support.reference import assert_greedy, random_prompts, tolerance, worst_draft_error
from tools.bench.steps import measure
from tools.server import serve

OWN_DRAFT = dict(method="dspark", draft_sample_method="probabilistic")
OPTIONS = dict(
    language_model_only=True,
    jit_monitor_mode="error",
    max_model_len=1280,
    max_num_seqs=4,
    max_num_batched_tokens=300,
    compilation_config={
        "decode_cudagraph_capture_request_sizes": [2, 4],
        "prefill_cudagraph_capture_token_sizes": [48],
    },
)
WITH_MEDIA = OPTIONS | dict(
    language_model_only=False,
    limit_mm_per_prompt=minimax_m3.SMALL_DUMMIES,
    jit_monitor_mode="error",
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
    with Engine(folder, speculative_config=OWN_DRAFT, **WITH_MEDIA) as engine:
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


def scenes_for(checkpoints, folder):
    scene = functools.partial(Scene, checkpoints, folder)
    pictures = [picture(168, 252), picture(224, 168, seed=1)]
    # The clip's five pairs of frames attend to each other by four, and a chunk ends among them.
    return [
        scene(f"{IMAGE}The smallest picture.", [picture(168, 168)]),
        scene(f"A{IMAGE}b{VIDEO}c{IMAGE}?", pictures, [clip(10, 168, 196)]),
    ]


def test_images_and_video(checkpoints, folder, engine, draft):
    engine.drafts()
    assert_sees(engine, scenes_for(checkpoints, folder), draft, tokens=4)
    if EXACT:
        unseen = Scene(checkpoints, folder, IMAGE, [picture(168, 168, seed=9)])
        layers = minimax_m3.VISION["num_hidden_layers"]
        assert engine.call(waits_in_embedding, unseen.request) == (0, layers)
        engine.drafts()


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


@pytest.mark.nightly
def test_the_published_sixteen_blocks_without_a_draft(checkpoints):
    folder = minimax_m3.write(checkpoints, blocks=16, dense_layers=0)
    prompts = alike_prompts([4300, 2040, 3])
    options = OPTIONS | dict(max_model_len=4480, max_num_batched_tokens=4200)
    with Engine(folder, **options) as engine:
        engine.on_workers(probe.poison_cache)
        answers = engine.tokens(prompts, greedy(12))
        if EXACT:
            assert engine.call(measure, 3)["blocking_reads"] == 0
    assert_greedy(checkpoints.models[folder], prompts, answers, EXACT)


@pytest.mark.nightly
@pytest.mark.parametrize(
    ("kind", "speculation", "options"),
    [
        ("dspark", dict(enable_adaptive_verification=True), {}),
        ("eagle3", {}, dict(compilation_config={"cudagraph_mode": "FULL"})),
    ],
    ids=["Qwen3's DSpark, adaptive", "EAGLE3, prompts in whole graphs"],
)
def test_other_drafts_in_graphs_for_any_batch(
    checkpoints, folder, model, kind, speculation, options
):
    speculation = checkpoints.speculation(kind, folder, **speculation)
    with Engine(folder, speculative_config=speculation, **OPTIONS | options) as engine:
        engine.watch()
        assert_right(engine, model, checkpoints.models[speculation["model"]], PROMPTS[1:], 10)


@pytest.mark.nightly
@pytest.mark.parametrize(
    "options",
    [
        dict(tensor_parallel_size=2, data_parallel_size=2, enable_expert_parallel=True),
        dict(tensor_parallel_size=2, pipeline_parallel_size=2),
        dict(tensor_parallel_size=4, enforce_eager=True, disable_hybrid_kv_cache_manager=True),
    ],
    ids=["tp2 dp2 ep", "tp2 pp2", "tp4 eager, each head on two ranks"],
)
def test_ranks_whose_heads_pick_their_own_blocks(checkpoints, options):
    folder = minimax_m3.write(checkpoints, dense_layers=0, num_key_value_heads=2)
    model, draft = checkpoints.models[folder], checkpoints.models[folder, "dspark"].logits
    with Engine(folder, speculative_config=OWN_DRAFT, **OPTIONS | options) as engine:
        engine.watch()
        # With two replicas, one idles, and then decodes while the other takes a prompt.
        assert_right(engine, model, draft, alike_prompts([760, 6]), 8, ranks=[1, 1])
        assert_right(engine, model, draft, alike_prompts([4, 520], seed=1), 8, ranks=[0, 1])


@pytest.mark.nightly
@pytest.mark.parametrize(
    "options",
    [dict(pipeline_parallel_size=2), dict(mm_encoder_tp_mode="data")],
    ids=["heads, in two stages", "pictures"],
)
def test_ranks_share_the_tower(checkpoints, folder, draft, options):
    options = WITH_MEDIA | options | dict(tensor_parallel_size=2, enforce_eager=True)
    with Engine(folder, speculative_config=OWN_DRAFT, **options) as engine:
        engine.watch()
        assert_sees(engine, scenes_for(checkpoints, folder), draft, tokens=4)


@pytest.mark.nightly
def test_soak_with_preemption(checkpoints):
    """A row keeps two blocks here, and the requests have up to six."""
    folder = minimax_m3.write(checkpoints, blocks=2)
    model, draft = checkpoints.models[folder], checkpoints.models[folder, "dspark"].logits
    options = OPTIONS | dict(max_model_len=768, num_gpu_blocks_override=10)
    usage, ended = [], 0
    with Engine(folder, speculative_config=OWN_DRAFT, **options) as engine:
        engine.watch()
        for seed in range(4):
            lengths = [1, 30, 120, 250, 380, 630]
            finished, aborted, survivors = engine.call(churn, seed, 40, lengths)
            ended += finished + aborted
            assert_greedy(model, *zip(*survivors, strict=True), EXACT)
            drafts = dict([*engine.drafts().items()][::20])
            assert worst_draft_error(draft, model, drafts) < tolerance(EXACT)
            usage += engine.on_workers(memory)
        assert ended == 160 and engine.counter("vllm:num_preemptions") > 0
    assert usage[-1][0] - usage[1][0] < 1 << 20


@pytest.mark.nightly
@pytest.mark.parametrize(
    ("format", "options"),
    [
        ("bf16", OPTIONS),
        ("W8A8", WITH_MEDIA),
        ("W4A8", OPTIONS | dict(hf_overrides={"architectures": ["MiniMaxM3SparseForCausalLM"]})),
        ("MXFP8 and NVFP4", WITH_MEDIA),
    ],
    ids=["bf16", "W8A8", "W4A8, as the text model", "MXFP8 and NVFP4"],
)
def test_the_published_formats(checkpoints, tmp_path, format, options):
    """Every expert is chosen: one that flips in a prompt would mar all of that request's drafts."""
    source = minimax_m3.write(checkpoints, dense_layers=0, num_experts_per_tok=8)
    draft = checkpoints.models[source, "dspark"]
    if format == "bf16":
        target, reference = source, noise.with_draft(checkpoints.models[source], draft)
        judge = noise.Judge(reference, torch.bfloat16)
    elif format == "MXFP8 and NVFP4":
        target, reference = minimax_m3.write_release(
            checkpoints, source, tmp_path / "release", minimax_m3.MXFP8_AND_NVFP4
        )
        judge = releases.Judge(reference)
    else:
        recipe = getattr(minimax_m3, format)
        target = quantised.modelslim(checkpoints, source, recipe, dtype=torch.bfloat16)
        shutil.copytree(f"{source}/dspark", f"{target}/dspark", dirs_exist_ok=True)
        judge = noise.Judge(noise.with_draft(checkpoints.models[target], draft), torch.bfloat16)
    prompts = random_prompts([530, 400, 340, 200, 30, 7])
    with Engine(target, dtype="bfloat16", speculative_config=OWN_DRAFT, **options) as engine:
        engine.watch()
        answers, drafts = engine.tokens(prompts, greedy(20)), engine.drafts()
    assert judge.logprob_excess(prompts, answers) < MOST_EXCESS
    # So would a block that flips, in either run. Drafts are judged where every block is kept.
    unchosen = {context: draft for context, draft in drafts.items() if len(context) <= 3 * 128}
    assert judge.draft_excess(unchosen) < MOST_EXCESS


@pytest.mark.nightly
def test_a_rotation_changes_no_draft(checkpoints, folder, draft):
    target = minimax_m3.write_rotated(checkpoints, folder)
    with Engine(target, speculative_config=OWN_DRAFT, enforce_eager=True, **WITH_MEDIA) as engine:
        engine.watch()
        scene = scenes_for(checkpoints, target)[0]
        assert_sees(engine, [scene], tokens=8)
        assert worst_draft_error(draft, scene, engine.drafts()) < 2 * tolerance(EXACT)


def tower_bytes(worker, side=48):
    """What a picture takes, and what the plan says of it. Attention's workspace is apart."""
    from vllm_ascend.attention.dense.limits import WORKSPACE_BYTES
    from vllm_ascend.models.towers import tower_of

    gc.collect()
    torch.npu.reset_peak_memory_stats()
    before = torch.npu.memory_allocated()
    pixels = torch.zeros(side**2, 1176, dtype=torch.bfloat16, device="npu")
    grid = torch.tensor([[1, side, side]])
    with torch.inference_mode():
        worker.model_runner.model.embed_multimodal(pixel_values=pixels, image_grid_thw=grid)
    planned = tower_of(worker.model_config).peak_bytes(side**2 // 4, tp_size=1)
    print(torch.npu.max_memory_allocated() - before, planned, WORKSPACE_BYTES)
    return torch.npu.max_memory_allocated() - before, planned


@pytest.mark.nightly
def test_the_plan_counts_the_tower(tmp_path):
    """Two blocks of the published tower."""
    vision = minimax_m3.PUBLISHED_VISION | dict(num_hidden_layers=2)
    folder = minimax_m3.write_config(tmp_path, vision=vision)
    minimax_m3.save_processor(folder)
    options = WITH_MEDIA | dict(dtype="bfloat16", load_format="dummy", enforce_eager=True)
    with Engine(folder, **options) as engine:
        ((taken, planned),) = engine.on_workers(tower_bytes)
    assert 0.95 < planned / taken < 1.25


@pytest.mark.nightly
def test_the_api_takes_media_with_the_tutorials_flags(checkpoints, folder):
    shown, (frames, facts) = picture(168, 224), clip(4, 168, 168)
    sampled = frames[[0, 2, 3]], facts | dict(frames_indices=[0, 2, 3])  # One each second.
    scene = Scene(checkpoints, folder, f"user: {IMAGE}{VIDEO}Why?assistant:", [shown], [sampled])
    good = [part("image/png", png(shown)), part("video/avi", lossless_video(frames))]
    bad = {
        "cannot identify image file": [part("image/png", b"no picture")],
        "aspect ratio": [part("image/png", png(picture(1, 300)))],
    }
    flags = ["--max-model-len", "512", "--max-num-seqs", "2", "--enforce-eager"]
    flags += ["--limit-mm-per-prompt", json.dumps(minimax_m3.SMALL_DUMMIES)]
    flags += ["--disable-hybrid-kv-cache-manager", "--speculative-config", '{"method": "dspark"}']
    with serve(folder, *flags) as server:
        for cause, parts in bad.items():
            with pytest.raises(httpx.HTTPStatusError, match="400 Bad Request") as refusal:
                server.ask(parts, 4)
            assert cause in refusal.value.response.json()["error"]["message"]
        answer = answer_in(server.ask([*good, {"type": "text", "text": "Why?"}], 12))
    assert_greedy(scene, [scene.prompt], [answer], exact=False)


@pytest.mark.nightly
def test_plan_foresees_the_engines_memory(folder):
    speculation = dict(method="dspark")
    deployment = Deployment(folder, gib=2, speculative_config=speculation, **OPTIONS)
    test_planned_memory.assert_as_the_manual_says(test_planned_memory.compare(deployment))
