"""The samplers' kernels, at Qwen3's vocabulary. Huawei's compiler got some of vLLM's wrong."""

from itertools import product

import torch
import triton
from torch import Tensor, bfloat16, float32, int32
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p
from vllm.v1.worker.gpu import structured_outputs
from vllm.v1.worker.gpu.sample import gumbel, logprob, penalties, thinking_budget
from vllm.v1.worker.gpu.spec_decode.rejection_sampler_utils import rejection_sample

from vllm_ascend.cli.check.probes.base import Pairs, noise, npu, probe
from vllm_ascend.kernels.runner.greedy_tokens import greedy_tokens
from vllm_ascend.worker.draft_tokens import DraftTokens

VOCAB = 151_936
WORDS = VOCAB // 32
SEED = 0x7654321_DEADBEEF


def _murmur3(*words: int) -> int:
    def times(a: int, b: int) -> int:
        return a * b % 2**32

    def rotated(value: int, bits: int) -> int:
        return times(value, 2**bits) | value >> 32 - bits

    state = 0
    for word in words:
        mixed = times(rotated(times(word, 0xCC9E2D51), 15), 0x1B873593)
        state = (rotated(state ^ mixed, 13) * 5 + 0xE6546B64) % 2**32
    state ^= 4 * len(words)
    state = times(state ^ state >> 16, 0x85EBCA6B)
    state = times(state ^ state >> 13, 0xC2B2AE35)
    return state ^ state >> 16


def _follows(tokens: Tensor, logits: Tensor) -> Pairs:
    """Whether each token's count is within five standard deviations of its share."""
    counts = (tokens.cpu()[:, None] == torch.arange(len(logits))).sum(dim=0)
    expected = len(tokens) * logits.softmax(dim=0)
    yield (counts - expected).abs() < 5 * expected.sqrt(), [True] * len(logits)


def _sample(logits: Tensor, temperature: float) -> Tensor:
    """Row i has the seed SEED + i, and is at position i."""
    rows = npu(torch.arange(len(logits)))
    temperatures = npu([temperature] * len(logits))
    return gumbel.gumbel_sample(logits, rows, temperatures, rows + SEED, rows, True, False)


@probe("Sampling: greedy and at random")
def gumbel_sampling() -> Pairs:
    logits = noise(4, VOCAB, dtype=float32)
    yield _sample(npu(logits), 0.0), logits.argmax(dim=1)
    for rows in (logits.bfloat16(), -logits.abs().bfloat16()):  # A draft's own arg-max.
        yield greedy_tokens(npu(rows)), rows.argmax(dim=1)
    yield from _follows(_sample(npu(logits[0, :8].repeat(4000, 1)), 2.0), logits[0, :8] / 2)


@probe("Sampling: a seed draws what it draws on other devices")
def seeded_sampling() -> Pairs:
    high, low = divmod(SEED, 2**32)
    hashes = [[_murmur3(low + row, high, row, token) for token in range(1024)] for row in range(16)]
    # Among equal logits, the smallest hash has the most noise.
    yield _sample(npu(torch.zeros(16, 1024)), 1.0), torch.tensor(hashes).argmin(dim=1)


@probe("Sampling: more than 65,535 programs in a launch")
def large_grid() -> Pairs:
    logits = noise(VOCAB, dtype=float32)
    rows = 448  # Each takes 149 programs.
    yield _sample(npu(logits).expand(rows, -1), 0.0), logits.argmax().expand(rows)


def _verify(
    logits: Tensor, drafts: Tensor, temperature: float, use_block_verification: bool = False
) -> tuple[Tensor, Tensor]:
    """`drafts` has a row for each request: its last token, then the drafted ones."""
    count, rows = drafts.shape
    requests = torch.arange(count)
    positions = torch.arange(count * rows)
    return rejection_sample(
        target_logits=npu(logits),
        draft_logits_cache=None,
        draft_sampled=npu(drafts.flatten(), int32),
        cu_num_logits=npu(torch.arange(count + 1) * rows, int32),
        pos=npu(positions),
        idx_mapping=npu(requests),
        expanded_idx_mapping=npu(positions // rows),
        expanded_local_pos=npu(positions % rows, int32),
        temperature=npu([temperature] * count),
        seed=npu(requests + SEED),
        num_speculative_steps=rows - 1,
        use_block_verification=use_block_verification,
    )


@probe("Sampling: verification of drafts")
def verification() -> Pairs:
    logits = noise(16, VOCAB, dtype=float32)
    best = logits.argmax(dim=1).view(4, 4)
    drafts = best.roll(1, dims=1)
    drafts[range(3), range(1, 4)] ^= 1  # Request i has i right drafts.
    tokens, counts = _verify(logits, drafts, 0.0)
    yield counts, [1, 2, 3, 4]
    yield tokens.cpu().tril(), best.tril()
    # However bad the draft, the first token follows the target.
    tokens, _ = _verify(logits[0, :8].repeat(8000, 1), torch.full((4000, 2), 3), 1.0)
    yield from _follows(tokens[:, 0], logits[0, :8])
    # So it does when top-k has left a few tokens, far apart.
    sparse = torch.full((2, VOCAB), -torch.inf)
    kept = torch.arange(4) * 50_000 + 77
    sparse[:, kept] = logits[0, :4]
    tokens, _ = _verify(sparse.repeat(100, 1), kept[1].expand(100, 2), 1.0)
    yield from _follows(torch.searchsorted(kept, tokens[:, 0].cpu().contiguous()), logits[0, :4])


@probe("Sampling: a seed draws the same token after drafts as without them")
def seeded_verification() -> Pairs:
    ranks = torch.rand(8, VOCAB).argsort(dim=1)
    # No filter, a wide top-p and top-k each take their own way to the winner.
    for kept, dtype in ((VOCAB, bfloat16), (VOCAB, float32), (3000, float32), (20, float32)):
        logits = noise(8, VOCAB, dtype=dtype).masked_fill(ranks >= kept, -torch.inf)
        tokens, _ = _verify(logits, torch.zeros(8, 1), 1.0)
        yield tokens[:, 0], _sample(npu(logits), 1.0).cpu()


@probe("Sampling: 200 verifications in a row, with every core busy")
def repeated_verification() -> Pairs:
    """Folding programs onto cores has been reported to give a wrong token now and then."""
    requests = 48
    rows = 4
    vocab = 8500
    rounds = 200
    logits = noise(requests * rows, vocab)
    best = logits.argmax(dim=1).view(requests, rows)
    drafts = best.roll(1, dims=1)
    right = torch.arange(requests) % rows
    drafts[torch.arange(rows) > right[:, None]] ^= 1
    is_sampled = torch.arange(rows) <= right[:, None]
    on_device = npu(logits)
    # Block verification runs vLLM's kernels, and gives the same tokens to greedy requests.
    results = [
        _verify(on_device, drafts, 0.0, use_block_verification=turn % 4 == 3)
        for turn in range(rounds)
    ]
    tokens, counts = (torch.stack(column).cpu() for column in zip(*results, strict=True))
    yield counts, (right + 1).expand(rounds, -1)
    yield tokens * is_sampled, (best * is_sampled).expand(rounds, -1, -1)


@probe("Sampling: NaN and infinite logits give tokens of the vocabulary")
def spoilt_logits() -> Pairs:
    logits = noise(8, VOCAB, dtype=float32)
    logits[:4] = torch.tensor([torch.nan, torch.inf, -torch.inf, torch.nan])[:, None]
    logits[3, :-500] = logits[4, -500:] = -torch.inf
    logits[5, ::3] = torch.nan
    logits[6, -1] = torch.inf
    filtered = apply_top_k_top_p(npu(logits), npu([20] * 8, int32), npu([0.95] * 8))
    for rows, temperature in product((npu(logits), filtered), (0.0, 1.0)):
        verified, _ = _verify(rows, torch.zeros(8, 1), temperature)
        for tokens in (_sample(rows, temperature).cpu(), verified[:, 0].cpu()):
            yield (tokens >= 0) & (tokens < VOCAB), [True] * 8


@probe("Sampling: top-p, and top-k beyond 1,024")
def top_k_top_p() -> Pairs:
    logits = torch.rand(3, VOCAB).argsort(dim=1) / 100 - VOCAB / 100
    k = [1, 50, 3000]
    ranks = logits.argsort(dim=1, descending=True).argsort(dim=1)
    kept = apply_top_k_top_p(npu(logits), npu(k, int32), None)
    yield kept.isfinite(), ranks < torch.tensor(k)[:, None]
    # These probabilities fall by 1% a rank, so the first 70 hold half.
    yield apply_top_k_top_p(npu(logits), None, npu([0.5] * 3)).isfinite(), ranks < 70
    # vLLM gives a request without one of the two a k of the vocabulary, or a p of 1.
    kept = apply_top_k_top_p(npu(logits), npu([VOCAB, 50, 3000], int32), npu([0.5, 1.0, 0.5]))
    yield kept, logits.where(ranks < torch.tensor([70, 50, 70])[:, None], -torch.inf)


@probe("Sampling: top-k and top-p at ties, and under a grammar")
def top_k_top_p_edges() -> Pairs:
    logits = torch.full((4, VOCAB), -torch.inf)
    logits[:3, 1000:9000:1000] = 0.0
    expected = logits.clone()
    expected[1, :5000] = -torch.inf  # Ties at k all stay. Those at p go by position.
    k = npu([2, 50, 50, 50], int32)
    p = npu([1.0, 0.45, 1.0, 0.5])
    yield apply_top_k_top_p(npu(logits), k, p), expected


def _random_bits(rows: int) -> tuple[Tensor, Tensor]:
    """One bit for each token: packed, and not."""
    words = torch.randint(-(2**31), 2**31, (rows, WORDS), dtype=int32)
    return words, (words[..., None] >> torch.arange(32) & 1).flatten(1).bool()


@probe("Sampling: penalties")
def apply_penalties() -> Pairs:
    logits = noise(2, VOCAB, dtype=float32)
    packed, in_prompt = _random_bits(1)
    counts = torch.randint(-9, 3, (1, VOCAB), dtype=int32).clamp(min=0)
    result = npu(logits)
    penalties.apply_penalties(
        logits=result,
        expanded_idx_mapping=npu([0, 0]),
        token_ids=npu([5, 77], int32),
        expanded_local_pos=npu([0, 1], int32),
        repetition_penalty=npu([2.0]),
        frequency_penalty=npu([0.5]),
        presence_penalty=npu([0.25]),
        prompt_bin_mask=npu(packed),
        output_bin_counts=npu(counts),
    )
    counts = counts.repeat(2, 1)
    counts[1, 77] += 1  # The second row follows a drafted token.
    damped = torch.where(logits > 0, logits / 2, logits * 2).where(in_prompt | (counts > 0), logits)
    yield result, damped - 0.5 * counts - 0.25 * (counts > 0)


@probe("Sampling: a grammar's mask")
def grammar_mask() -> Pairs:
    logits = noise(3, VOCAB)
    packed, allowed = _random_bits(3)
    result = npu(logits)
    structured_outputs._apply_grammar_bitmask_kernel[
        lambda args: (3, triton.cdiv(VOCAB, args["BLOCK_SIZE"]))
    ](result, VOCAB, npu([0, 1, 2], int32), npu([0, 3], int32), npu(packed), WORDS, VOCAB, 3)
    yield result, logits.where(allowed, -torch.inf)


@probe("Sampling: log-probabilities")
def logprobs() -> Pairs:
    logits = noise(3, VOCAB, dtype=float32)
    tokens = torch.randint(VOCAB, (3, 40))
    result = logprob.compute_token_logprobs(npu(logits), npu(tokens))
    yield result, logits.log_softmax(dim=1).gather(1, tokens)


@probe("Sampling: a large batch's drafts are stored")
def stored_drafts() -> Pairs:
    """A row of seven is no multiple of the 32 bytes in which a core writes."""
    slots, tokens = torch.randperm(256)[:200], torch.randint(-1, VOCAB, (200, 7))
    expected = torch.full((256, 7), VOCAB)
    stored = npu(expected).as_subclass(DraftTokens)
    stored[npu(slots)] = npu(tokens)
    expected[slots] = tokens
    yield stored, expected


@probe("Sampling: a thinking budget")
def forced_end_of_thinking() -> Pairs:
    start, end = 1, 2
    logits = npu(torch.zeros(2, 8))
    history = npu([[5, start, 5, 5, 5, 5], [5, 5, 5, start, 5, 5]], int32)
    states = npu([0, 1])
    thinking_budget.apply_thinking_budget(
        logits=logits,
        req_ids=states,
        expanded_idx_mapping=states,
        thinking_token_budget=npu([4, 4], int32),
        all_token_ids=history,
        total_len=npu([6, 6], int32),
        input_ids=npu([5, 5], int32),
        expanded_local_pos=npu([0, 0], int32),
        cached_last_start=npu([-1, -1], int32),
        cached_last_end=npu([-1, -1], int32),
        cached_scan_pos=npu([0, 0], int32),
        reasoning_start_token_ids=npu([start], int32),
        natural_reasoning_end_token_ids=npu([end], int32),
        reasoning_end_token_ids=npu([end], int32),
    )
    yield logits[:, end] > 0, [True, False]  # Only the first has spent its 4 tokens.
