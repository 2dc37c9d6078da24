"""Lookup's kernels against its rule in plain Python."""

import random
from types import SimpleNamespace

import pytest
import torch
from vllm.v1.worker.gpu.spec_decode import rejection_sampler_utils
from vllm.v1.worker.gpu.spec_decode.draft_logits import DraftLogitsCache

from tests.support.lookup import expected_proposal
from vllm_ascend.kernels.runner.lookup import SHORT_MATCH, Proposals, look_up
from vllm_ascend.kernels.runner.lookup_inputs import hide_unproposed

VOCAB, WIDTH = 4100, 9000  # Each is a little more than whole tiles.
UNTOUCHED = -7


def contexts_of(generator):
    """Small alphabets match at every length. Some hold a token outside the vocabulary."""
    for length in (1, 2, 3, 5, 9, 17, 40, 200):
        for alphabet in ([5], [0, VOCAB - 1], range(4), range(12), [1, 2, 3, VOCAB]) * 2:
            yield generator.choices(alphabet, k=length)
    # The best match ends on either side of a tile's edge. An earlier one ties; a later is shorter.
    for end in (4095, 4096, 4097, 4100, 8193):
        context, suffix = list(range(WIDTH)), generator.choices(range(50), k=8)
        context = [token % 4000 + 60 for token in context]
        context[-9:] = [55, *suffix]
        context[100:108] = context[end - 8 : end] = suffix
        context[8500:8507] = suffix[1:]
        yield context


@pytest.mark.parametrize(
    ("num_drafts", "positions", "max_len", "with_logits"),
    [(3, 15, WIDTH, False), (1, 4, 1, True), (4, 4, 5000, True), (3, 2, WIDTH, False)],
)
def test_proposals_follow_the_rule(device, num_drafts, positions, max_len, with_logits):
    generator = random.Random(0)
    contexts = list(contexts_of(generator))
    count = len(contexts)
    slots = generator.sample(range(count + 1), count)
    history = torch.full((count + 1, WIDTH), 5, dtype=torch.int32)
    lengths = torch.zeros(count + 1, dtype=torch.int32)
    drafts = []
    for slot, context in zip(slots, contexts, strict=True):
        history[slot, : len(context)] = torch.tensor(context)
        lengths[slot] = len(context)
        drafts.append([token % VOCAB for token in generator.choices(context[-3:], k=num_drafts)])
    num_sampled = [int(row % 11 != 10) for row in range(count)]
    temperature = (torch.arange(count + 1) % 3).float()

    def untouched(*shape, dtype=torch.int64):
        return torch.full(shape, UNTOUCHED, dtype=dtype, device=device)

    proposals = Proposals(
        tokens=untouched(count, 15),
        starts=untouched(count + 1, dtype=torch.int32),
        ends=untouched(count + 1, dtype=torch.int32),
    )
    logits = untouched(count + 1, positions, VOCAB, dtype=torch.bfloat16)
    candidates = untouched(count + 1, num_drafts, 4)
    look_up(
        proposals,
        drafts=torch.tensor(drafts, device=device),
        num_steps=positions,
        all_token_ids=history.to(device),
        total_len=lengths.to(device),
        max_len=max_len,
        idx_mapping=torch.tensor(slots, device=device),
        num_sampled=torch.tensor(num_sampled, dtype=torch.int32, device=device),
        vocab_size=VOCAB,
        temperature=temperature.to(device),
        draft_logits=logits if with_logits else None,
        candidates=candidates if with_logits else None,
    )

    found, starts, ends = (tensor.tolist() for tensor in proposals)
    expected_logits = torch.full(logits.shape, UNTOUCHED, dtype=logits.dtype)
    expected_candidates = torch.full(candidates.shape, UNTOUCHED)
    used_starts = set()
    for row, slot in enumerate(slots):
        context = contexts[row] if num_sampled[row] else []
        tokens, start = expected_proposal(context, drafts[row], positions, VOCAB)
        assert (starts[slot], ends[slot]) == (start, len(tokens))
        assert found[row] == (tokens + [0] * 15)[:positions] + [UNTOUCHED] * (15 - positions)
        for step in range(start, len(tokens)):
            used_starts.add(start)
            if with_logits and temperature[slot]:
                expected_logits[slot, step] = -torch.inf
                expected_logits[slot, step, tokens[step]] = 0
                expected_candidates[slot, step : step + 1, 0] = tokens[step]
    assert torch.equal(logits.cpu(), expected_logits)
    assert torch.equal(candidates.cpu(), expected_candidates)
    assert used_starts == {0, 1, num_drafts} & set(range(positions))


def test_verification_sees_only_what_was_proposed(device):
    def put(values, dtype=torch.int32):
        return torch.tensor(values, dtype=dtype, device=device)

    # A short proposal, a prompt's chunk, a whole proposal cut by the scheduler, and placeholders.
    batch = SimpleNamespace(
        num_reqs=4,
        input_ids=put(range(100, 116)),
        logits_indices=put([0, 1, 2, 3, 8, 9, 10, 11, 12, 13, 14, 15], torch.int64),
        cu_num_logits=put([0, 4, 5, 8, 12]),
        idx_mapping=put([2, 0, 3, 1], torch.int64),
    )
    draft_tokens = put([[0, 0, 0], [-1, -1, -1], [7, 0, 0], [7, 8, 9]], torch.int64)
    proposals = Proposals(tokens=draft_tokens, starts=put([1, 0, 1, 0]), ends=put([1, 3, 1, 3]))
    input_ids, counts, verified = hide_unproposed(batch, draft_tokens, proposals)
    expected = [100, 101, -1, -1, 108, 109, 110, 111, 112, -1, -1, -1]
    assert input_ids[batch.logits_indices].tolist() == expected
    assert counts.tolist() == [[1, 1], [1, 1], [3, 0], [0, 0]]
    assert verified.tolist() == [1, 0, 2, 0]


def worst_misfit(device, trusts_the_sample):
    """Chi-squared of the worst position, after a short match with which half the samples agree."""
    count, num_drafts, positions, vocab = 3000, 2, 3, 4
    target = torch.tensor([[5, 2, 2, 1], [1, 6, 2, 1], [2, 1, 6, 1], [3, 3, 2, 2]]) / 10
    draft = torch.tensor([[5, 1, 1, 3], [4, 2, 2, 2], [1, 1, 1, 7]]) / 10
    context = [3] * SHORT_MATCH + [0, 1, 2] + [3] * SHORT_MATCH
    cache = DraftLogitsCache(count, positions, vocab, dtype=torch.float32, fill=0, device=device)
    cache.values.copy_(draft.log().expand(count, -1, -1))
    slots, ones = torch.arange(count, device=device), torch.ones(count, device=device)
    proposals = Proposals(slots.new_zeros(count, positions), ones.int(), ones.int())
    look_up(
        proposals,
        drafts=draft[:num_drafts].multinomial(count, replacement=True).T.contiguous().to(device),
        num_steps=positions,
        all_token_ids=torch.tensor([context] * count, dtype=torch.int32, device=device),
        total_len=ones.int() * len(context),
        max_len=len(context),
        idx_mapping=slots,
        num_sampled=ones.int(),
        vocab_size=vocab,
        temperature=ones,
        draft_logits=cache.values,
    )
    tokens, starts, ends = (tensor.cpu() for tensor in proposals)
    assert 0.4 < (starts == 1).float().mean() < 0.6
    if trusts_the_sample:
        logits = cache.values.cpu()
        logits[starts == 1, 0] = torch.eye(vocab)[0].log()
        cache.values.copy_(logits)

    steps = torch.arange(positions + 1)
    rows = torch.nn.functional.pad(tokens, (1, 0)).masked_fill(steps > ends[:, None], -1)
    sampled, num_sampled = rejection_sampler_utils.rejection_sample(
        target.log().repeat(count, 1).to(device),
        cache,
        draft_sampled=rows.flatten().int().to(device),
        cu_num_logits=(torch.arange(count + 1) * len(steps)).int().to(device),
        pos=steps.repeat(count).to(device),
        idx_mapping=slots,
        expanded_idx_mapping=torch.arange(count).repeat_interleave(len(steps)).to(device),
        expanded_local_pos=steps.repeat(count).int().to(device),
        temperature=ones,
        seed=slots,
        num_speculative_steps=positions,
        draft_temperature=ones,
    )
    misfits = []
    for step, probabilities in enumerate(target):
        drawn = sampled.cpu()[num_sampled.cpu() > step, step]
        expected = probabilities * len(drawn)
        misfits.append(((drawn.bincount(minlength=vocab) - expected) ** 2 / expected).sum().item())
    return max(misfits)


def test_a_short_match_leaves_the_sample_its_logits(device):
    """The tempting mistake is to call the first token certain too, once it agrees with the copy."""
    critical = 21.1  # With 3 degrees of freedom, chi-squared exceeds this once in 10,000 times.
    assert worst_misfit(device, trusts_the_sample=False) < critical
    assert worst_misfit(device, trusts_the_sample=True) > critical
