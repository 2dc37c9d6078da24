"""ModelSlim's older conversions serve as its newest does."""

import pytest

from tests.support import latent, quantised, routed
from tests.support.engine import Engine, greedy
from tests.support.quantised import CONVERSIONS
from tests.support.reference import assert_same_drafts, random_prompts

pytestmark = pytest.mark.nightly


def answers_and_drafts(folder, speculation):
    options = dict(dtype="float16", enforce_eager=True, max_num_batched_tokens=64, max_num_seqs=2)
    with Engine(folder, speculative_config=speculation, **options) as engine:
        engine.watch()
        (answer,) = engine.tokens(random_prompts([9]), greedy(4))
        return answer.logprobs, engine.drafts()


@pytest.fixture(scope="module")
def newest(checkpoints):
    source = latent.write(checkpoints, "v3")
    folder = quantised.modelslim(checkpoints, source, latent.RECIPE)
    speculation, _ = routed.speculation(checkpoints, "mtp", source, tokens=1)
    return folder, speculation, answers_and_drafts(folder, speculation)


@pytest.mark.parametrize("conversion", CONVERSIONS)
def test_the_target_and_its_mtp_layer_are_unchanged(newest, tmp_path, conversion):
    source, speculation, (expected_logprobs, expected_drafts) = newest
    folder = quantised.as_saved_by(conversion, source, tmp_path)
    logprobs, drafts = answers_and_drafts(folder, speculation)
    assert logprobs == expected_logprobs
    assert_same_drafts(drafts, expected_drafts, exact=True)
