"""What implementations that we did not write say: transformers, `dflash` and `speculators`."""

import random

import torch

from tests.support.checkpoints import MASK, TARGET_LAYERS

NEAR_TIE = 0.25  # Logits. bf16 keeps 8 bits, and ours reach about 30.


def random_prompts(lengths, seed=0):
    generator = random.Random(seed)
    return [[generator.randrange(256) for _ in range(length)] for length in lengths]


@torch.no_grad()
def assert_greedy(model, prompts, answers, exact):
    """Each token must be transformers' choice after those before it, or a near-tie with it."""
    for prompt, answer in zip(prompts, answers, strict=True):
        assert answer
        logits = model(torch.tensor([prompt + answer[:-1]])).logits[0, len(prompt) - 1 :]
        if exact:
            assert answer == logits.argmax(-1).tolist()
        else:
            shortfall = logits.amax(-1) - logits[range(len(answer)), answer]
            assert shortfall.max() <= NEAR_TIE


@torch.no_grad()
def draft_logits(draft, target, context, drafted):
    """The logits of the block after `context`, whose last token is the anchor."""
    ids = torch.tensor([context])
    layers = target(ids, output_hidden_states=True).hidden_states
    features = torch.cat([layers[layer + 1] for layer in TARGET_LAYERS], dim=-1)
    if type(draft).__module__.startswith("speculators"):
        return _speculators_logits(draft, ids, features, drafted)
    block = torch.tensor([[context[-1], *[MASK] * len(drafted)]])
    hidden = draft(
        position_ids=torch.arange(len(context) + len(drafted))[None],
        noise_embedding=target.get_input_embeddings()(block),
        target_hidden=features[:, :-1],
    )
    return draft.compute_logits(hidden[0, 1:], target.lm_head)


def _speculators_logits(draft, ids, features, drafted):
    """Its only entry is the training pass, so give that one anchor to choose from."""
    length, anchored = ids.shape[1], draft.config.sample_from_anchor
    draft.block_size = len(drafted) + (not anchored)
    pad = torch.nn.functional.pad
    anchor = ids[0, -1].item()
    ids, features = pad(ids, (0, draft.block_size)), pad(features, (0, 0, 0, draft.block_size))
    only_anchor = torch.arange(ids.shape[1])[None] == length - 1
    last_hidden = features[..., : draft.hidden_size]
    with torch.compiler.set_stance("force_eager"):
        hidden, logits, *_ = draft._backbone_forward(
            features, ids, only_anchor, last_hidden, torch.zeros_like(ids), max_anchors=1
        )
    hidden, logits = hidden[:, -len(drafted) :], logits[0, -len(drafted) :]
    if getattr(draft, "markov_head", None) is not None:
        previous = torch.tensor([[anchor, *drafted[:-1]]])
        logits += draft.markov_head.block_bias(prev_token_ids=previous, hidden_states=hidden)[0]
    if not draft.use_draft_vocab:
        return logits
    full = logits.new_full((len(logits), draft.verifier_vocab_size), -torch.inf)
    full[:, torch.arange(len(draft.d2t)) + draft.d2t] = logits
    return full


def assert_same_drafts(drafts, expected, exact):
    shared = drafts.keys() & expected.keys()
    assert len(shared) > (0.9 * len(expected) if exact else 0)
    # vLLM skips a request's last draft only if its whole batch ends, so runs may differ there.
    for one, other in [(drafts, expected), (expected, drafts)] * exact:
        for context in one.keys() - shared:
            assert not any(later[: len(context)] == context for later in other)
    for context in shared:
        (tokens, logits), (expected_tokens, expected_logits) = drafts[context], expected[context]
        if exact:
            assert tokens == expected_tokens
        if tokens == expected_tokens:  # DSpark's logits depend on the tokens before them.
            torch.testing.assert_close(logits, expected_logits, rtol=0, atol=tolerance(exact))


def tolerance(exact):
    # In bf16, sharp attention amplifies rounding. A wrong mask, position or length errs by more.
    return 1e-3 if exact else 1.5


def worst_draft_error(draft, target, drafts):
    """The largest difference between recorded draft logits and the reference's."""
    assert drafts
    errors = []
    for context, (tokens, logits) in drafts.items():
        expected, logits = draft_logits(draft, target, list(context), tokens), torch.tensor(logits)
        errors.append((logits - expected).masked_fill(logits == expected, 0).abs().max())
    return torch.stack(errors).nan_to_num(torch.inf).max().item()
