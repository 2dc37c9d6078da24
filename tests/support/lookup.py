"""Lookup's rule in plain Python, and a watch that holds an engine's every step to it."""

import math
from dataclasses import dataclass

import torch

from tests.support.checkpoints import VOCAB
from tests.support.engine import EXACT
from tests.support.reference import tolerance, worst_draft_error
from vllm_ascend.kernels.runner.lookup import LONG_MATCH, MAX_MATCH, SHORT_MATCH


def with_lookup(speculation, positions):
    """The draft keeps its number of tokens, and a step verifies `positions`."""
    options = {"lookup": True, "draft_tokens": speculation["num_speculative_tokens"]}
    return speculation | dict(num_speculative_tokens=positions, speculator_options=options)


def best_match(context):
    """The length of the longest earlier suffix, and the end of its latest occurrence."""
    for length in range(MAX_MATCH, 0, -1):
        for end in range(len(context) - 1, length - 1, -1):
            if context[end - length : end] == context[-length:]:
                return length, end
    return 0, 0


def expected_proposal(context, drafts, positions, vocab_size=VOCAB):
    """The tokens, and how many of them come before lookup's."""
    length, source = best_match(context)
    text = list(context)
    while length and len(text) < len(context) + positions and text[source] in range(vocab_size):
        text.append(text[source])
        source += 1
    copied = text[len(context) :]
    start = len(drafts)
    if length >= SHORT_MATCH:
        start = 0 if length >= LONG_MATCH else 1
    if len(copied) > start and copied[:start] == drafts[:start]:
        return copied, start
    return drafts, len(drafts)


@dataclass
class Proposal:
    context: list
    positions: int
    is_sampled: bool
    drafts: list  # The model's.
    tokens: list
    start: int
    logits: torch.Tensor | None


def watch(worker):
    runner = worker.model_runner
    proposer, states = runner.speculator, runner.req_states
    worker.proposals = []
    if proposer is None:
        return
    propose = proposer.propose

    def watched(*args, **kwargs):
        tokens = propose(*args, **kwargs)
        if not kwargs.get("dummy_run") and (positions := kwargs["num_speculative_tokens"]):
            slots, num_sampled = args[0].idx_mapping, args[5]
            logits = proposer.draft_logits and proposer.draft_logits.values[slots]
            tensors = (
                num_sampled.clone(),
                states.all_token_ids.gpu[slots],
                states.total_len.gpu[slots],
                runner.sampler.sampling_states.temperature.gpu[slots],
                proposer.draft_tokens[: len(slots)].clone(),
                tokens.clone(),
                proposer.proposals.starts[slots],
                proposer.proposals.ends[slots],
            )
            worker.proposals.append((positions, logits, tensors))
        return tokens

    proposer.propose = watched


def _take(worker):
    proposals = []
    for positions, logits, tensors in worker.proposals:
        rows = zip(*(tensor.tolist() for tensor in tensors), strict=True)
        for row, (sampled, history, length, heat, drafts, tokens, start, end) in enumerate(rows):
            if sampled:
                proposal = Proposal(
                    context=history[:length],
                    positions=positions,
                    is_sampled=heat > 0,
                    drafts=drafts,
                    tokens=tokens[: min(end, positions)],
                    start=start,
                    logits=None if logits is None else logits[row].float().cpu(),
                )
                proposals.append(proposal)
    worker.proposals.clear()
    return proposals


def checked_proposals(engine, vocab_size=VOCAB):
    """Those since the last call. Each follows the rule, and has the logits that it came from."""
    proposals = [proposal for rank in engine.on_workers(_take) for proposal in rank]
    for each in proposals:
        tokens, start = expected_proposal(each.context, each.drafts, each.positions, vocab_size)
        assert (each.tokens, each.start) == (tokens[: each.positions], start)
        if each.is_sampled and each.logits is not None:
            for step in range(each.start, len(each.tokens)):
                assert each.logits[step].softmax(-1)[each.tokens[step]] == 1
    assert any(len(each.tokens) > each.start for each in proposals)
    return proposals


def assert_model_drafts(draft, model, proposals, most=24):
    """The model drafts as its trainer's would at N. A greedy request's logits stay the model's."""
    chosen = proposals[:: math.ceil(len(proposals) / most)]
    drafts = {
        tuple(each.context): (each.drafts, each.logits[: len(each.drafts)].numpy())
        for each in chosen
    }
    assert worst_draft_error(draft, model, drafts) < tolerance(EXACT)
