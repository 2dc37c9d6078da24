"""In bf16 a routed model flips experts now and then, so its worst error says little.

The quantiles of our error are held to those of transformers' own run in bf16, on the same text.
"""

import tempfile

import numpy as np
import torch

QUANTILES = (0.5, 0.75, 0.9)


def in_bf16(model):
    """Loaded as a user would, which keeps rotary tables and routing biases in fp32."""
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        return type(model).from_pretrained(folder, dtype=torch.bfloat16)


@torch.no_grad()
def error_quantiles(model, prompts, answers):
    """Ours, then transformers'. A token's error is the worst of its likeliest log-probabilities."""
    rounded = in_bf16(model)
    errors = []
    for prompt, answer in zip(prompts, answers, strict=True):
        text = torch.tensor([prompt + answer[:-1]])
        exact_rows = model(text).logits[0, len(prompt) - 1 :].float().log_softmax(-1)
        their_rows = rounded(text).logits[0, len(prompt) - 1 :].float().log_softmax(-1)
        for exact, theirs, top in zip(exact_rows, their_rows, answer.logprobs, strict=True):
            both = torch.stack([torch.tensor([*top.values()]), theirs[list(top)]])
            errors.append((both - exact[list(top)]).abs().amax(1).tolist())
    return np.quantile(errors, QUANTILES, axis=0).T


def assert_as_close_as_transformers(model, prompts, answers):
    """`model` is in fp32, and `answers` come from an engine in bf16. Give 200 tokens or more."""
    ours, theirs = error_quantiles(model, prompts, answers)
    print(f"Error at {QUANTILES}: ours {ours.round(3)}, transformers' {theirs.round(3)}")
    assert (ours <= 2 * theirs).all(), (ours, theirs)
