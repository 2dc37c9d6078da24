"""Kimi-K2.5's and K3's pictures, against transformers' tower with the same pictures in view."""

import functools
import json
from pathlib import Path

import httpx
import pytest
import torch

from tests.e2e.test_images import answer_in, assert_sees, waits_in_embedding
from tests.e2e.test_kimi_drafts import specforge_dspark
from tests.e2e.test_planned_memory import compare
from tests.support import kimi_views, latent_drafts, moonvit, probe, quantised
from tests.support.engine import EXACT, Engine, greedy
from tests.support.media import part, picture, png
from tests.support.moonvit import Scene
from tests.support.noise import MOST_EXCESS, Judge
from tests.support.planning import Deployment, run_plan
from tests.support.reference import Answer, assert_greedy
from tools.server import serve

NIGHTLY = pytest.mark.nightly
GRAPHS = {
    "decode_cudagraph_capture_request_sizes": [4],
    "prefill_cudagraph_capture_token_sizes": [144],
}
# The budget is less than the largest picture's tokens, so that chunks cut it.
START = dict(
    max_num_batched_tokens=144,
    max_num_seqs=4,
    compilation_config=GRAPHS,
    kv_cache_memory_bytes=256 << 20,
    tokenizer_mode="hf",
    jit_monitor_mode="error",
)
TP2 = dict(tensor_parallel_size=2)


def scenes_for(checkpoints, target, mixtures=False, opening=""):
    scene = functools.partial(Scene, checkpoints, target, mixtures=mixtures)
    return [
        scene("Only text."),
        # One token; the learned positions' own size; and sides that need padding.
        scene("A{}b{}c{}?", [picture(8, 8), picture(32, 32), picture(21, 99)]),
        # The cache's blocks end inside these, and only their pixels differ.
        scene(opening + "Look: {} and say.", [picture(128, 128, seed=1)]),
        scene(opening + "Look: {} and say.", [picture(128, 128, seed=2)]),
    ]


def assert_serves(engine, scenes, reference):
    *scenes, twin = scenes
    engine.watch()
    engine.on_workers(probe.watch_dispatch)
    assert_sees(engine, scenes, reference, tokens=6)
    assert probe.pads_a_prompt_in_pieces(engine.on_workers(probe.take_steps)[0])
    (again,) = assert_sees(engine, scenes[-1:], reference, tokens=4)
    (other,) = assert_sees(engine, [twin], reference, tokens=4)
    assert again.num_cached_tokens > other.num_cached_tokens == 0


@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param(TP2, marks=NIGHTLY),
        pytest.param(TP2 | dict(mm_encoder_tp_mode="data"), marks=NIGHTLY),
    ],
    ids=["one", "heads", "data"],
)
def test_k25_with_a_latent_eagle3_that_reads_the_embedding(checkpoints, options):
    target = moonvit.write(checkpoints, "k2.5")
    config, draft = latent_drafts.speculation(checkpoints, "eagle3", target, layer_ids=(-1, 0, 2))
    clip = Scene(checkpoints, target, "A clip: {}", [[picture(16, 24, seed) for seed in range(3)]])
    with Engine(target, speculative_config=config, **START, **options) as engine:
        assert_serves(engine, [clip, *scenes_for(checkpoints, target)], draft)
        if EXACT and not options:
            unseen = Scene(checkpoints, target, "{}", [picture(16, 40, seed=9)])
            layers = moonvit.K25["num_hidden_layers"]
            assert engine.call(waits_in_embedding, unseen.request) == (0, layers)


@NIGHTLY
@pytest.mark.parametrize(("is_rotated", "options"), [(False, {}), (True, TP2)])
def test_k3_with_a_dspark_that_reads_mixtures(checkpoints, tmp_path, is_rotated, options):
    """Two ranks cannot share the tower's three heads, so they share the pictures."""
    target = moonvit.write(checkpoints, "k3")
    draft = specforge_dspark(tmp_path, checkpoints.models[target])
    if is_rotated:
        target = kimi_views.rotated(checkpoints, target)
        kimi_views.add_final_norm(tmp_path, checkpoints.models[target])
    config = dict(model=str(tmp_path), draft_sample_method="probabilistic")
    opening = "Now," * 64 if options else ""  # On two ranks the draft's blocks hold 512 tokens.
    scenes = scenes_for(checkpoints, target, mixtures=True, opening=opening)
    with Engine(target, speculative_config=config, max_model_len=768, **START, **options) as engine:
        assert_serves(engine, scenes, draft)


@NIGHTLY
def test_k25_with_the_towers_mlps_in_int8_as_modelslim_saves_them(checkpoints):
    target = moonvit.write(checkpoints, "k2.5", intermediate_size=96)
    kimi_views.quantise(target, r"vision_tower.*\.fc\d", quantised.DYNAMIC)
    for name, layer in checkpoints.models[target, "tower"].named_modules():
        if ".mlp." in name and isinstance(layer, torch.nn.Linear):
            layer.weight.data = quantised.fake_rows(layer.weight.data)
            layer.register_forward_pre_hook(lambda _, inputs: quantised.fake_rows(inputs[0]))
    with Engine(target, dtype="bfloat16", enforce_eager=True, tokenizer_mode="hf") as engine:
        scenes = scenes_for(checkpoints, target)[1:3]
        outputs = engine.generate([scene.request for scene in scenes], greedy(24))
    for scene, output in zip(scenes, outputs, strict=True):
        assert output.prompt_token_ids == scene.prompt
        answer = Answer.of_output(output)
        judge = Judge(checkpoints.models[target], torch.bfloat16, scene.seen_by)
        assert judge.logprob_excess([scene.prompt], [answer]) <= MOST_EXCESS


@NIGHTLY
def test_a_rotated_k3_needs_the_matrix_that_turns_its_images(checkpoints):
    target = kimi_views.rotated(checkpoints, moonvit.write(checkpoints, "k3"))
    path = Path(target, quantised.DESCRIPTION)
    described = json.loads(path.read_text())
    del described["mm_projector.rot_proj.weight"]
    path.write_text(json.dumps(described))
    assert "Add --language-model-only" in run_plan(target, "--tokenizer-mode", "hf")


@NIGHTLY
@pytest.mark.parametrize(("family", "model_type"), [("k2.5", "kimi_k25"), ("k3", "kimi_k3")])
def test_the_plan_counts_the_tower(checkpoints, family, model_type):
    """Two blocks of the published tower, and a picture of a quarter of K2.5's largest."""
    tower = moonvit.PUBLISHED[model_type]
    target = moonvit.write(checkpoints, family, most_patches=4096, patch_size=14, **tower)
    options = dict(max_model_len=2048, max_num_batched_tokens=512, tokenizer_mode="hf")
    print(ratios := compare(Deployment(target, enforce_eager=True, **options)))
    assert ratios["models"] == pytest.approx(1, rel=0.01)
    assert 0.95 < ratios["activations"] < 1.25


@NIGHTLY
def test_the_api_takes_pictures_with_the_tutorials_flags(checkpoints):
    target, shown = moonvit.write(checkpoints, "k2.5"), picture(60, 90)
    scene = Scene(checkpoints, target, "user: {}Why?assistant:", [shown])
    good = part("image/png", png(shown))
    bad = {
        "cannot identify image file": [part("image/png", b"no picture")],
        "maximum context length": [good] * 6,
    }
    flags = ["--max-model-len", "512", "--max-num-seqs", "2", "--max-num-batched-tokens", "64"]
    flags += ["--mm-encoder-tp-mode", "data", "--mm-processor-cache-gb", "0"]
    with serve(target, *flags) as server:
        for cause, parts in bad.items():
            with pytest.raises(httpx.HTTPStatusError, match="400 Bad Request") as refusal:
                server.ask(parts, 4)
            assert cause in refusal.value.response.json()["error"]["message"]
        answer = answer_in(server.ask([good, {"type": "text", "text": "Why?"}], 12))
    assert_greedy(scene, [scene.prompt], [answer], exact=False)
