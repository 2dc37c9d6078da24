"""What implementations that we did not write say: transformers, `dflash` and `speculators`."""

import random
import statistics
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from tests.support.checkpoints import MASK

NEAR_TIE = 0.25  # Logits. bf16 keeps 8 bits, and ours reach about 30.


def random_prompts(lengths, seed=0):
    generator = random.Random(seed)
    return [[generator.randrange(256) for _ in range(length)] for length in lengths]


class Answer(list):
    """Token ids. For each, `logprobs` maps the likeliest tokens to their log-probabilities."""

    TOP = 5  # More than the tokens that dominate a tiny model's head.
    API_OPTIONS = {"return_token_ids": True, "return_tokens_as_token_ids": True}

    def __init__(self, tokens, logprobs):
        super().__init__(tokens)
        self.logprobs = logprobs

    @classmethod
    def of_output(cls, output):
        (completion,) = output.outputs
        steps = [
            {token: top.logprob for token, top in s.items()} for s in completion.logprobs or ()
        ]
        return cls(completion.token_ids, steps)

    @classmethod
    def of_choice(cls, choice):
        """From the JSON of a completion that was asked for with logprobs and API_OPTIONS."""
        steps = choice["logprobs"]["top_logprobs"]
        named = [{int(n.removeprefix("token_id:")): p for n, p in s.items()} for s in steps]
        return cls(choice["token_ids"], named)


@torch.no_grad()
def assert_greedy(model, prompts, answers, exact):
    """Each token must be transformers' choice after those before it, or a near-tie with it.

    The log-probabilities must be transformers' too: a token alone checks about one bit.
    """
    errors = []
    for prompt, answer in zip(prompts, answers, strict=True):
        assert answer
        logits = model(torch.tensor([prompt + answer[:-1]])).logits[0, len(prompt) - 1 :]
        if exact:
            assert answer == logits.argmax(-1).tolist()
        else:
            shortfall = logits.amax(-1) - logits[range(len(answer)), answer]
            assert shortfall.max() <= NEAR_TIE
        for expected, top in zip(logits.log_softmax(-1), answer.logprobs, strict=True):
            errors.append((expected[list(top)] - torch.tensor([*top.values()])).abs().max().item())
    median, most, worst = np.quantile(errors, [0.5, 0.9, 1])
    if exact:
        assert worst < tolerance(exact), (median, most, worst)
    else:  # In bf16 a routed model flips experts now and then, so the worst case says little.
        assert median < NEAR_TIE and most < tolerance(exact), (median, most, worst)


def _final_norm(target):
    return getattr(target.model, "language_model", target.model).norm


def target_states(target, tokens, states, normed):
    """Concatenates the states. State 0 is the embedding, and transformers norms the last one."""
    raw = []
    with _final_norm(target).register_forward_pre_hook(lambda _, inputs: raw.extend(inputs)):
        *layers, last = target(torch.tensor([tokens]), output_hidden_states=True).hidden_states
    layers.append(last if normed else raw[0])
    return torch.cat([layers[state] for state in states], dim=-1)


@dataclass
class BlockDraft:
    """A model with the interface of z-lab's, run as some trainer runs its own."""

    backbone: torch.nn.Module
    layer_ids: list[int]
    anchored: bool = False  # Whether the anchor's own row predicts the first draft.
    normed: bool = True
    bias: Callable | None = None  # Of the previous tokens and the block's states.

    def hidden(self, target, context, count):
        num_masks = count - 1 if self.anchored else count
        block = torch.tensor([[context[-1], *[MASK] * num_masks]])
        states = [layer + 1 for layer in self.layer_ids]
        scale = getattr(self.backbone.config, "input_embedding_scale", 1)
        return self.backbone(
            position_ids=torch.arange(len(context) - 1 + block.shape[1])[None],
            noise_embedding=target.get_input_embeddings()(block) * scale,
            target_hidden=target_states(target, context[:-1], states, self.normed),
        )[:, -count:]

    def __call__(self, target, context, drafted):
        hidden = self.hidden(target, context, len(drafted))
        project = getattr(self.backbone, "compute_logits", lambda hidden, head: head(hidden))
        logits = project(hidden, target.lm_head)
        if self.bias:
            logits = logits + self.bias(torch.tensor([[context[-1], *drafted[:-1]]]), hidden)
        return logits[0]


@torch.no_grad()
def draft_logits(draft, target, context, drafted):
    """The logits of the block after `context`, whose last token is the anchor.

    `draft` is a model of `dflash` or `speculators`, or a function of the other arguments.
    """
    if not isinstance(draft, torch.nn.Module):
        return draft(target, context, drafted)
    if not type(draft).__module__.startswith("speculators"):
        return BlockDraft(draft, draft.target_layer_ids)(target, context, drafted)
    # It trains on the states that vLLM extracts, which come in ascending order.
    features = target_states(target, context, sorted(draft.target_layer_ids), normed=False)
    if type(draft).__name__ == "Eagle3DraftModel":
        return _eagle3_logits(draft, context, features, drafted)
    return _speculators_logits(draft, torch.tensor([context]), features, drafted)


def _eagle3_logits(draft, context, features, drafted):
    """The training pass of `speculators` drafts from every row. Ours is the anchor's."""
    ids = torch.tensor([context[1:] + drafted])
    anchor_row = len(context) - 2
    steps = []
    features = torch.nn.functional.pad(features, (0, 0, 0, len(drafted) - 1))
    with (
        draft.lm_head.register_forward_hook(lambda _, __, out: steps.append(out[0, anchor_row])),
        torch.compiler.set_stance("force_eager"),
    ):
        draft(features, ids, torch.zeros_like(ids), ttt_steps=len(drafted))
    return _over_the_targets_vocabulary(draft, torch.stack(steps))


def _speculators_logits(draft, ids, features, drafted):
    """Its only entry is the training pass, so give that one anchor to choose from."""
    length = ids.shape[1]
    anchored = draft.config.sample_from_anchor
    draft.block_size = len(drafted) if anchored else len(drafted) + 1
    anchor = ids[0, -1].item()
    ids = torch.nn.functional.pad(ids, (0, draft.block_size))
    features = torch.nn.functional.pad(features, (0, 0, 0, draft.block_size))
    only_anchor = torch.arange(ids.shape[1])[None] == length - 1
    last_hidden = features[..., : draft.hidden_size]
    with torch.compiler.set_stance("force_eager"):
        hidden, logits, *_ = draft._backbone_forward(
            features, ids, only_anchor, last_hidden, torch.zeros_like(ids), max_anchors=1
        )
    hidden = hidden[:, -len(drafted) :]
    logits = logits[0, -len(drafted) :]
    if getattr(draft, "markov_head", None) is not None:
        previous = torch.tensor([[anchor, *drafted[:-1]]])
        logits += draft.markov_head.block_bias(prev_token_ids=previous, hidden_states=hidden)[0]
    return _over_the_targets_vocabulary(draft, logits)


def _over_the_targets_vocabulary(draft, logits):
    if not draft.use_draft_vocab:
        return logits
    full = logits.new_full((len(logits), draft.verifier_vocab_size), -torch.inf)
    full[:, torch.arange(len(draft.d2t)) + draft.d2t] = logits
    return full


def assert_same_drafts(drafts, expected, exact):
    shared = drafts.keys() & expected.keys()
    assert len(shared) > (0.9 * len(expected) if exact else 0)
    # vLLM skips a request's last draft only if its whole batch ends, so runs may differ there.
    if exact:
        for one, other in [(drafts, expected), (expected, drafts)]:
            for context in one.keys() - shared:
                assert not any(later[: len(context)] == context for later in other)
    agreed = 0
    for context in shared:
        tokens, logits = drafts[context]
        expected_tokens, expected_logits = expected[context]
        if tokens == expected_tokens:
            agreed += 1
        # Later positions' logits may depend on the tokens before them; the first's never do.
        known = slice(None if tokens == expected_tokens else 1)
        torch.testing.assert_close(
            logits[known], expected_logits[known], rtol=0, atol=tolerance(exact)
        )
    assert agreed >= len(shared) * (1 if exact else 0.7)


def tolerance(exact):
    # In bf16, sharp attention amplifies rounding. A wrong mask, position or length errs by more.
    return 1e-3 if exact else 1.5


def worst_draft_error(draft, target, drafts):
    """The largest difference between recorded draft logits and the reference's."""
    assert drafts
    errors = []
    for context, (tokens, logits) in drafts.items():
        expected = draft_logits(draft, target, list(context), tokens)
        logits = torch.tensor(logits)
        errors.append((logits - expected).masked_fill(logits == expected, 0).abs().max())
    return torch.stack(errors).nan_to_num(torch.inf).max().item()


class _LastRowsTies(torch.overrides.TorchFunctionMode):
    is_found = False

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function in (torch.topk, torch.Tensor.topk):
            ranked = args[0].flatten(0, -2)[-1].sort(descending=True).values
            kept, dropped = ranked.tensor_split([result.values.shape[-1]])
            if len(dropped) and kept[-1] - dropped[0] < 1e-4 * kept[-1].abs():
                self.is_found = True
        return result


def without_near_ties(draft, target, drafts):
    """Leaves out drafts whose keys or experts fp32's last bits choose, which differ by CPU."""
    clear = {}
    for context, (tokens, logits) in drafts.items():
        with _LastRowsTies() as ties:
            draft_logits(draft, target, list(context), tokens)
        if not ties.is_found:
            clear[context] = tokens, logits
    assert len(clear) >= 0.9 * len(drafts)
    return clear


def median_draft_error(draft, target, drafts):
    """For int8 and 16 bits, where a flipped expert decides the worst."""
    errors = [worst_draft_error(draft, target, {context: drafts[context]}) for context in drafts]
    return statistics.median(errors)
