"""Every served value of a speculative option, each step against the rule that it names."""

import math
import shutil
from types import SimpleNamespace

import pytest
import torch
from vllm import SamplingParams

from tests.e2e.test_sampling import CRITICAL, misfit
from tests.support import latent, quantised, releases
from tests.support.engine import EXACT, Engine, greedy
from tests.support.reference import (
    assert_greedy,
    draft_logits,
    median_draft_error,
    random_prompts,
    tolerance,
    worst_draft_error,
)
from tests.support.speculative_options import CASES

pytestmark = pytest.mark.software_npu  # Each step is compared exactly.


def quantise(checkpoints, folder, method):
    formats = {"fp8": releases.FP8, "mxfp8": releases.MXFP8, "modelopt": releases.MODELOPT}
    if format := formats.get(method):
        release = releases.write(folder, f"{folder}-{method}", format)
        checkpoints.models[release.folder] = release.reference(checkpoints.models[folder])
        return release.folder
    if method == "ascend":
        return quantised.modelslim(checkpoints, folder, {"self_attn|mlp": quantised.DYNAMIC})
    checkpoints.models[folder].model = SimpleNamespace(layers=[])  # It looks there for experts.
    return quantised.compressed(checkpoints, folder, dynamic=True)


def prepare(checkpoints, options, tmp_path):
    """The target's folder, its --speculative-config, and the references of target and draft."""
    options, models = dict(options), checkpoints.models
    if options["method"] == "mtp":
        target = latent.write(checkpoints, "glm-5")
        return target, options, models[target], models[target, "mtp"]
    target = checkpoints.target()
    model, draft = models[target], None
    if kind := options.get("model"):
        options["model"] = checkpoints.draft(kind, target)
        if method := options.get("quantization"):
            options["model"] = quantise(checkpoints, options["model"], method)
        draft = models[options["model"]]
    elif kind := options.get("subfolder"):
        folder = checkpoints.draft(kind, target)
        target, draft = str(shutil.copytree(target, tmp_path / "target")), models[folder]
        shutil.copytree(folder, f"{target}/{kind}")
    return target, options, model, draft


def matching(drafted, logits):
    """How many drafts are the target's own choices, before the first that is not."""
    choices = logits.argmax(-1).tolist()
    return next((i for i, token in enumerate(drafted) if token != choices[i]), len(drafted))


def fly(drafted, logits, options):
    """A wrong draft stays if the target was unsure, and agrees with a window of those after it."""
    window, top = options["fly_window_size"], options["fly_entropy_top_k"]
    kept = matching(drafted, logits)
    while kept + window < len(drafted):
        entropy = torch.special.entr(logits[kept].topk(top).values.softmax(-1)).sum()
        following = matching(drafted[kept + 1 :], logits[kept + 1 :])
        if entropy / math.log(top) < options["fly_entropy_threshold"] or following < window:
            break
        kept += 1 + following
    return kept


def accepted(drafted, logits, options):
    method = options.get("rejection_sample_method")
    if method == "fly":
        return fly(drafted, logits, options)
    if rates := options.get("synthetic_acceptance_rates"):
        return int(sum(rates))  # Each is 0 or 1.
    return int(options["synthetic_acceptance_length"]) - 1


@torch.no_grad()
def assert_lossy_steps(model, prompts, answers, drafts, options):
    """Each step keeps the drafts that its rule accepts, and adds the target's next token."""
    lossy_steps = 0
    for prompt, answer in zip(prompts, answers, strict=True):
        done = 1
        while done < len(answer):
            context = prompt + answer[:done]
            drafted, _ = drafts[tuple(context)]
            logits = model(torch.tensor([context + drafted])).logits[0, len(context) - 1 :]
            kept = accepted(drafted, logits, options)
            step = [*drafted[:kept], logits[kept].argmax().item()][: len(answer) - done]
            assert answer[done : done + len(step)] == step
            lossy_steps += kept > matching(drafted, logits)
            done += len(step)
    assert lossy_steps


def assert_lookups(drafts, options):
    """A draft starts with what followed the longest suffix that occurs earlier."""
    sizes, found = range(options["prompt_lookup_max"], options["prompt_lookup_min"] - 1, -1), 0
    for context, (drafted, _) in drafts.items():
        for n in sizes:
            starts = [i for i in range(len(context) - n) if context[i : i + n] == context[-n:]]
            if starts:
                assert drafted[0] in {context[start + n] for start in starts}
                found += 1
                break
    assert found


def assert_drafts(draft, model, drafts, options):
    assert drafts
    if draft is None:
        assert_lookups(drafts, options)
    elif options.get("quantization"):  # int8 and 16 bits. A wrong scale errs by several times this.
        assert median_draft_error(draft, model, drafts) < tolerance(exact=False)
    elif options.get("draft_sample_method") != "probabilistic":
        for context, (tokens, _) in drafts.items():
            assert tokens == draft_logits(draft, model, list(context), tokens).argmax(-1).tolist()
    elif top := options.get("dspark_draft_topk"):
        for context, (tokens, logits) in drafts.items():
            logits = torch.tensor(logits)
            expected, kept = draft_logits(draft, model, list(context), tokens), logits.isfinite()
            assert kept.sum(-1).tolist() == [top] * len(tokens)
            assert (logits - expected)[kept].abs().max() < tolerance(EXACT)
    elif options.get("index_share_for_mtp_iteration"):
        # Later passes repeat the first one's keys, whereas the reference chooses anew.
        first = {context: (tokens[:1], logits[:1]) for context, (tokens, logits) in drafts.items()}
        assert worst_draft_error(draft, model, first) < tolerance(EXACT)
        assert tolerance(EXACT) < worst_draft_error(draft, model, drafts) < math.inf
    else:
        assert worst_draft_error(draft, model, drafts) < tolerance(EXACT)


def assert_draft_temperature(engine, scale, temperature=2.0):
    """Of three scales, the given one must explain the sampled drafts best."""
    options = dict(temperature=temperature, max_tokens=12, ignore_eos=True)
    engine.drafts()
    engine.tokens(
        random_prompts([5]) * 20, [SamplingParams(seed=seed, **options) for seed in range(20)]
    )
    drafts = engine.drafts().values()
    tokens = torch.cat([torch.tensor(tokens) for tokens, _ in drafts])
    logits = torch.cat([torch.tensor(logits) for _, logits in drafts])
    losses = {
        each: torch.nn.functional.cross_entropy(logits / (temperature * each), tokens)
        for each in (scale / 2, scale, scale * 2)
    }
    assert min(losses, key=losses.get) == scale


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.nightly if case.nightly else ())
        for name, case in CASES.items()
    ],
)
def test_case(checkpoints, prompts, tmp_path, name):
    case, prompts = CASES[name], prompts[:4]
    target, options, model, draft = prepare(checkpoints, case.options, tmp_path)
    verification = options.get("rejection_sample_method")
    with Engine(target, speculative_config=options, **{"max_num_seqs": 4} | case.engine) as engine:
        engine.watch()
        answers = engine.tokens(prompts, greedy(40 if verification == "fly" else 16))
        drafts = engine.drafts()
        assert engine.counter("vllm:spec_decode_num_accepted_tokens") > 0
        if verification == "block":
            chi_squared, ruled_out = misfit(engine, model, temperature=0.6)
            assert chi_squared < CRITICAL and ruled_out == 0
        if scale := options.get("draft_temperature_scale"):
            assert_draft_temperature(engine, scale)
    if verification in ("fly", "synthetic"):
        assert_lossy_steps(model, prompts, answers, drafts, options)
    else:
        assert_greedy(model, prompts, answers, exact="dtype" not in case.engine)
    assert_drafts(draft, model, drafts, options)
