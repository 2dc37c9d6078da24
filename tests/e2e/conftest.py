import functools

import pytest

from tests.support.engine import EXACT, Engine
from tests.support.reference import assert_greedy, random_prompts

# One token, a verification's worth, longer than a window and a draft's table, and two blocks.
PROMPTS = random_prompts([5, 40, 1, 130, 17, 4])


@pytest.fixture(scope="session")
def prompts():
    return PROMPTS


@pytest.fixture(scope="session")
def eager_run(checkpoints):
    """The tokens and drafts of one card without graphs, which every other run must repeat."""

    @functools.cache
    def run(target, draft):
        speculation = checkpoints.speculation(draft, target) if draft else None
        with Engine(target, speculative_config=speculation, enforce_eager=True) as engine:
            engine.watch()
            answers = engine.tokens(PROMPTS)
            assert_greedy(checkpoints.models[target], PROMPTS, answers, EXACT)
            return answers, engine.drafts()

    return run
