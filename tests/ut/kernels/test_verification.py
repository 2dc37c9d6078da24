"""Our verification of greedy drafts gives the tokens of vLLM's, and survives any logits."""

import pytest
import torch
from vllm.v1.worker.gpu.sample.gumbel import gumbel_sample
from vllm.v1.worker.gpu.spec_decode.draft_logits import DraftLogitsCache

from vllm_ascend.kernels.runner.verification import rejection_sample, stock_rejection_sample

# Three tiles and five blocks of the race, the last of each partial.
VOCAB, STEPS = 20_003, 3
LENGTHS = torch.tensor([4, 1, 3, 4, 2, 4] * 4)  # Rows by request, as adaptive verification has.
ROWS = int(LENGTHS.sum())


def verify(function, device, logits, drafts, temperature, cache=None, **method):
    """The tokens of each request. Every fourth request is greedy in any case."""
    count = len(LENGTHS)
    starts = torch.cat([torch.zeros(1), LENGTHS.cumsum(0)]).int()
    states, temperatures = torch.arange(count).flip(0), torch.full((count,), temperature)
    temperatures[::4] = 0
    sampled, counts = function(
        target_logits=logits.to(device),
        draft_logits_cache=cache,
        draft_sampled=drafts.roll(1).int().to(device),
        cu_num_logits=starts.to(device),
        pos=(torch.arange(ROWS) + 2**20).to(device),
        idx_mapping=states.to(device),
        expanded_idx_mapping=states.repeat_interleave(LENGTHS).to(device),
        expanded_local_pos=torch.cat([*map(torch.arange, LENGTHS)]).int().to(device),
        temperature=temperatures.to(device),
        seed=(states * 7919 - 2**40).to(device),
        num_speculative_steps=STEPS,
        **method,
    )
    return [row[:n] for row, n in zip(sampled.tolist(), counts.tolist(), strict=True)]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("kept", [1, 20, VOCAB])
@pytest.mark.parametrize("shift", [0, -4, -40], ids=["positive", "mixed", "negative"])
def test_a_seed_gives_vllms_tokens(device, dtype, kept, shift):
    # Whole numbers tie, within a segment and between tiles.
    logits = (torch.randn(ROWS, VOCAB) * (5 if shift == -40 else 1) + shift).round()
    logits[::2, VOCAB - 1] = logits[::2].amax(dim=1) + torch.randint(12, (ROWS // 2,))
    drafts = logits.argmax(dim=1)
    drafts[5::7], drafts[3::11] = 9, -1
    hidden = torch.ones_like(logits, dtype=torch.bool).scatter(1, logits.topk(kept).indices, False)
    logits = logits.masked_fill(hidden, -torch.inf).to(dtype)

    ours = verify(rejection_sample, device, logits, drafts, 1.0)
    assert ours == verify(stock_rejection_sample, device, logits, drafts, 1.0)
    assert len(set(map(len, ours))) > 1


@pytest.mark.parametrize(
    ("kept", "among"),
    [(VOCAB, VOCAB), (1000, VOCAB), (200, 4096), (16, 16 * 256)],
    ids=["all", "scattered", "in one block", "few"],
)
@pytest.mark.parametrize("offset", [0.0, 1e7], ids=["small", "so large that noise ties"])
def test_a_close_race_has_vllms_winner(device, kept, among, offset):
    """Any candidate may win here, so a bound that is too low, or a candidate missed, shows."""
    tokens = torch.rand(ROWS, among).argsort(dim=1)[:, :kept]
    logits = torch.full((ROWS, VOCAB), -torch.inf).scatter(1, tokens, offset)
    drafts = tokens[:, 0]
    ours = verify(rejection_sample, device, logits, drafts, 1.0)
    assert ours == verify(stock_rejection_sample, device, logits, drafts, 1.0)


def test_a_draft_whose_test_overflows_is_rejected(device):
    """A thinking budget forces a token with a logit of 1e9."""
    logits = torch.randn(ROWS, VOCAB)
    logits[:, 12_345] = 1e9
    drafts = torch.full((ROWS,), 12_345)
    drafts[LENGTHS.cumsum(0)[:-1][::2]] = 7  # The first row of every other request.
    expected = [[12_345] * (1 if index % 2 else count) for index, count in enumerate(LENGTHS)]
    assert verify(rejection_sample, device, logits, drafts, 1.0) == expected


@pytest.mark.parametrize("method", [{}, {"use_block_verification": True}], ids=["ours", "vLLM's"])
def test_a_greedy_batch_needs_no_race(device, method):
    logits = torch.randn(ROWS, VOCAB)
    drafts = logits.argmax(dim=1)
    drafts[::3] = 9
    ours = verify(rejection_sample, device, logits, drafts, 0.0, all_greedy=True, **method)
    assert ours == verify(stock_rejection_sample, device, logits, drafts, 0.0)


def spoilt(kind):
    logits = torch.randn(ROWS, VOCAB)
    value, columns = kind
    logits[:, columns] = value
    return logits


SPOILT = pytest.mark.parametrize(
    "kind",
    [
        (torch.nan, slice(None)),
        (-torch.inf, slice(None)),
        (torch.inf, slice(None)),
        (torch.nan, slice(VOCAB - 600, None)),
        (torch.nan, slice(None, None, 3)),
        (torch.inf, slice(VOCAB - 1, None)),
    ],
    ids=["nan", "-inf", "inf", "nan at the end", "some nan", "one inf"],
)


@SPOILT
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_verified_tokens_stay_in_the_vocabulary(device, kind, dtype):
    drafts = torch.randint(-1, 2, (ROWS,))
    for tokens in verify(rejection_sample, device, spoilt(kind).to(dtype), drafts, 1.0):
        assert tokens and all(0 <= token < VOCAB for token in tokens)


@SPOILT
def test_tokens_of_vllms_kernels_stay_in_the_vocabulary(device, kind):
    logits, count = spoilt(kind), len(LENGTHS)
    cache = DraftLogitsCache(count, STEPS, VOCAB, dtype=logits.dtype, fill=kind[0], device=device)
    for tokens in verify(rejection_sample, device, logits, torch.ones(ROWS), 1.0, cache):
        assert tokens and all(0 <= token < VOCAB for token in tokens)
    rows, temperatures = torch.arange(2, device=device), torch.arange(2.0, device=device)
    tokens = gumbel_sample(logits[:2].to(device), rows, temperatures, rows, rows, True, False)
    assert all(0 <= token < VOCAB for token in tokens.tolist())
