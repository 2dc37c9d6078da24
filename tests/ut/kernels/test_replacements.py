"""Each replacement gives the result of the vLLM kernel that it stands in for."""

import inspect
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import int32, int64
from triton.backends import backends
from vllm.triton_utils import dispatcher, triton
from vllm.v1.worker.gpu.input_batch import InputBuffers

from vllm_ascend.kernels.runner import adapters, overrides

VOCAB = 5003  # More than one tile, and not a whole number of mask words.
WORDS = triton.cdiv(VOCAB, 32)
examples = settings(max_examples=25, deadline=None, derandomize=True, database=None)


@pytest.fixture
def ints(device):
    def make(low, high, *shape, dtype=int32):
        return torch.randint(low, high, shape, dtype=dtype).to(device)

    return make


@pytest.fixture
def put(device):
    return lambda values, dtype=int32: torch.tensor(values, dtype=dtype).to(device)


def assert_same(modules, run, **tolerance):
    """`run` takes a module and returns its results."""
    if "ascend" in backends:
        pytest.skip("vLLM's own kernel is no reference on a card")
    tolerance = tolerance or {"rtol": 0, "atol": 0}
    ours, stock = ([tensor.cpu() for tensor in run(module)] for module in modules)
    torch.testing.assert_close(ours, stock, **tolerance)
    return ours


def test_registering_twice_wraps_nothing_twice(versions):
    before = versions("sample.logit_bias")[0]._bias_kernel
    overrides.register()
    assert versions("sample.logit_bias")[0]._bias_kernel is before


def arguments(kernel):
    """In order. A function may leave the last of vLLM's arguments to its keywords."""
    if hasattr(kernel, "arg_names"):
        return kernel.arg_names, False
    parameters = inspect.signature(kernel).parameters.values()
    ordered = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
    return ordered, any(each.kind is each.VAR_KEYWORD for each in parameters)


@pytest.mark.parametrize("name", overrides.OVERRIDES)
def test_a_replacement_takes_vllms_arguments_in_vllms_order(name):
    (theirs, _), (ours, takes_more) = map(arguments, dispatcher._registry[name])
    assert ours == (theirs[: len(ours)] if takes_more else theirs)


def test_editing_the_respelling_compiles_again(versions, monkeypatch):
    class Edited(adapters._Respell):
        pass

    kernel = versions("sample.gumbel")[1]._temperature_kernel
    before = adapters.Respelled(kernel).cache_key
    assert adapters.Respelled(kernel).cache_key == before != kernel.cache_key
    monkeypatch.setattr(adapters, "_Respell", Edited)
    assert adapters.Respelled(kernel).cache_key != before


@pytest.mark.parametrize("is_drafting", [False, True])
def test_a_seed_draws_the_tokens_that_it_draws_in_vllm(versions, device, ints, is_drafting):
    rows = 300
    logits = torch.randn(rows, VOCAB).to(device)
    states = torch.arange(rows, device=device)
    temperature = torch.ones(rows, device=device)
    seeds = ints(-(2**63), 2**63 - 1, rows, dtype=int64)
    positions = ints(0, 2**20, rows, dtype=int64)
    (tokens,) = assert_same(
        versions("sample.gumbel"),
        lambda m: [
            m.gumbel_sample(
                logits,
                states,
                temperature,
                seeds,
                positions,
                apply_temperature=True,
                is_drafting=is_drafting,
            )
        ],
    )
    assert len(tokens.unique()) > rows * 0.8


def test_penalties(versions, device, ints, put):
    # Three requests with drafts, some repeated, and one with no penalty.
    states = put([2, 2, 2, 2, 0, 0, 3, 1], int64)
    depths = put([0, 1, 2, 3, 0, 1, 0, 0])
    tokens = put([9, 31, VOCAB - 1, 31, 7, 4096, 1, 2])
    values = ([1.3, 1.0, 0.7, 1.0], [0.0, 0.0, 0.5, -0.2], [0.4, 0.0, 0.25, 0.0])
    penalties = [put(each, torch.float32) for each in values]
    prompt = ints(-(2**31), 2**31 - 1, 4, WORDS)
    counts = (ints(-9, 4, 4, VOCAB)).clamp(min=0)
    logits = torch.randn(8, VOCAB).to(device)

    def run(module):
        result = logits.clone()
        module.apply_penalties(result, states, tokens, depths, *penalties, prompt, counts)
        return [result]

    (result,) = assert_same(versions("sample.penalties"), run, rtol=1e-6, atol=1e-6)
    assert (result != logits.cpu()).any(dim=1).tolist() == [True] * 7 + [False]


@pytest.mark.parametrize(
    ("vocab", "prompts", "outputs"),
    [
        (VOCAB, [0, 1, 255, 256, 257, 3000], [5, 0, 1, 300, 0, 900]),
        (VOCAB, [20_000], [700]),  # More tiles than programs.
        (151_936, [8192] * 16, [0] * 15 + [2000]),
    ],
    ids=["edges", "long", "real"],
)
def test_token_counts(versions, device, ints, put, vocab, prompts, outputs):
    slots = len(prompts) + 2
    longest = max(prompts) + max(outputs)
    states = torch.randperm(slots)[: len(prompts)]
    history = ints(0, vocab, slots, longest)
    history[:, ::7], history[:, 1::50] = 31, vocab - 1  # Repeats, a sign bit and the last bit.
    lengths = torch.ones(2, slots, dtype=int32)
    lengths[:, states] = torch.tensor([prompts, outputs]).cumsum(0).int()
    # What earlier requests left behind, which only the new ones' rows may lose.
    stale = ints(-(2**31), 2**31 - 1, slots, triton.cdiv(vocab, 32)), ints(1, 9, slots, vocab)

    def run(module):
        results = [each.clone() for each in stale]
        module.bincount(states.to(device), history, *lengths.to(device), *results, longest)
        return results

    _, counts = assert_same(versions("sample.penalties"), run)
    assert counts[states].sum(dim=1).tolist() == outputs


def test_a_prompt_token_without_a_logit_is_not_counted(versions, device, put):
    words = put([[0, 0]] * 2)
    counts = put([[0] * 40] * 2)
    history = put([[3, 40, 70, 39, 41]])
    lengths = (put([3]), put([5]))
    versions("sample.penalties")[0].bincount(put([0], int64), history, *lengths, words, counts, 5)
    assert words.tolist() == [[1 << 3, 0], [0, 0]]
    assert counts.cpu().nonzero().tolist() == [[0, 39]]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("words", [WORDS, WORDS - 2])
def test_grammar_mask(versions, device, ints, put, dtype, words):
    # Requests 2 and 0 have grammars, and request 2 has fewer rows than masks.
    slots = put([6, 7, 8, 0, 1, 2])
    cu_num_logits = put([0, 3, 5, 7, 8])
    bitmask = ints(-(2**31), 2**31 - 1, 6, words)
    logits = torch.randn(8, VOCAB).to(dtype).to(device)

    def run(module):
        result = logits.clone()
        module._apply_grammar_bitmask_kernel[lambda a: (6, triton.cdiv(VOCAB, a["BLOCK_SIZE"]))](
            logits_ptr=result,
            logits_stride=VOCAB,
            logits_indices_ptr=slots,
            cu_num_logits_ptr=cu_num_logits,
            bitmask_ptr=bitmask,
            bitmask_stride=words,
            vocab_size=VOCAB,
            MASK_STRIDE=3,
        )
        return [result]

    (result,) = assert_same(versions("structured_outputs"), run)
    assert result.isinf().any(dim=1).tolist() == [True] * 3 + [False] * 2 + [True] * 2 + [False]


# This rank, the context-parallel size, and the interleave size.
SHARDS = [(0, 1, 1), (1, 2, 1), (2, 4, 16)]


@pytest.mark.parametrize(("rank", "size", "interleave"), SHARDS)
def test_slot_mapping(versions, device, ints, put, rank, size, interleave):
    tables = [ints(0, 5000, 4, 64), ints(0, 5000, 4, 8), ints(0, 5000, 4, 8)]
    addresses = put([table.data_ptr() for table in tables], torch.uint64)
    requests = st.tuples(st.integers(-1, 3), st.integers(0, 700), st.integers(0, 300))

    @examples
    @given(st.lists(requests, min_size=1, max_size=4), st.booleans())
    def check(batch, shuffled):
        offsets = torch.randperm if shuffled else torch.arange
        runs = [first + offsets(n) for _, first, n in batch]
        positions = torch.cat([*runs, torch.zeros(1, dtype=int64)]).to(device)
        starts = put([0, *torch.tensor([n for *_, n in batch]).cumsum(0).tolist()])

        def run(module):
            slots = torch.full((3, 2304), -7, device=device)
            module._compute_slot_mappings_kernel[3, len(batch) + 1](
                max_num_tokens=2304,
                idx_mapping=put([state for state, *_ in batch], int64),
                query_start_loc=starts,
                pos=positions,
                block_table_ptrs=addresses,
                block_table_strides=put([64, 8, 8], int64),
                block_sizes=put([16, 128, 128]),
                slot_mapping_enabled=put([1, 1, 0], torch.bool),
                dcp_sharded=put([1, 0, 1], torch.bool),
                slot_mappings_ptr=slots,
                slot_mappings_stride=2304,
                cp_rank=rank,
                CP_SIZE=size,
                CP_INTERLEAVE=interleave,
                PAD_ID=-1,
                TRITON_BLOCK_SIZE=1024,
            )
            return [slots]

        assert_same(versions("block_table"), run)

    check()


@pytest.mark.parametrize(
    ("from_anchor", "shards"), [(False, SHARDS[0]), *((True, each) for each in SHARDS)]
)
def test_dflash_inputs(versions, device, ints, put, from_anchor, shards):
    rank, size, interleave = shards
    steps = 3
    max_reqs = 4
    max_tokens = 1024
    max_len = 512
    block_table = ints(-2, 9, max_reqs, max_len // 128).clamp(min=0)  # With some null blocks.
    last_sampled = ints(0, 99, max_reqs, 1, dtype=int64)
    next_prefill = ints(0, 99, 1, max_reqs)
    temperatures = torch.rand(max_reqs).to(device)
    seeds = ints(0, 2**62, max_reqs, dtype=int64)
    # Room left in the model, scheduled tokens, rejected tokens, and whether one was sampled.
    requests = st.tuples(st.integers(0, 250), st.integers(1, 250), st.integers(0, 3), st.booleans())

    @examples
    @given(st.lists(requests, min_size=1, max_size=max_reqs), st.permutations(range(max_reqs)))
    def check(batch, states):
        lengths = torch.tensor([n for _, n, *_ in batch])
        runs = [torch.arange(max_len - room - n, max_len - room) for room, n, *_ in batch]
        target = SimpleNamespace(
            num_reqs=len(batch),
            num_scheduled_tokens=lengths.numpy(),
            positions=torch.cat(runs).to(device),
            query_start_loc=put([0, *lengths.cumsum(0).tolist()]),
            idx_mapping=put(states[: len(batch)], int64),
        )
        rejected = put([min(count, n - 1) for _, n, count, _ in batch])
        sampled = put([int(did) for *_, did in batch])

        def run(module):
            buffers = InputBuffers(max_reqs, max_tokens, device)
            outputs = dict(
                query_slot_mapping=torch.full([max_tokens], -7, device=device),
                context_positions=torch.full([max_tokens], -7, device=device),
                context_slot_mapping=torch.full([max_tokens], -7, device=device),
                sample_indices=torch.full([max_reqs * steps], -7, device=device),
                sample_pos=torch.full([max_reqs * steps], -7, device=device),
                sample_idx_mapping=torch.full([max_reqs * steps], -7, device=device),
                temperature=torch.zeros_like(temperatures),
                seeds=torch.zeros_like(seeds),
            )
            module.prepare_dflash_inputs(
                input_buffers=buffers,
                input_batch=target,
                num_sampled=sampled,
                num_rejected=rejected,
                last_sampled=last_sampled,
                next_prefill_tokens=next_prefill,
                input_temperature=temperatures,
                input_seeds=seeds,
                block_table=block_table,
                block_size=128,
                block_stride=256,
                cp_rank=rank,
                cp_size=size,
                cp_interleave=interleave,
                parallel_drafting_token_id=1234,
                num_query_per_req=steps if from_anchor else steps + 1,
                num_speculative_steps=steps,
                max_num_reqs=max_reqs,
                max_num_tokens=max_tokens,
                max_model_len=max_len,
                sample_from_anchor=from_anchor,
                **outputs,
            )
            return [*outputs.values(), *filter(torch.is_tensor, vars(buffers).values())]

        assert_same(versions("spec_decode.dflash.speculator"), run)

    check()


@pytest.mark.parametrize(("shortest", "longest"), [(1, 1), (2, 5)])
def test_ngram_scan(versions, device, ints, put, shortest, longest):
    lengths = [0, 1, 2, 3, 4, 6, 31, 32, 33, 34, 70, 99, 100, 100]
    count = len(lengths)
    history = ints(0, 3, count, 100)
    sampled = put([1] * (count - 1) + [0])

    def run(module):
        scores = torch.full((count, 4), -7, device=device)
        module._ngram_scan_kernel[count, 4](
            history, 100, torch.arange(count, device=device), put(lengths), sampled, scores, 4, 100,
            shortest, longest, triton.next_power_of_2(longest), 32,
        )  # fmt: skip
        return [scores.amax(dim=1)]  # A match across two tiles may be either one's.

    (scores,) = assert_same(versions("spec_decode.ngram.speculator"), run)
    assert scores[6:-1].all()


def test_thinking_budget_sees_markers_in_history_and_drafts(versions, device, ints, put):
    """Held against the rule itself, on strings."""
    requests = 200
    rows = 4
    start = "01"
    natural_end = "23"
    forced_end = "123"
    history = ints(0, 4, requests, 24)
    drafts = ints(0, 4, requests, rows)
    lengths = ints(1, 24, requests)
    budgets = ints(-1, 5, requests)
    states = torch.arange(requests)
    depths = torch.arange(rows, dtype=int32).repeat(requests).to(device)
    cached_last_start = put([-1] * requests)
    cached_last_end = put([-1] * requests)
    cached_scan_pos = put([0] * requests)

    def token_ids(text):
        return put([int(digit) for digit in text])

    def forced_token(tokens: list[int], budget: int) -> int:
        text = "".join(map(str, tokens))
        opened = text.rfind(start)
        if budget < 0 or opened <= text.rfind(natural_end) or len(text) - opened - 2 < budget:
            return 0
        written = max(n for n in range(len(forced_end)) if text.endswith(forced_end[:n]))
        return int(forced_end[written])

    for totals in (lengths, lengths + 1):  # The second step takes the incremental path.
        logits = torch.zeros(requests * rows, 4, device=device)
        versions("sample.thinking_budget")[0].apply_thinking_budget(
            logits,
            req_ids=states.to(device),
            expanded_idx_mapping=states.repeat_interleave(rows).to(device),
            thinking_token_budget=budgets,
            all_token_ids=history,
            total_len=totals,
            input_ids=drafts.flatten(),
            expanded_local_pos=depths,
            cached_last_start=cached_last_start,
            cached_last_end=cached_last_end,
            cached_scan_pos=cached_scan_pos,
            reasoning_start_token_ids=token_ids(start),
            natural_reasoning_end_token_ids=token_ids(natural_end),
            reasoning_end_token_ids=token_ids(forced_end),
        )
        cases = zip(
            history.tolist(), totals.tolist(), drafts.tolist(), budgets.tolist(), strict=True
        )
        expected = [
            forced_token(committed[:total] + drafted[1 : 1 + depth], budget)
            for committed, total, drafted, budget in cases
            for depth in range(rows)
        ]
        assert logits.cpu().argmax(dim=1).tolist() == expected
        assert set(expected) == {0, 1, 2, 3}


@pytest.mark.parametrize(("top", "chosen"), [(0, 0), (70, 0), (0, 3), (2, 3), (20, 3)])
def test_logprobs(versions, device, ints, put, top, chosen):
    logits = torch.randn(4, VOCAB).to(device)
    sampled = ints(0, VOCAB, 4, dtype=int64)
    state = SimpleNamespace(
        token_ids=SimpleNamespace(gpu=ints(0, VOCAB, 3, 8)),
        num_token_ids=SimpleNamespace(gpu=put([3, 0, 1])),
    )
    states = put([2, 1, 0, 0, 1, 1], int64)  # Adaptive verification hands over more than rows.
    assert_same(
        versions("sample.logprob"),
        lambda m: m.compute_topk_scores(logits, top, sampled, None, state, states, chosen)[:3],
    )


def test_nan_count(versions, device):
    logits = torch.randn(3, VOCAB).add(torch.tensor([[9.0], [0.0], [-9.0]])).sqrt().to(device)
    (counts,) = assert_same(versions("metrics.logits"), lambda m: [m.get_num_nans(logits)])
    assert counts[0] == 0 and counts[2] == VOCAB


def test_sampling_mask(versions, device, put):
    # Rows keep from a few tokens, which fit the list of ids, to most, which need the bits.
    kept = torch.rand(5, VOCAB) < torch.tensor([0.001, 0.9, 0.002, 0.5, 0.001])[:, None]
    logits = torch.where(kept, 0.0, float("-inf")).to(device)
    sampled = put([2, 0, 1])
    starts = put([0, 3, 4, 5, 5])  # Longer than the batch needs, as a padded buffer is.

    def run(module):
        tensors = module.SamplingMaskTensors.from_logits(logits, starts, sampled, 50, 3)
        return map(torch.from_numpy, tensors.tolists(sampled.cpu().numpy())[:2])

    token_ids, _ = assert_same(versions("sample.output"), run)
    assert token_ids.tolist() == kept[[0, 1, 4]].nonzero()[:, 1].tolist()


def test_placeholder_drafts_are_marked(versions, device, ints):
    rows = 70
    arguments = dict(
        input_ids=ints(0, 99, 200),
        positions=ints(0, 40, 200, dtype=int64),
        logits_indices=ints(0, 200, rows, dtype=int64),
        expanded_idx_mapping=ints(0, 8, rows, dtype=int64),
        expanded_local_pos=ints(0, 4, rows),
        prefill_len=ints(0, 40, 8),
    )
    drafts, _ = assert_same(
        versions("spec_decode.rejection_sampler"), lambda m: m.gather_draft_sampled(**arguments)
    )
    assert 0 < (drafts == -1).sum() < rows


def test_draft_budget(versions, device, ints):
    confidence = (ints(0, 5, 100, 4) / 4).float()  # Coarse, so that ties span tiles.
    states = torch.randperm(100).to(device)
    scheduled = ints(0, 5, 100)

    def run(module):
        capacities = scheduled.clone()
        module.assign_draft_token_budget(confidence, states, capacities, 77, ints(0, 1, 400))
        return [capacities]

    (capacities,) = assert_same(versions("spec_decode.adaptive_verification"), run)
    assert capacities.sum() == 77
