"""Images and video, against transformers with the same media in view."""

import functools

import httpx
import pytest
import torch
from PIL import Image

from tests.e2e.test_planned_memory import compare
from tests.support import hybrids, media, probe, quantised, routed
from tests.support.engine import EXACT, Engine, greedy
from tests.support.media import IMAGE, MARKERS, VIDEO, Scene, clip, part, picture, png
from tests.support.planning import Deployment
from tests.support.reference import Answer, assert_greedy, tolerance, worst_draft_error
from tools.server import serve

NIGHTLY = pytest.mark.nightly
BUDGET = 48  # Less than most of the pictures' tokens, so that chunks cut them.
START = dict(max_num_batched_tokens=BUDGET, max_num_seqs=4, jit_monitor_mode="error")


@functools.cache
def scenes_for(checkpoints, target):
    scene = functools.partial(Scene, checkpoints, target)
    return [
        scene("Only text."),
        scene(f"{IMAGE}The smallest picture.", [picture(16, 16)]),
        scene(f"A{IMAGE}b{VIDEO}c{IMAGE}?", [picture(48, 80), picture(99, 30)], [clip(6, 32, 48)]),
        # The cache's blocks end inside these, and only their pixels differ.
        scene(f"Look: {IMAGE} and say.", [picture(128, 128, seed=1)]),
        scene(f"Look: {IMAGE} and say.", [picture(128, 128, seed=2)]),
    ]


def assert_sees(engine, scenes, reference=None, exact=EXACT, tokens=10):
    """Holds the answers to transformers', and the drafts to `reference`. Returns the outputs."""
    requests, params = [scene.request for scene in scenes], greedy(tokens)
    outputs = engine.call(lambda llm: llm.generate(requests, params, use_tqdm=False))
    for scene, output in zip(scenes, outputs, strict=True):
        assert output.prompt_token_ids == scene.prompt
        assert_greedy(scene, [scene.prompt], [Answer.of_output(output)], exact)
    if reference is not None:
        drafts = engine.drafts()
        for scene in scenes:
            own = scene.drafts_among(drafts)
            assert worst_draft_error(reference, scene, own) < tolerance(exact)
    return outputs


def assert_serves(checkpoints, target, speculation, reference, **options):
    *scenes, twin = scenes_for(checkpoints, target)
    exact = EXACT and "dtype" not in options
    with Engine(target, speculative_config=speculation, **START | options) as engine:
        engine.watch()
        engine.on_workers(probe.watch_dispatch)
        assert_sees(engine, scenes, reference, exact)
        assert probe.pads_a_prompt_in_pieces(engine.on_workers(probe.take_steps)[0])
        (again,) = assert_sees(engine, scenes[-1:], reference, exact)
        (other,) = assert_sees(engine, [twin], reference, exact)
    assert again.num_cached_tokens > other.num_cached_tokens == 0


def drafted(checkpoints, kind, target, **options):
    speculation = checkpoints.speculation(kind, target, **options)
    return speculation, checkpoints.models[speculation["model"]]


def test_qwen3_vl_with_dflash(checkpoints):
    target = media.write(checkpoints)
    assert_serves(checkpoints, target, *drafted(checkpoints, "dflash", target))


def mtp_logits(mtp, scene, context, drafted):
    """A row has the target's state and positions, and the next token's embedding or patch."""
    seen = scene(torch.tensor([context])).hidden_states
    embeddings, states, steps = seen[0][:, 1:], seen[-1][:, :-1], []
    positions = scene.positions(torch.tensor([context + drafted]))
    for token in drafted:
        last = mtp.step(embeddings, states, positions[..., : states.shape[1]])
        steps.append(scene.lm_head(last)[0, 0])
        states = torch.cat([states, last], dim=1)
        embeddings = torch.cat(
            [embeddings, scene.get_input_embeddings()(torch.tensor([[token]]))], 1
        )
    return torch.stack(steps)


@pytest.mark.parametrize(
    ("kind", "draft", "options"),
    [
        ("qwen3_5", "mtp", {}),
        pytest.param("qwen3_5_moe", "mtp", dict(tensor_parallel_size=2), marks=NIGHTLY),
        pytest.param("qwen3_5", "dflash", {}, marks=NIGHTLY),
    ],
)
def test_qwen3_5(checkpoints, kind, draft, options):
    target = hybrids.write(checkpoints, kind)
    if draft == "mtp":
        speculation, text_only = routed.speculation(checkpoints, draft, target)
        reference = functools.partial(mtp_logits, text_only.__self__)
    else:  # With smaller pages than the target's, its blocks would outgrow these prompts.
        folder = checkpoints.draft(draft, target, head_dim=256)
        speculation, reference = drafted(checkpoints, draft, target, model=folder)
    # A chunk must hold a block of the cache.
    assert_serves(
        checkpoints, target, speculation, reference, max_num_batched_tokens=144, **options
    )


def waits_in_embedding(llm, request):
    """How often the host waits for the device while a prompt's first rows are embedded."""
    from tools.bench.workload import runner_of
    from vllm_ascend.sim import trace

    state, steps = runner_of(llm).model_state, []
    embed = state.prepare_inputs_embeds

    def watched(*args):
        with trace.record() as events:
            steps.append(events)
            return embed(*args)

    state.prepare_inputs_embeds = watched
    llm.generate(request, greedy(1), use_tqdm=False)
    del state.prepare_inputs_embeds
    attended = [event.name for event in steps[0]].count("fused_infer_attention_score")
    return sum(event.kind == "wait" for event in steps[0]), attended


def without_the_reset(worker):
    from vllm.model_executor.models.qwen3_vl import Qwen3VLForConditionalGeneration as Stock

    model = worker.model_runner.model
    model.embed_input_ids = functools.partial(Stock.embed_input_ids, model)


def test_a_graph_that_serves_a_pictures_last_token_leaves_nothing_behind(checkpoints):
    target = media.write(checkpoints, "qwen3_vl_moe")
    scene = Scene(checkpoints, target, "".join(MARKERS[::2]), [picture(48, 64)])
    assert len(scene.prompt) == BUDGET + 1
    with Engine(target, enable_prefix_caching=False, **START) as engine:
        engine.on_workers(probe.watch_dispatch)
        assert_sees(engine, [scene])
        assert engine.on_workers(probe.take_steps)[0][1][0] == "FULL"
        assert_sees(engine, scenes_for(checkpoints, target))
        if EXACT:
            unseen = Scene(checkpoints, target, VIDEO, videos=[clip(4, 16, 16, seed=9)])
            assert engine.call(waits_in_embedding, unseen.request) == (0, media.TOWER["depth"])
        engine.on_workers(without_the_reset)
        with pytest.raises(AssertionError):
            assert_sees(engine, [scene])


@NIGHTLY
@pytest.mark.parametrize(
    ("kind", "draft", "options"),
    [
        ("qwen3_vl_moe", "eagle3", dict(compilation_config={"cudagraph_mode": "PIECEWISE"})),
        ("qwen3_vl", "dspark", dict(tensor_parallel_size=2)),
        (
            "qwen3_vl",
            "dflash",
            dict(tensor_parallel_size=2, mm_encoder_tp_mode="data", dtype="float16"),
        ),
    ],
)
def test_other_drafts_and_settings(checkpoints, kind, draft, options):
    target = media.write(checkpoints, kind, published=True)
    assert_serves(checkpoints, target, *drafted(checkpoints, draft, target), **options)


@NIGHTLY
def test_adaptive_verification_beside_a_pictures_chunks(checkpoints):
    from tests.e2e.test_adaptive import make_rows_costly

    target = media.write(checkpoints)
    speculation, draft = drafted(checkpoints, "dspark", target, enable_adaptive_verification=True)
    env = {"VLLM_ADAPTIVE_VERIFICATION_PROFILE_CONTEXT_LEN": "16"}
    with Engine(target, env, speculative_config=speculation, dtype="bfloat16", **START) as engine:
        engine.watch()
        engine.on_workers(make_rows_costly)
        assert_sees(engine, scenes_for(checkpoints, target)[:-1], draft, exact=False, tokens=24)


@NIGHTLY
@pytest.mark.parametrize("write", [media.write, hybrids.write], ids=["Qwen3-VL", "Qwen3.5"])
def test_a_tower_in_w8a8(checkpoints, write):
    """As in ModelSlim's recipe for Qwen3.6, which leaves each block's last projection alone."""
    types = {r"visual\.blocks.*(qkv|proj|fc1)$|mlp\.\w+_proj": quantised.DYNAMIC}
    target = quantised.modelslim(checkpoints, write(checkpoints), types)
    with Engine(target, dtype="float16", **START | dict(max_num_batched_tokens=144)) as engine:
        assert_sees(engine, scenes_for(checkpoints, target), exact=False)
        kinds = engine.on_workers(
            lambda w: w.model_runner.model.visual.blocks[1].attn.qkv.weight.dtype
        )
    assert kinds == [torch.int8]


@NIGHTLY
def test_language_model_only(checkpoints):
    target = media.write(checkpoints)
    text, pictured = scenes_for(checkpoints, target)[:2]
    with Engine(target, language_model_only=True, **START) as engine:
        assert_sees(engine, [text])
        with pytest.raises(RuntimeError, match="not available for text-only models"):
            assert_sees(engine, [pictured])


@NIGHTLY
def test_the_plan_counts_the_tower(checkpoints):
    """Two blocks of the published tower, and a sixteenth of its largest picture."""
    tower = dict(hidden_size=1152, num_heads=16, intermediate_size=4304, patch_size=16, depth=2)
    target = media.write(checkpoints, most_tokens=1024, **tower)
    ratios = compare(Deployment(target, max_model_len=2048, enforce_eager=True))
    assert ratios["models"] == pytest.approx(1, rel=0.01)
    assert 0.95 < ratios["activations"] < 1.1


def answer_in(choice):
    def number(entry):
        return int(entry["token"].removeprefix("token_id:"))

    steps = choice["logprobs"]["content"]
    tops = [{number(top): top["logprob"] for top in step["top_logprobs"]} for step in steps]
    return Answer(map(number, steps), tops)


@pytest.mark.nightly
def test_the_api_takes_media_and_survives_bad_ones(checkpoints):
    target = media.write(checkpoints)
    large, (frames, _) = picture(300, 400), (video := clip(4, 32, 48))  # The first is scaled down.
    scene = Scene(checkpoints, target, f"user: {IMAGE}{VIDEO}Why?assistant:", [large], [video])
    good, moving = part("image/png", png(large)), media.lossless_video(frames)
    question = [good, part("video/x-msvideo", moving), {"type": "text", "text": "Why?"}]
    bad = {
        "cannot identify image file": [part("image/png", b"no picture")],
        "image file is truncated": [part("image/png", png(large)[:2000])],
        "aspect ratio must be smaller than 200": [part("image/png", png(picture(2, 900)))],
        "exceeds limit of": [part("image/png", png(Image.new("1", (14_000, 14_000))))],
        "exceeds model's maximum context length": [good] * 3,
        "Could not open video stream": [part("video/mp4", b"no video")],
        "Could not open video": [part("video/x-msvideo", moving[:600])],
        "must be larger than temporal": [part("video/x-msvideo", media.lossless_video(frames[:1]))],
    }
    flags = ["--max-model-len", "512", "--max-num-seqs", "2", "--max-num-batched-tokens", "256"]
    with serve(target, "--dtype", "bfloat16", *flags) as server:
        for cause, parts in bad.items():
            with pytest.raises(httpx.HTTPStatusError, match="400 Bad Request") as refusal:
                server.ask(parts, 4)
            assert cause in refusal.value.response.json()["error"]["message"]
        stray_marker = {"type": "text", "text": "<|image_pad|>"}
        assert len(answer_in(server.ask([good, stray_marker], 4))) == 4
        # The request that was too long had this picture. The second time, all media are cached.
        answers = [answer_in(server.ask(question, 12)) for _ in range(2)]
    assert_greedy(scene, [scene.prompt] * 2, answers, exact=False)


@pytest.mark.nightly
def test_a_hybrid_answers_about_a_picture_through_the_server(checkpoints):
    target, shown = hybrids.write(checkpoints), picture(64, 96)
    scene = Scene(checkpoints, target, f"user: {IMAGE}Why?assistant:", [shown])
    question = [part("image/png", png(shown)), {"type": "text", "text": "Why?"}]
    flags = ["--max-model-len", "512", "--max-num-seqs", "2", "--max-num-batched-tokens", "256"]
    with serve(target, "--dtype", "bfloat16", *flags) as server:
        answer = answer_in(server.ask(question, 12))
    assert_greedy(scene, [scene.prompt], [answer], exact=False)
