"""What `speculator_options` makes of a configuration, and what it refuses."""

import pytest

from tests.support import latent
from tests.support.checkpoints import edit_config
from tests.support.planning import flags_of, run_plan
from vllm_ascend.spec_decode.configs import trained_block_advice

LOOKUP = {"lookup": True}


def speculation(checkpoints, target, kind, tokens, options):
    config = checkpoints.speculation(kind, target, tokens, speculator_options=options)
    return {key: value for key, value in config.items() if value is not None}


@pytest.mark.parametrize(
    ("kind", "given", "options", "positions", "lookahead"),
    [
        ("dflash", None, LOOKUP, 3, 4),
        ("dflash", None, LOOKUP | {"draft_tokens": 2}, 3, 3),
        ("dflash", 15, LOOKUP | {"draft_tokens": 3}, 15, 4),
        ("dspark", 15, LOOKUP | {"draft_tokens": 3}, 15, 3),
        ("eagle3", 15, LOOKUP | {"draft_tokens": 2}, 15, 2),
        ("eagle3", None, LOOKUP | {"draft_tokens": 2}, 2, 2),
        ("dflash", 3, {"lookup": False}, 3, 4),
    ],
)
def test_the_model_reserves_for_its_own_tokens(
    configure, checkpoints, target, kind, given, options, positions, lookahead
):
    config = configure(
        target, speculative_config=speculation(checkpoints, target, kind, given, options)
    )
    assert config.uniform_decode_query_len == positions + 1
    assert config.num_lookahead_tokens == lookahead
    spec = config.speculative_config
    assert trained_block_advice(spec) is None
    assert ("Lookup" in spec.speculator_config.speculator_class) == options["lookup"]


def test_a_long_block_is_told_to_leave_the_rest_to_lookup(configure, checkpoints, target):
    config = configure(
        target, speculative_config=speculation(checkpoints, target, "dflash", 15, LOOKUP)
    )
    advice = trained_block_advice(config.speculative_config)
    assert advice.endswith('Set "draft_tokens" in speculator_options to 3.')


def test_several_mtp_modules_limit_the_passes_alone(configure, checkpoints, tmp_path):
    target = edit_config(latent.write(checkpoints, "v3"), tmp_path, num_nextn_predict_layers=2)

    def with_passes(passes):
        options = LOOKUP | {"draft_tokens": passes}
        config = dict(method="mtp", num_speculative_tokens=7, speculator_options=options)
        return configure(target, speculative_config=config, skip_tokenizer_init=True)

    assert with_passes(1).num_lookahead_tokens == 1
    with pytest.raises(ValueError, match='Set "draft_tokens" in speculator_options to 1'):
        with_passes(2)


@pytest.mark.parametrize(
    ("options", "sentence"),
    [
        ({"draft_tokens": 2}, 'Add "lookup": true, or set num_speculative_tokens to 2'),
        (LOOKUP | {"draft_tokens": 0}, '"draft_tokens" is 0. Use a whole number of at least 1'),
        (LOOKUP | {"draft_tokens": "2"}, '"draft_tokens" is "2". Use a whole number'),
        (LOOKUP | {"draft_tokens": 2.5}, '"draft_tokens" is 2.5. Use a whole number'),
        (LOOKUP | {"draft_tokens": True}, '"draft_tokens" is true. Use a whole number'),
        (LOOKUP | {"draft_tokens": 4}, "Lower it, or raise num_speculative_tokens."),
        ({"lookup": "false"}, '"lookup" is "false". Use true or false, without quotes.'),
        ({"look_up": True}, 'has no key "look_up". Use lookup or draft_tokens.'),
    ],
)
def test_plan_refuses_bad_values(checkpoints, target, options, sentence):
    config = speculation(checkpoints, target, "dflash", 3, options)
    assert sentence in run_plan(target, *flags_of({"speculative_config": config}))


@pytest.mark.parametrize(
    ("kind", "changes", "sentence"),
    [
        ("ngram", {}, "Remove them, or use dflash, dspark, eagle3 or mtp."),
        ("dspark", {"enable_adaptive_verification": True}, "Remove one of them."),
    ],
)
def test_plan_refuses_what_lookup_cannot_join(checkpoints, target, kind, changes, sentence):
    config = checkpoints.speculation(kind, target) | changes | {"speculator_options": LOOKUP}
    assert sentence in run_plan(target, *flags_of({"speculative_config": config}))
