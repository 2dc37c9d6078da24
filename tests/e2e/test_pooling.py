"""Embeddings, scores and classes from decoders, against transformers'."""

import copy
import functools

import httpx
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from tests.e2e.test_planned_memory import assert_as_the_manual_says, compare
from tests.support import deepseek_v4, hybrids, inkling, latent, media, probe, quantised
from tests.support.checkpoints import SHAPE, byte_tokenizer, randomize
from tests.support.engine import Engine
from tests.support.planning import Deployment, flags_of
from tests.support.pooling import (
    assert_equal,
    classifier,
    copy_of,
    embedder,
    embeddings,
    last_states,
    pooled,
    relevance,
    reranker_overrides,
)
from tests.support.reference import random_prompts
from tools.server import serve

NIGHTLY = pytest.mark.nightly
# One token, prompts that share a step, and two that take several, one of them past two blocks.
PROMPTS = random_prompts([5, 40, 1, 130, 17, 270])
CHUNKED = dict(max_num_batched_tokens=64)


def test_embeddings_in_chunks_and_graphs_and_from_the_cache(checkpoints):
    source = checkpoints.target("qwen3")
    forked = PROMPTS[-1][:256] + PROMPTS[1]
    with Engine(embedder(checkpoints, source), **CHUNKED) as engine:
        engine.on_workers(probe.poison_cache)
        engine.on_workers(probe.watch_dispatch)
        cold = pooled(engine, "embed", PROMPTS)
        (steps,) = engine.on_workers(probe.take_steps)
        warm = pooled(engine, "embed", [forked, PROMPTS[-1]])
        assert engine.counter("vllm:prefix_cache_hits") == 2 * 256
        (graphs,) = engine.on_workers(probe.captured_and_planned)
    expected = embeddings(checkpoints.models[source], [*PROMPTS, forked, PROMPTS[-1]])
    assert_equal(cold + warm, expected)
    assert {mode for mode, *_ in steps} == {"PIECEWISE"} and probe.pads_a_prompt_in_pieces(steps)
    assert graphs[0] == graphs[1]


@pytest.mark.parametrize("tied", [True, pytest.param(False, marks=NIGHTLY)])
def test_the_original_reranker(checkpoints, tied):
    source = checkpoints.target("qwen3", tie_word_embeddings=tied)
    options = dict(runner="pooling", hf_overrides=reranker_overrides(), enforce_eager=True)
    with Engine(source, **options, **CHUNKED) as engine:
        scores = pooled(engine, "classify", PROMPTS)
    expected = [relevance(checkpoints.models[source], prompt) for prompt in PROMPTS]
    assert torch.cat(expected).std() > 0.01
    assert_equal(scores, expected)


@NIGHTLY
@pytest.mark.parametrize(
    ("kind", "num_labels", "options"),
    [
        ("qwen3", 1, dict(tensor_parallel_size=2)),
        ("qwen2", 3, dict(pipeline_parallel_size=2)),
        ("qwen3_moe", 3, {}),
    ],
)
def test_sequence_classifiers(checkpoints, kind, num_labels, options):
    folder = classifier(checkpoints, checkpoints.target(kind), num_labels)
    with Engine(folder, **options, **CHUNKED) as engine:
        results = pooled(engine, "classify", PROMPTS)
    logits = torch.cat([checkpoints.models[folder](torch.tensor([p])).logits for p in PROMPTS])
    assert_equal(results, logits.sigmoid() if num_labels == 1 else logits.softmax(-1))


@NIGHTLY
def test_a_mean_and_a_dense_module(checkpoints):
    source = checkpoints.target("qwen3")
    dense = randomize(torch.nn.Linear(SHAPE["hidden_size"], 48), seed=8)
    with Engine(embedder(checkpoints, source, "mean_tokens", dense), enforce_eager=True) as engine:
        results = pooled(engine, "embed", PROMPTS)
    means = [last_states(checkpoints.models[source], prompt).mean(0) for prompt in PROMPTS]
    assert_equal(results, F.normalize(dense(torch.stack(means)), dim=-1))


@NIGHTLY
def test_an_embedding_for_each_token_outlives_the_graphs_buffers(checkpoints):
    source = checkpoints.target("qwen3")
    options = dict(runner="pooling", pooler_config=dict(task="token_embed"))
    with Engine(source, **options, **CHUNKED) as engine:
        results = pooled(engine, "token_embed", PROMPTS)
    states = [last_states(checkpoints.models[source], prompt) for prompt in PROMPTS]
    assert_equal(results, [F.normalize(each, dim=-1) for each in states])


@NIGHTLY
@pytest.mark.parametrize(
    "write",
    [
        hybrids.write,
        functools.partial(latent.write, case="v3"),
        functools.partial(latent.write, case="glm-5"),
        deepseek_v4.write,
        inkling.write,
    ],
    ids=["hybrid", "latent", "sparse", "deepseek-v4", "inkling"],
)
def test_each_kind_of_attention(checkpoints, write):
    folder = write(checkpoints)
    options = dict(runner="pooling", language_model_only=True, enforce_eager=True)
    with Engine(folder, **options, **CHUNKED) as engine:
        results = pooled(engine, "embed", PROMPTS[:4])
    assert_equal(results, embeddings(checkpoints.models[folder], PROMPTS[:4]))


@NIGHTLY
def test_w8a8(checkpoints):
    source = checkpoints.target("qwen3")
    folder = quantised.modelslim(checkpoints, source)
    with Engine(folder, runner="pooling", dtype="float16", **CHUNKED) as engine:
        results = torch.stack(pooled(engine, "embed", PROMPTS))
    expected = embeddings(checkpoints.models[folder], PROMPTS)
    rounding = (embeddings(checkpoints.models[source], PROMPTS) - expected).norm(dim=-1)
    assert (results - expected).norm(dim=-1).mean() < rounding.mean()


@NIGHTLY
@pytest.mark.parametrize("task", ["embed", "classify"])
def test_qwen3_vl_with_pictures(checkpoints, task):
    folder = media.write(checkpoints)
    scenes = [
        media.Scene(checkpoints, folder, f"a {media.IMAGE} b", [media.picture(80, 96)]),
        media.Scene(checkpoints, folder, "only words"),
    ]
    overrides = reranker_overrides("Qwen3VLForSequenceClassification") if task == "classify" else {}
    with Engine(folder, runner="pooling", hf_overrides=overrides, **CHUNKED) as engine:
        results = pooled(engine, task, [scene.request for scene in scenes])
    if task == "embed":
        assert_equal(results, [embeddings(scene, [scene.prompt])[0] for scene in scenes])
    else:
        assert_equal(results, [relevance(scene, scene.prompt) for scene in scenes])


@NIGHTLY
def test_a_score_is_never_made_of_unwritten_memory(checkpoints):
    folder = copy_of(checkpoints, checkpoints.target("qwen3"))
    weights = load_file(folder / "model.safetensors")
    del weights["lm_head.weight"]
    save_file(weights, folder / "model.safetensors")
    with pytest.raises(RuntimeError, match="It lacks lm_head.weight"):
        Engine(str(folder), runner="pooling", hf_overrides=reranker_overrides())
    with pytest.raises(RuntimeError, match="It lacks score.weight"):
        Engine(checkpoints.target("qwen3"), convert="classify")


@NIGHTLY
@pytest.mark.parametrize(
    ("intermediate_size", "options"),
    [(128, {}), (768, {}), (128, dict(hf_overrides=reranker_overrides(), enforce_eager=True))],
)
def test_the_plan_counts_what_an_engine_takes(checkpoints, intermediate_size, options):
    # A real vocabulary, so that a head or a sampler that was wrongly counted would show.
    source = checkpoints.target(
        "qwen3", vocab_size=151936, max_position_embeddings=512, intermediate_size=intermediate_size
    )
    ratios = compare(Deployment(source, runner="pooling", **options))
    # The manual's bounds for graphs allow for attention's workspace, which pieces do not hold.
    assert ratios.pop("graphs", 1) == pytest.approx(1, abs=0.1)
    assert_as_the_manual_says(ratios)


def assert_as_close_as_bf16(results, reference, model):
    """The error may be twice that of transformers' own bf16."""
    expected = reference(model)
    own_error = (reference(copy.deepcopy(model).bfloat16()).float() - expected).abs().max()
    assert_equal(results, expected, 2 * own_error.item())
    assert not torch.equal(results, results.bfloat16().float())  # The head is in fp32.


def post(server, path, **body):
    return httpx.post(server.url + path, json=body, timeout=300).raise_for_status().json()


SERVER = dict(dtype="bfloat16", max_model_len=512, kv_cache_memory_bytes=64 << 20, **CHUNKED)
TEXTS = ["Paris is in France.", "Gravity " * 20, "?"]


@NIGHTLY
def test_a_server_of_embeddings(checkpoints):
    source = checkpoints.target("qwen3")
    flags = flags_of(SERVER | dict(hf_overrides=dict(is_matryoshka=True)))
    with serve(embedder(checkpoints, source), *flags) as server:
        whole = post(server, "/v1/embeddings", input=TEXTS)["data"]
        (short,) = post(server, "/v1/embeddings", input=TEXTS[0], dimensions=32)["data"]
        too_long = httpx.post(f"{server.url}/v1/embeddings", json=dict(input="a" * 600))
        (score,) = post(server, "/score", queries=TEXTS[0], documents=TEXTS[1])["data"]
        assert server.metrics()["vllm:ascend_steps_total"] > 0
        assert "PIECEWISE graphs for prompt steps up to 64 rows" in server.log
    results = torch.tensor([item["embedding"] for item in whole])
    prompts = byte_tokenizer()(TEXTS).input_ids
    reference = functools.partial(embeddings, prompts=prompts)
    assert_as_close_as_bf16(results, reference, checkpoints.models[source])
    assert_equal([short["embedding"]], [F.normalize(results[0, :32], dim=0)], 0.01)
    assert score["score"] == pytest.approx((results[0] @ results[1]).item(), abs=0.01)
    assert too_long.status_code == 400


@NIGHTLY
def test_a_server_of_scores(checkpoints, tmp_path):
    source = checkpoints.target("qwen3", tie_word_embeddings=True)
    template = tmp_path / "reranker.jinja"
    template.write_text("Q: {{ messages[0].content }} D: {{ messages[1].content }} A:")
    options = dict(runner="pooling", hf_overrides=reranker_overrides(), chat_template=template)
    with serve(source, *flags_of(SERVER | options)) as server:
        ranked = post(server, "/rerank", query="Where?", documents=TEXTS)["results"]
    scores = {item["index"]: item["relevance_score"] for item in ranked}
    prompts = byte_tokenizer()([f"Q: Where? D: {text} A:" for text in TEXTS]).input_ids
    assert_as_close_as_bf16(
        torch.tensor([scores[index] for index in range(len(TEXTS))]),
        lambda model: torch.cat([relevance(model, prompt) for prompt in prompts]),
        checkpoints.models[source],
    )
