"""Qwen3's vocabulary and length under --max-logprobs."""

import numpy as np
import pytest
from vllm import SamplingParams
from vllm.exceptions import VLLMValidationError
from vllm.platforms import current_platform

from tests.support.checkpoints import VOCAB, edit_config
from tests.support.planning import run_plan
from vllm_ascend.deployment.memory import logprobs


@pytest.fixture
def wide(target, tmp_path):
    return edit_config(target, tmp_path, vocab_size=151_936, dtype="bfloat16")


def validate(**options):
    current_platform.validate_request({}, SamplingParams(**options))


def test_a_request_gets_what_the_reserve_holds(configure, wide):
    most = logprobs.limits(configure(wide, max_logprobs=-1)).prompt
    assert most > 1000
    validate(logprobs=-1, prompt_logprobs=most)
    too_wide = np.zeros((2, most + 1), dtype=np.int32)
    for options in dict(prompt_logprobs=-1), dict(prompt_logprob_token_ids=too_wide):
        with pytest.raises(VLLMValidationError, match=f"holds {most}.*--max-model-len"):
            validate(**options)


def test_verification_multiplies_an_answers_rows(configure, wide):
    speculation = {"method": "ngram", "num_speculative_tokens": 7}
    configure(wide, max_logprobs=-1, speculative_config=speculation)
    with pytest.raises(VLLMValidationError, match="logprobs asks for 151936.*--max-num-seqs"):
        validate(logprobs=-1)
    configure(wide, max_logprobs=-1, speculative_config=speculation, max_num_seqs=32)
    validate(logprobs=-1)


def test_more_than_the_vocabulary(configure, target):
    configure(target, max_logprobs=1000)
    validate(logprobs=VOCAB, prompt_logprobs=VOCAB)
    with pytest.raises(VLLMValidationError, match=f"the vocabulary has {VOCAB}"):
        validate(logprobs=VOCAB + 1)


def test_the_default_is_never_narrowed(configure, wide):
    assert logprobs.reserve(configure(wide, long_prefill_token_threshold=1)) == 0
    validate(logprobs=20, prompt_logprobs=20)


def test_the_plan_counts_the_reserve_and_names_the_limits(wide):
    flags = wide, "--card-gib", 16
    usual, unlimited = run_plan(*flags), run_plan(*flags, "--max-logprobs", -1)
    assert 2 < usual["memory"]["kv_cache_gib"] - unlimited["memory"]["kv_cache_gib"] <= 4
    (note,) = unlimited["notes"]
    assert "may ask for 151936 logprobs and" in note
