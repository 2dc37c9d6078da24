import pytest

from vllm_ascend.cli.check.drafts import speculative_config

GIVEN = {"method": "dspark", "num_speculative_tokens": 7, "enable_adaptive_verification": True}


def test_the_configuration_given_is_the_one_checked():
    assert speculative_config(GIVEN, {"model": "D"}) == GIVEN | {"model": "D"}
    assert speculative_config({"model": "D"}, {}) == {"model": "D"}
    defaults = {"num_speculative_tokens": 4}
    assert speculative_config(None, {"model": "D"}) == defaults | {"model": "D"}


def test_a_contradiction_or_no_draft_is_an_error():
    with pytest.raises(ValueError, match="num_speculative_tokens 7, and a flag .* has 3"):
        speculative_config(GIVEN, {"model": "D", "num_speculative_tokens": 3})
    with pytest.raises(ValueError, match="no draft"):
        speculative_config(None, {})
