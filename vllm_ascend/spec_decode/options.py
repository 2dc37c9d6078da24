"""Our keys of `speculator_options`, and what they leave for the draft model to do."""

import copy
import json

from vllm.config import SpeculativeConfig

KEYS = ("lookup", "draft_tokens")


def uses_lookup(spec: SpeculativeConfig | None) -> bool:
    return spec is not None and bool((spec.speculator_options or {}).get("lookup"))


def given_draft_tokens(spec: SpeculativeConfig) -> int | None:
    return (spec.speculator_options or {}).get("draft_tokens")


def model_draft_tokens(spec: SpeculativeConfig) -> int:
    """How many of the positions in a step the draft model proposes."""
    return given_draft_tokens(spec) or spec.num_speculative_tokens


def lookup_only_tokens(spec: SpeculativeConfig) -> int:
    return spec.num_speculative_tokens - model_draft_tokens(spec)


def setting_of_drafts(spec: SpeculativeConfig) -> str:
    """What to change so that the model drafts fewer tokens."""
    if uses_lookup(spec):
        return '"draft_tokens" in speculator_options'
    return "num_speculative_tokens"


def as_the_model_drafts(spec: SpeculativeConfig) -> SpeculativeConfig:
    """A copy without the positions that lookup alone fills."""
    num_tokens = model_draft_tokens(spec)
    narrowed = copy.copy(spec)
    narrowed.num_speculative_tokens = num_tokens
    if schedule := spec.num_speculative_tokens_per_batch_size:
        narrowed.num_speculative_tokens_per_batch_size = [
            (first, last, min(tokens, num_tokens)) for first, last, tokens in schedule
        ]
    return narrowed


def uses_several_modules(spec: SpeculativeConfig) -> bool:
    """Whether each of the model's passes runs an MTP module of its own."""
    if spec.method != "mtp" or spec.num_mtp_modules() == 1:
        return False
    return as_the_model_drafts(spec).use_multi_module_mtp()


def check_options(spec: SpeculativeConfig) -> None:
    """It runs before `num_speculative_tokens` gets its default, which the options decide."""
    options = spec.speculator_options or {}
    for key in options:
        if key not in KEYS:
            raise ValueError(f'speculator_options has no key "{key}". Use {" or ".join(KEYS)}.')
    if not isinstance(lookup := options.get("lookup", False), bool):
        raise ValueError(f'"lookup" is {json.dumps(lookup)}. Use true or false, without quotes.')
    if lookup and spec.enable_adaptive_verification:
        raise ValueError(
            'enable_adaptive_verification has no confidence for the tokens that "lookup" '
            "proposes. Remove one of them."
        )

    draft_tokens = given_draft_tokens(spec)
    if draft_tokens is None:
        return
    if type(draft_tokens) is not int or draft_tokens < 1:
        raise ValueError(
            f'"draft_tokens" is {json.dumps(draft_tokens)}. Use a whole number of at least 1, '
            "without quotes, or the method ngram for no draft model."
        )
    if not lookup:
        raise ValueError(
            '"draft_tokens" leaves the other positions to lookup. Add "lookup": true, or set '
            f"num_speculative_tokens to {draft_tokens} in its place."
        )
    if draft_tokens > (spec.num_speculative_tokens or draft_tokens):
        raise ValueError(
            f'"draft_tokens" {draft_tokens} is more than the {spec.num_speculative_tokens} that a '
            "step verifies. Lower it, or raise num_speculative_tokens."
        )
