"""A real model, quantised by ModelSlim, beside the embedded draft. docs/testing.md has the
figures that this prints."""

import json
import math
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer
from vllm import SamplingParams

from tests.support.checkpoints import SMOL
from tests.support.engine import Engine, greedy
from tests.support.quantised import DESCRIPTION
from tools.fit_draft.answers import ANSWER_TOKENS
from tools.fit_draft.prompts import HELD_OUT
from tools.quantise import modelslim
from vllm_ascend.cli import demo

pytestmark = [pytest.mark.nightly, pytest.mark.timeout(3600)]
DYNAMIC = modelslim.linear("per_token", "*_proj")
OPTIONS = dict(dtype="bfloat16", kv_cache_memory_bytes=1 << 28, max_num_batched_tokens=256)
OPTIONS |= dict(max_num_seqs=16, enforce_eager=True, skip_tokenizer_init=True)


def untied(folder):
    """ModelSlim would rotate a tied matrix twice."""
    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.bfloat16)
    model.config.tie_word_embeddings = False
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    model.save_pretrained(folder)
    older = {"rope_theta": model.config.rope_parameters["rope_theta"], "torch_dtype": "bfloat16"}
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | older))
    return folder


def serving(model):
    return Engine(str(model), speculative_config=demo.speculation("dflash"), **OPTIONS)


def perplexity(engine, passages):
    outputs = engine.generate(passages, greedy(1, prompt_logprobs=0))
    scores = [
        step[token].logprob
        for output in outputs
        for token, step in zip(output.prompt_token_ids[1:], output.prompt_logprobs[1:], strict=True)
    ]
    return math.exp(-sum(scores) / len(scores))


def acceptance(engine, prompts, label):
    names = "vllm:spec_decode_num_accepted_tokens", "vllm:spec_decode_num_drafts"
    before = [*map(engine.counter, names)]
    engine.generate(
        prompts, SamplingParams(temperature=0, max_tokens=ANSWER_TOKENS, stop_token_ids=[2])
    )
    accepted, drafts = (engine.counter(name) - n for name, n in zip(names, before, strict=True))
    print(f"Figure: {label}: acceptance length {1 + accepted / drafts:.3f} over {drafts} drafts")
    return 1 + accepted / drafts


def forgetting_the_norm(rotation):
    """As beside a model whose head was not tied, which leaves the norm's weight unknown."""

    @torch.inference_mode()
    def set_matrix(worker):
        scorer = worker.model_runner.get_draft_model().logits_processor
        scorer._apply_head.args[-1].copy_(rotation)

    return set_matrix


def test_perplexity_and_acceptance(tmp_path):
    source, plain, rotated = untied(tmp_path / "source"), tmp_path / "plain", tmp_path / "rotated"
    modelslim.quantise(source, plain, [DYNAMIC], [[1, 2]])
    modelslim.quantise(source, rotated, [{"type": "quarot", "block_size": 64}, DYNAMIC], [[1, 2]])
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    chats = [[{"role": "user", "content": prompt}] for prompt in HELD_OUT]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    # Passages of Wikipedia, in the order of the sample of BoolQ that ModelSlim ships.
    lines = (modelslim.FOLDER / "msmodelslim/lab_calib/boolq.jsonl").read_text().splitlines()[:16]
    passages = tokenizer([json.loads(line)["inputs_pretokenized"] for line in lines])["input_ids"]

    scores, lengths = {}, {}
    for name, model in {"bf16": SMOL, "W8A8": plain, "rotated": rotated}.items():
        with serving(model) as engine:
            scores[name], lengths[name] = (
                perplexity(engine, passages),
                acceptance(engine, prompts, name),
            )
            print(
                f"Figure: {name}: perplexity {scores[name]:.2f}, {sum(map(len, passages))} tokens"
            )
            if name == "rotated":
                turn = load_file(rotated / "optional/quarot.safetensors")["global_rotation"]
                engine.on_workers(forgetting_the_norm(turn))
                lengths["no norm"] = acceptance(engine, prompts, "no norm")
    silent = shutil.copytree(rotated, tmp_path / "unadapted") / DESCRIPTION
    silent.write_text(json.dumps(json.loads(silent.read_text()) | {"optional": {}}))
    with serving(silent.parent) as engine:
        lengths["unadapted"] = acceptance(engine, prompts, "unadapted")

    assert max(scores["W8A8"], scores["rotated"]) < 1.2 * scores["bf16"]
    assert lengths["W8A8"] > 0.95 * lengths["bf16"]
    assert lengths["rotated"] == pytest.approx(lengths["W8A8"], rel=0.03)
    assert lengths["unadapted"] < 1.05 < lengths["no norm"] < lengths["rotated"]
