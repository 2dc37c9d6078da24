"""Tiny embedding models, rerankers and classifiers in their published forms, and their judges."""

import json
import shutil

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from transformers import AutoModelForSequenceClassification

from tests.support.checkpoints import EOS, SHAPE, byte_tokenizer, randomize
from tests.support.engine import EXACT
from tests.support.quantised import new_folder

NO, YES = "n", "y"
TOLERANCE = 1e-4 if EXACT else 0.05


def reranker_overrides(architecture="Qwen3ForSequenceClassification"):
    """As vLLM documents them for Qwen3-Reranker, with tokens of the tests' vocabulary."""
    return dict(
        architectures=[architecture],
        classifier_from_token=[NO, YES],
        is_original_qwen3_reranker=True,
    )


def copy_of(checkpoints, source):
    folder = new_folder(checkpoints, source)
    shutil.copytree(source, folder, dirs_exist_ok=True)
    checkpoints.models[str(folder)] = checkpoints.models[source]
    return folder


def _write_json(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content))


def embedder(checkpoints, source, mode="lasttoken", dense=None):
    """As Qwen3-Embedding is: config.json names the causal model, and the weights are the bare
    decoder's, beside sentence-transformers' files. `dense` is a linear layer after the pooling."""
    folder = copy_of(checkpoints, source)
    save_file(checkpoints.models[source].model.state_dict(), folder / "model.safetensors")
    kinds = ["Transformer", "Pooling", *(["Dense"] if dense else []), "Normalize"]
    modules = [
        dict(idx=i, name=str(i), path=f"{i}_{kind}", type=f"sentence_transformers.models.{kind}")
        for i, kind in enumerate(kinds)
    ]
    modules[0]["path"] = ""
    _write_json(folder / "modules.json", modules)
    modes = ("cls_token", "mean_tokens", "max_tokens", "lasttoken")
    pooling = {f"pooling_mode_{each}": each == mode for each in modes}
    pooling |= dict(word_embedding_dimension=SHAPE["hidden_size"], include_prompt=True)
    _write_json(folder / "1_Pooling/config.json", pooling)
    if dense:
        sizes = dict(in_features=dense.in_features, out_features=dense.out_features, bias=True)
        identity = dict(activation_function="torch.nn.modules.linear.Identity")
        _write_json(folder / "2_Dense/config.json", sizes | identity)
        save_file(dense.state_dict(prefix="linear."), folder / "2_Dense/model.safetensors")
    return str(folder)


def classifier(checkpoints, source, num_labels):
    folder = str(new_folder(checkpoints, source))
    model = AutoModelForSequenceClassification.from_pretrained(
        source, num_labels=num_labels, pad_token_id=EOS
    )
    randomize(model, seed=7).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    checkpoints.models[folder] = model
    return folder


@torch.no_grad()
def last_states(model, prompt):
    """What transformers gives its output head, for each token."""
    seen = []
    with model.lm_head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
        model(torch.tensor([prompt]))
    return seen[0][0]


def embeddings(model, prompts):
    return F.normalize(torch.stack([last_states(model, prompt)[-1] for prompt in prompts]), dim=-1)


@torch.no_grad()
def relevance(model, prompt):
    """As Qwen3-Reranker's authors compute it, from the causal model's logits."""
    logits = model(torch.tensor([prompt])).logits[0, -1]
    return logits[byte_tokenizer().convert_tokens_to_ids([NO, YES])].softmax(-1)[1:]


def pooled(engine, task, prompts):
    """A prompt is a list of token ids, or any that vLLM takes."""
    prompts = [{"prompt_token_ids": p} if isinstance(p, list) else p for p in prompts]
    outputs = engine.call(lambda llm: llm.encode(prompts, pooling_task=task, use_tqdm=False))
    return [output.outputs.data for output in outputs]


def assert_equal(results, expected, tolerance=TOLERANCE):
    for result, wanted in zip(results, expected, strict=True):
        torch.testing.assert_close(torch.as_tensor(result), wanted, atol=tolerance, rtol=0)
