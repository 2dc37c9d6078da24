"""A real model in block FP8. docs/testing.md has the figures that this prints."""

import math
from pydoc_data.topics import topics

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.e2e.test_quantised_smollm2 import OPTIONS, perplexity
from tests.support import quantised, releases
from tests.support.checkpoints import SMOL
from tests.support.engine import Engine
from vllm_ascend.quantization.converted import round_to_int8

pytestmark = [pytest.mark.nightly, pytest.mark.timeout(3600)]


@torch.no_grad()
def reference_perplexity(model, passages):
    total = 0
    for passage in passages:
        tokens = torch.tensor([passage])
        total += model(tokens, labels=tokens).loss.item() * (len(passage) - 1)
    return math.exp(total / sum(len(passage) - 1 for passage in passages))


def as_an_expert(layer):
    codes = torch.empty_like(layer.weight, dtype=torch.int8)
    scales = torch.empty(len(codes), 1)
    round_to_int8(layer.weight.data, codes, scales)
    layer.weight.data = codes * scales


def test_perplexity(tmp_path):
    original = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.bfloat16)
    original.save_pretrained(tmp_path / "source")
    release = releases.write(tmp_path / "source", tmp_path / "release", releases.FP8, uneven=False)
    # The beginnings of the first topics of Python's language reference.
    texts = [" ".join(topics[name].split()) for name in sorted(topics)[:16]]
    passages = AutoTokenizer.from_pretrained(SMOL)(texts, truncation=True, max_length=160).input_ids

    with Engine(release.folder, **OPTIONS) as engine:
        scores = {"served": perplexity(engine, passages)}
    model = AutoModelForCausalLM.from_pretrained(release.dequantised, dtype=torch.float32)
    scores["dequantised"] = reference_perplexity(model, passages)
    # SmolLM2 has no experts, so the engine has rounded nothing to int8. Its MLPs stand in for them.
    layers = [layer for name, layer in model.named_modules() if ".mlp." in name and "proj" in name]
    for layer in layers:
        as_an_expert(layer)
    scores["int8 weights"] = reference_perplexity(model, passages)
    for layer in layers:
        layer.register_forward_pre_hook(lambda _, inputs: quantised.fake_rows(inputs[0]))
    scores["int8 weights and inputs"] = reference_perplexity(model, passages)

    for name, score in scores.items():
        print(f"Figure: {name}: perplexity {score:.3f}, {sum(map(len, passages))} tokens")
    assert scores["served"] == pytest.approx(scores["dequantised"], rel=0.01)
    assert scores["int8 weights"] == pytest.approx(scores["dequantised"], rel=0.01)
    # Rounding the inputs too misses that 1% by a little, as docs/testing.md states.
    assert scores["int8 weights and inputs"] == pytest.approx(scores["dequantised"], rel=0.015)
