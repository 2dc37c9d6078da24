"""Every sampling option, with and without speculation, against transformers' logits."""

import json
import math

import pytest
import torch
from vllm import SamplingParams
from vllm.sampling_params import StructuredOutputsParams

from tests.support.checkpoints import END_THINK, EOS, FAVOURITES, THINK, VOCAB, byte_tokenizer
from tests.support.engine import EXACT, Engine, greedy
from tests.support.reference import NEAR_TIE, random_prompts

DRAFTS = 3
TOLERANCE = 2e-3 if EXACT else NEAR_TIE
PROMPTS = random_prompts([5, 9, 14, 30])
ACCEPTED = "vllm:spec_decode_num_accepted_tokens"
DRAFTED = "vllm:spec_decode_num_draft_tokens"
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Oslo"]}, "rain": {"type": "boolean"}},
    "required": ["city", "rain"],
    "additionalProperties": False,
}
# Chi-squared with 9 degrees of freedom exceeds this once in 10,000 times.
BINS, CRITICAL = 10, 33.7


@pytest.fixture(scope="module")
def model(checkpoints):
    return checkpoints.models[checkpoints.target()]


@pytest.fixture(scope="module", params=["plain", "dflash", "ngram"])
def method(request):
    """DFlash samples its drafts here. N-gram drafts are greedy, and we can dictate them."""
    return request.param


@pytest.fixture(scope="module")
def engine(checkpoints, method):
    target = checkpoints.target()
    speculation = None if method == "plain" else checkpoints.speculation(method, target, DRAFTS)
    if method == "ngram":
        speculation.update(prompt_lookup_min=1, prompt_lookup_max=8)
    with Engine(
        target,
        speculative_config=speculation,
        max_num_seqs=20,
        reasoning_parser="qwen3",
        structured_outputs_config={"backend": "xgrammar", "disable_any_whitespace": True},
    ) as engine:
        yield engine


@torch.no_grad()
def reference_logits(model, prompt, answers):
    """The logits from which each token of each answer, all of one length, was chosen."""
    tokens = torch.tensor([prompt + answer[:-1] for answer in answers])
    return model(tokens).logits[:, len(prompt) - 1 :]


def penalised(logits, prompt, output):
    seen = torch.bincount(torch.tensor(prompt + output), minlength=VOCAB) > 0
    counts = torch.bincount(torch.tensor(output, dtype=torch.int64), minlength=VOCAB)
    logits = torch.where(seen, torch.where(logits > 0, logits / 1.3, logits * 1.3), logits)
    return logits - 0.4 * counts - 0.7 * (counts > 0)


def without(logits, tokens):
    return logits.index_fill(0, torch.tensor(tokens, dtype=torch.int64), -torch.inf)


def without_bad_words(logits, prompt, output):
    return without(logits, [65, 66] if output[-1:] == [65] else [66])


ALLOWED = [7, 65, 66, 200]
# Each option, and what it should do to the logits given the prompt and the output so far.
PROCESSORS = {
    "penalties": (
        dict(repetition_penalty=1.3, frequency_penalty=0.4, presence_penalty=0.7),
        penalised,
    ),
    "logit_bias": (
        dict(logit_bias={7: 2.0, 0: -3.0}),
        lambda logits, *_: logits + 2 * torch.eye(VOCAB)[7] - 3 * torch.eye(VOCAB)[0],
    ),
    "allowed_token_ids": (
        dict(allowed_token_ids=ALLOWED),
        lambda logits, *_: without(logits, sorted(set(range(VOCAB)) - set(ALLOWED))),
    ),
    "bad_words": (
        dict(bad_words=[byte_tokenizer().decode(word) for word in ([66], [65, 65])]),
        without_bad_words,
    ),
}


def test_processors_change_greedy_choices_as_specified(engine, model):
    """All in one batch, so that a request's option must reach its own rows only."""
    cases = [(prompt, name) for prompt in PROMPTS for name in (None, *PROCESSORS)]
    params = [greedy(**PROCESSORS[name][0]) if name else greedy() for _, name in cases]
    answers = engine.tokens([prompt for prompt, _ in cases], params)

    changed = set()
    for (prompt, name), answer in zip(cases, answers, strict=True):
        for step, raw in enumerate(reference_logits(model, prompt, [answer])[0]):
            logits = PROCESSORS[name][1](raw, prompt, answer[:step]) if name else raw
            assert logits.max() - logits[answer[step]] <= TOLERANCE, (name, step)
            if raw.max() - raw[answer[step]] > TOLERANCE:
                changed.add(name)
    assert changed == set(PROCESSORS)


def test_min_tokens_holds_back_the_end(engine):
    params = [
        SamplingParams(temperature=0, logit_bias={EOS: 100}, min_tokens=count) for count in range(7)
    ]
    answers = engine.tokens([PROMPTS[0]] * len(params), params)
    assert [answer.index(EOS) for answer in answers] == list(range(7))


def expected_distribution(logits, temperature, min_p=0.0, top_k=VOCAB, top_p=1.0):
    """Probabilities in descending order, with their tokens."""
    probabilities, tokens = (logits.double() / temperature).softmax(-1).sort(descending=True)
    probabilities *= probabilities >= min_p * probabilities[..., :1]
    probabilities[..., top_k:] = 0
    probabilities /= probabilities.sum(-1, keepdim=True)
    probabilities *= probabilities.cumsum(-1) - probabilities < top_p
    return probabilities / probabilities.sum(-1, keepdim=True), tokens


def seeded_answers(engine, prompt, **options):
    params = [
        SamplingParams(seed=seed, max_tokens=21, ignore_eos=True, **options) for seed in range(60)
    ]
    return engine.tokens([prompt] * len(params), params)


def misfit(engine, model, **options):
    return misfit_of(seeded_answers(engine, PROMPTS[1], **options), model, PROMPTS[1], **options)


def misfit_of(answers, model, prompt, **options):
    """Chi-squared of 1,200 seeded tokens, and the share of them that the options rule out.

    Each token is mapped to a random point of its interval in the reference's cumulative
    distribution. Those points are uniform exactly when tokens follow that distribution.
    """
    requests = len(answers)
    probabilities, tokens = expected_distribution(
        reference_logits(model, prompt, answers), **options
    )
    is_drawn = tokens == torch.tensor(answers)[..., None]
    # The first token comes from the prefill, never from a draft.
    width, end = (
        x[is_drawn].view(requests, -1)[:, 1:] for x in (probabilities, probabilities.cumsum(-1))
    )
    points = end - width * torch.rand(end.shape, generator=torch.Generator().manual_seed(0))
    observed, expected = points.clamp(0, 1).histc(BINS, 0, 1), points.numel() / BINS
    return ((observed - expected) ** 2 / expected).sum().item(), (width == 0).float().mean().item()


@pytest.mark.parametrize(
    "options",
    [
        dict(temperature=0.6),
        dict(temperature=1.5, top_k=2),
        dict(temperature=0.6, top_p=0.7),
        dict(temperature=0.8, min_p=0.2),
    ],
    ids=["unfiltered", "top_k", "top_p", "min_p"],
)
def test_samples_follow_the_targets_distribution(engine, model, method, options):
    accepted, drafted = engine.counter(ACCEPTED), engine.counter(DRAFTED)
    chi_squared, ruled_out = misfit(engine, model, **options)
    assert chi_squared < CRITICAL
    assert ruled_out <= (0.001 if EXACT else 0.03)  # Rounding moves tokens across a cut-off.
    if method != "plain":
        assert 20 < engine.counter(ACCEPTED) - accepted < engine.counter(DRAFTED) - drafted - 20


def test_the_distribution_test_fails_when_every_draft_is_accepted(engine, model, method):
    if method == "plain":
        pytest.skip("no drafts")

    def accept_at(rates):
        def switch(worker):
            sampler = worker.model_runner.rejection_sampler
            sampler.synthetic_conditional_rates = rates and torch.tensor(rates).to(worker.device)

        engine.on_workers(switch)

    accept_at([1.0] * DRAFTS)
    try:
        chi_squared, _ = misfit(engine, model, temperature=0.6)
    finally:
        accept_at(None)
    assert chi_squared > 2 * CRITICAL


def test_a_seed_gives_the_same_answer_in_any_batch(engine):
    params = [SamplingParams(seed=seed, max_tokens=16, ignore_eos=True) for seed in (1, -2, 2**40)]
    together = engine.tokens([PROMPTS[1]] * 3, params)
    assert len(set(map(tuple, together))) == 3
    assert engine.tokens([PROMPTS[1]] * 3, params) == together
    if EXACT:  # In bf16 the batch changes the logits' rounding.
        assert [engine.tokens([PROMPTS[1]], each)[0] for each in params] == together


def assert_logprobs(reported, tokens, logits, top=0, chosen=()):
    for entry, token, expected in zip(reported, tokens, logits.log_softmax(-1), strict=True):
        assert {token, *chosen} <= set(entry) and len(entry) >= top
        for key, value in entry.items():
            assert value.logprob == pytest.approx(expected[key].item(), abs=TOLERANCE)
        higher = expected - expected[token]
        assert (higher > TOLERANCE).sum() < entry[token].rank <= (higher >= -TOLERANCE).sum()
        if top:
            best = sorted((value.logprob for value in entry.values()), reverse=True)[:top]
            assert best == pytest.approx(expected.topk(top).values.tolist(), abs=TOLERANCE)


def test_logprobs_and_prompt_logprobs(engine, model):
    prompt, common = PROMPTS[2], dict(seed=0, max_tokens=12, ignore_eos=True)
    params = [
        SamplingParams(logprobs=5, prompt_logprobs=3, **common),
        SamplingParams(logprob_token_ids=[3, 300], **common),
    ]
    top, chosen = engine.generate([prompt] * 2, params)
    for result, wanted in ((top, dict(top=5)), (chosen, dict(chosen=(3, 300)))):
        answer = list(result.outputs[0].token_ids)
        logits = reference_logits(model, prompt, [answer])[0]
        assert_logprobs(result.outputs[0].logprobs, answer, logits, **wanted)
    logits = reference_logits(model, prompt[:1], [prompt[1:]])[0]
    assert_logprobs(top.prompt_logprobs[1:], prompt[1:], logits, top=3)


SPOILER = 300


@torch.inference_mode()
def spoil(worker, value):
    """One token's embedding becomes NaN, and the logits of a request that holds it `value`."""
    model = worker.model_runner.get_model()
    embedding = model.model.embed_tokens.weight.data[SPOILER]
    saved = embedding.clone()
    embedding.fill_(torch.nan)
    hook = model.logits_processor.register_forward_hook(
        lambda _module, _inputs, logits: logits.masked_fill(logits.isnan(), value)
    )
    worker.repair = torch.inference_mode()(lambda: (hook.remove(), embedding.copy_(saved)))


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_logits_that_are_not_finite_stay_in_their_request(engine, value):
    options = [
        dict(temperature=0),
        dict(temperature=0.6, top_k=20, top_p=0.95),
        dict(top_p=0.5, min_p=0.1, repetition_penalty=1.2),
        dict(logprob_token_ids=[3, 7]),
    ]
    params = [
        SamplingParams(seed=1, max_tokens=8, ignore_eos=True, logprobs=2, **each)
        for each in options
    ]
    spoilt = [[*prompt, SPOILER] for prompt in PROMPTS]
    healthy = [[token for token in prompt if token != SPOILER] for prompt in PROMPTS]
    expected = engine.tokens(healthy, params)
    engine.on_workers(lambda worker: spoil(worker, value))
    try:
        results = engine.generate(spoilt + healthy, params * 2)
    finally:
        engine.on_workers(lambda worker: bool(worker.repair()))
    answers = [result.outputs[0] for result in results]
    for answer in answers:
        assert len(answer.token_ids) == 8
        assert all(0 <= token < VOCAB for entry in answer.logprobs for token in entry)
    is_finite = [math.isfinite(answer.cumulative_logprob) for answer in answers]
    assert is_finite == [False] * 4 + [True] * 4
    assert [list(answer.token_ids) for answer in answers[4:]] == expected or not EXACT


def test_thinking_ends_at_its_budget(engine):
    budgets = list(range(2 * DRAFTS + 3))
    params = [greedy(16, thinking_token_budget=budget) for budget in budgets]
    answers = engine.tokens([[*PROMPTS[0], THINK]] * len(budgets), params)
    assert [answer.index(END_THINK) for answer in answers] == budgets


def as_json(**options):
    return SamplingParams(
        max_tokens=64, structured_outputs=StructuredOutputsParams(json=SCHEMA), **options
    )


def assert_follows_schema(tokens):
    assert tokens[-1] == EOS
    value = json.loads(byte_tokenizer().decode(tokens[:-1]))
    assert list(value) == ["city", "rain"]
    assert value["city"] in ("Paris", "Oslo") and isinstance(value["rain"], bool)


def test_structured_output_beside_free_text(engine):
    prompt = [*PROMPTS[0], THINK, END_THINK]
    params = [greedy(), as_json(temperature=0), *(as_json(seed=seed) for seed in range(6))]
    free, *structured = engine.tokens([prompt] * len(params), params)
    for answer in structured:
        assert_follows_schema(answer)
    assert len(set(map(tuple, structured))) > 1
    assert set(free) & set(FAVOURITES)


def test_the_grammar_starts_where_reasoning_ends_inside_a_draft_block(engine, method):
    """The prompt rehearses the answer, so n-gram drafts hold the end marker at each position.

    After the marker they go on with a token that only the grammar stops the target accepting.
    """
    filler = 7
    for budget in range(1, DRAFTS + 3):
        thought = [THINK, *[filler] * budget, END_THINK]
        params = as_json(temperature=0, thinking_token_budget=budget, logit_bias={filler: 100})
        accepted = engine.counter(ACCEPTED)
        (answer,) = engine.tokens([[*thought, *[filler] * DRAFTS, 9, THINK]], params)
        assert answer[: budget + 1] == thought[1:]
        assert_follows_schema(answer[budget + 1 :])
        if method == "ngram":
            assert engine.counter(ACCEPTED) - accepted >= min(budget, DRAFTS)
