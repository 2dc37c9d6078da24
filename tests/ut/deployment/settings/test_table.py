"""The table against vLLM's classes. After an upgrade, these tests list what is new or gone."""

import dataclasses
import typing

import pytest
from vllm import EngineArgs
from vllm.config import SpeculativeConfig, VllmConfig, WatchdogConfig, speculative
from vllm.utils.argparse_utils import FlexibleArgumentParser

from tests.support.disaggregation import NO_VERIFYING, ONLY_CONTEXT
from tests.support.speculative_options import (
    CASES,
    INT8_CACHE,
    SHARDED_DRAFT,
    UNBALANCED_DRAFT,
    V4_RELEASE,
)
from vllm_ascend.deployment.settings.rules import Ignored, Nested, Refused, Served
from vllm_ascend.deployment.settings.table import FLAGS, TABLE, rules_of
from vllm_ascend.spec_decode import configs


def nested_classes(annotation):
    if dataclasses.is_dataclass(annotation) and annotation.__module__.startswith("vllm.config"):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from nested_classes(argument)


def classes_under(owner):
    yield owner
    rules = rules_of(owner) if owner.__name__ in TABLE else {}
    for field in dataclasses.fields(owner):
        if isinstance(rules.get(field.name), Nested):
            (nested,) = nested_classes(field.type)
            yield from classes_under(nested)


# Their nested classes are not configs that a user fills in.
OPAQUE = {"limit_per_prompt", "target_model_config", "target_parallel_config"}
OPAQUE |= {"draft_model_config", "draft_parallel_config"}


def faults(owner):
    rules = TABLE.get(owner.__name__, [])
    named = [name for rule in rules for name in rule.fields.split()]
    fields = {field.name: field for field in dataclasses.fields(owner)}
    for name in fields:
        if named.count(name) != 1:
            yield f"{owner.__name__}.{name} has {named.count(name)} classes"
            continue
        is_covered = name in OPAQUE or isinstance(rules_of(owner)[name], Nested | Ignored | Refused)
        if any(nested_classes(fields[name].type)) and not is_covered:
            yield f"{owner.__name__}.{name} hides the fields of a nested config"
    yield from (f"{owner.__name__} has no {name}" for name in named if name not in fields)


def test_every_field_has_one_class_and_every_class_a_field():
    owners = set(classes_under(VllmConfig))
    assert [fault for owner in owners for fault in faults(owner)] == []
    assert {owner.__name__ for owner in owners} == TABLE.keys()


def test_the_guard_fails_after_an_upgrade():
    fields = [("timeout", int), ("check_interval", WatchdogConfig), ("new_flag", bool)]
    assert list(faults(dataclasses.make_dataclass("WatchdogConfig", fields))) == [
        "WatchdogConfig.check_interval hides the fields of a nested config",
        "WatchdogConfig.new_flag has 0 classes",
        "WatchdogConfig has no dump_dir",
    ]


def test_messages_name_flags_that_set_their_fields(every_setting):
    flags = EngineArgs.add_cli_args(FlexibleArgumentParser())._option_string_actions
    named = [each for each in every_setting if isinstance(each.rule, Ignored | Refused)]
    assert FLAGS.keys() <= {each.path for each in named}
    assert len({each.flag for each in named}) == len(named)
    unknown = {each.flag for each in named if each.flag.partition(".")[0] not in flags}
    assert unknown == {"load_config.device"}  # It has no flag.


@pytest.mark.parametrize(
    ("name", "choices"),
    [
        ("rejection_sample_method", speculative.RejectionSampleMethod),
        ("draft_sample_method", speculative.DraftSampleMethod),
    ],
)
def test_no_choice_of_a_speculative_option_is_new(name, choices):
    assert set(rules_of(SpeculativeConfig)[name].values) == set(typing.get_args(choices))


def test_each_speculators_own_options_have_a_class():
    ours = [each for name, each in vars(configs).items() if name.startswith("Ascend")]
    options = {option for each in ours for option in each.supported_options}
    assert "dspark_draft_topk" in options
    rules = rules_of(SpeculativeConfig)
    assert [name for name in options if not isinstance(rules.get(name), Served | Refused)] == []


def test_each_served_speculative_value_runs_in_an_engine():
    """tests/e2e/test_speculative_options.py starts an engine for each case, and checks it."""
    configs = [*(case.options for case in CASES.values()), V4_RELEASE, INT8_CACHE, SHARDED_DRAFT]
    configs += [NO_VERIFYING, ONLY_CONTEXT, UNBALANCED_DRAFT]
    missing = []
    for name, rule in rules_of(SpeculativeConfig).items():
        run = [config[name] for config in configs if name in config]
        if isinstance(rule, Served | Refused):
            missing += [(name, value) for value in rule.values if value not in run]
        if isinstance(rule, Served | Nested) and not run:
            missing.append(name)
    assert missing == []
