"""Judges a 16-bit engine and its draft by what 16 bits do to their references.

One rounding can move an int8 code, and that an expert or an indexer's choice. So no fixed bound
suits such an engine, and its worst error says little. Instead the reference runs twice on the
engine's own text: in fp32, and with its weights and every layer's result rounded. The engine rounds
about as often, in other places, so its errors should be about as large.
"""

import copy

import numpy as np
import torch

from tests.support import indexers, quantised

# Twice the error is one bit of precision less.
MOST_EXCESS = 2
QUANTILES = (0.5, 0.75)


def with_draft(target, draft):
    """A copy of a target's reference that holds its draft's, so that rounding reaches both.

    `draft` is a module with a method `logits(target, context, drafted)`.
    """
    both, draft = copy.deepcopy((target, draft))
    both.draft = draft
    return both


def write_w8a8(checkpoints, source, draft, recipe, dtype):
    """Returns a folder, whose reference and its `draft` round to int8 where the recipe says."""
    target = checkpoints.models[source]
    checkpoints.models[source] = with_draft(target, draft)
    try:
        return quantised.modelslim(checkpoints, source, recipe, dtype=dtype)
    finally:
        checkpoints.models[source] = target


def _rounding_to(dtype, reference):
    def rounded(value):
        if isinstance(value, tuple):
            return tuple(map(rounded, value))
        if torch.is_tensor(value) and value.is_floating_point():
            return value.to(dtype).float()
        return value

    twin = copy.deepcopy(reference)
    for weight in twin.parameters():
        weight.data = rounded(weight.data)
    for module in twin.modules():
        module.register_forward_hook(lambda _module, _inputs, result: rounded(result))
    return twin


class Judge:
    """`reference` comes from `with_draft` or `write_w8a8`, and `dtype` is the engine's.

    Each method returns the engine's error over the reference's own. Where it has several such
    ratios, for quantiles, depths or layers, it returns the largest.
    """

    def __init__(self, reference, dtype, in_scene=lambda model: model):
        self._models = in_scene(reference), in_scene(_rounding_to(dtype, reference))

    @torch.no_grad()
    def logprob_excess(self, prompts, answers):
        """A token's error is the worst among its likeliest log-probabilities."""
        ours, own = [], []
        for prompt, answer in zip(prompts, answers, strict=True):
            text = torch.tensor([prompt + answer[:-1]])
            exact, rounded = (
                model(text).logits[0, len(prompt) - 1 :].log_softmax(-1) for model in self._models
            )
            for exact_row, rounded_row, top in zip(exact, rounded, answer.logprobs, strict=True):
                tokens = list(top)
                served = torch.tensor(list(top.values()))
                ours.append((served - exact_row[tokens]).abs().max().item())
                own.append((rounded_row - exact_row)[tokens].abs().max().item())
        return _excess("Errors of log-probabilities", _quantiles(ours), _quantiles(own))

    @torch.no_grad()
    def draft_excess(self, drafts):
        """A row's error is the mean over its logits. Each depth in the block is judged apart."""
        ours, own = [], []
        for context, (tokens, logits) in drafts.items():
            exact, rounded = (
                model.draft.logits(model, list(context), tokens) for model in self._models
            )
            ours.append((torch.tensor(logits) - exact).abs().mean(-1).tolist())
            own.append((rounded - exact).abs().mean(-1).tolist())
        return _excess("Errors of draft logits, by depth", _quantiles(ours), _quantiles(own))

    @torch.no_grad()
    def choice_excess(self, choices):
        """For `indexers.choices_in_prefill`. An indexer's error is its share of wrong keys.

        Log-probabilities say little here: in a random model one swapped key moves them far, so
        their noise hides an indexer that swaps several times too many.
        """
        ours, own = [], []
        for context, served in choices.items():
            exact, rounded = (indexers.choices_of(model, list(context)) for model in self._models)
            ours.append(indexers.wrong_shares(served, exact))
            own.append(indexers.wrong_shares(rounded, exact))
        return _excess("Shares of wrong keys, by indexer", np.mean(ours, 0), np.mean(own, 0))


def _quantiles(errors):
    assert len(errors) > 0 and np.isfinite(errors).all()
    return np.quantile(errors, QUANTILES, axis=0)


def _excess(subject, ours, own):
    excess = (ours / own).max()
    print(f"{subject}: {excess:.2f}, from {ours.round(4).tolist()} over {own.round(4).tolist()}")
    return excess
