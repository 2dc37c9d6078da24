"""Speculation leaves the target's distribution unchanged, however bad the draft."""

import pytest
import torch
from vllm.v1.worker.gpu.sample import gumbel
from vllm.v1.worker.gpu.spec_decode import rejection_sampler_utils
from vllm.v1.worker.gpu.spec_decode.draft_logits import DraftLogitsCache

VOCAB, STEPS, SAMPLES = 8, 2, 4000
# Chi-squared with 63 degrees of freedom exceeds this once in 10,000 times.
CRITICAL = 113.5

_generator = torch.Generator().manual_seed(0)
# Two Markov chains: row i holds the logits that follow token i.
TARGET, DRAFT = 0.7 * torch.randn(2, VOCAB, VOCAB, generator=_generator)


def speculate(device, previous, position, probabilistic, temperature=1.0, placeholders=0, **method):
    """One step for every request: its tokens, and how many of them count."""
    count, rows = len(previous), STEPS + 1
    states = torch.arange(count, device=device)
    seeds = (torch.arange(count) * 7919 - 2**40).to(device)
    temperatures = torch.full((count,), temperature, device=device)
    cache = DraftLogitsCache(count, STEPS, VOCAB, dtype=torch.float32, fill=0.0, device=device)

    tokens = [previous]
    for step in range(STEPS):
        logits = DRAFT[tokens[-1]]
        drafted = logits.argmax(dim=1)
        if probabilistic:
            drafted = gumbel.gumbel_sample(
                logits.to(device), states, temperatures, seeds, (position + step).to(device),
                True, True, cache.values, torch.tensor(step, device=device),
            ).cpu()  # fmt: skip
        tokens.append(drafted)
    tokens = torch.stack(tokens, dim=1)
    target_logits = TARGET[tokens.flatten()] / (temperature or 1.0)
    tokens[:, rows - placeholders :] = -1

    sampled, counts = rejection_sampler_utils.rejection_sample(
        target_logits.to(device),
        cache if probabilistic else None,
        tokens.flatten().int().to(device),
        (torch.arange(count + 1, dtype=torch.int32) * rows).to(device),
        (position[:, None] + torch.arange(rows)).flatten().to(device),
        states,
        torch.arange(count).repeat_interleave(rows).to(device),
        torch.arange(rows, dtype=torch.int32).repeat(count).to(device),
        temperatures,
        seeds,
        STEPS,
        **method,
    )
    return sampled.cpu(), counts.cpu()


def misfit(device, temperature=0.8, **options) -> tuple[float, float]:
    """Chi-squared of the first two tokens against the target, and the mean tokens per step."""
    start = torch.zeros(SAMPLES, dtype=torch.int64)
    tokens, counts = speculate(device, start, start, temperature=temperature, **options)
    following, _ = speculate(device, tokens[:, 0], start + 1, temperature=temperature, **options)
    second = torch.where(counts > 1, tokens[:, 1], following[:, 0])

    chain = (TARGET / temperature).softmax(dim=1)
    expected = SAMPLES * (chain[0, :, None] * chain).flatten()
    observed = torch.bincount(tokens[:, 0] * VOCAB + second, minlength=VOCAB**2)
    return ((observed - expected) ** 2 / expected).sum().item(), counts.float().mean().item()


@pytest.mark.parametrize("block", [False, True], ids=["standard", "block"])
@pytest.mark.parametrize("probabilistic", [False, True], ids=["greedy", "probabilistic"])
def test_output_follows_the_target(device, probabilistic, block):
    chi_squared, length = misfit(device, probabilistic=probabilistic, use_block_verification=block)
    assert chi_squared < CRITICAL
    assert 1.02 < length < STEPS + 0.9, "drafts must be both accepted and rejected"


@pytest.mark.parametrize("probabilistic", [False, True], ids=["greedy", "probabilistic"])
def test_accepting_every_draft_is_detected(device, probabilistic):
    always = torch.ones(STEPS, device=device)
    chi_squared, length = misfit(
        device, probabilistic=probabilistic, synthetic_conditional_rates=always
    )
    assert length == STEPS + 1
    assert chi_squared > 10 * CRITICAL


@pytest.mark.parametrize("probabilistic", [False, True], ids=["greedy", "probabilistic"])
def test_placeholders_are_rejected_without_bias(device, probabilistic):
    chi_squared, length = misfit(device, probabilistic=probabilistic, placeholders=STEPS)
    assert length == 1
    assert chi_squared < CRITICAL


def test_a_placeholder_is_not_token_zero(device, monkeypatch):
    monkeypatch.setitem(globals(), "TARGET", torch.eye(VOCAB)[[0] * VOCAB])
    start = torch.arange(VOCAB)
    tokens, counts = speculate(device, start, start, False, temperature=0.0, placeholders=STEPS)
    assert counts.tolist() == [1] * VOCAB and tokens[:, 0].tolist() == [0] * VOCAB


def test_greedy_output_is_the_targets_argmax_chain(device, monkeypatch):
    # A draft that is right after even tokens only.
    monkeypatch.setitem(globals(), "DRAFT", TARGET * torch.tensor([1, -1] * 4)[:, None])
    start = torch.arange(VOCAB)
    tokens, counts = speculate(device, start, start, False, temperature=0.0)
    for token, row, count in zip(start.tolist(), tokens.tolist(), counts.tolist(), strict=True):
        expected = [TARGET[token].argmax().item()]
        while token % 2 == 0 and len(expected) <= STEPS:
            token = expected[-1]
            expected.append(TARGET[token].argmax().item())
        assert row[:count] == expected
