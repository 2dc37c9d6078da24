"""docs/support.md and docs/models.md show what the code serves, and nothing else."""

import re

from tests.support.manual import DOCS
from vllm_ascend.attention.dense.limits import HEAD_SIZES
from vllm_ascend.deployment import support
from vllm_ascend.deployment.settings.rules import Ignored, Refused
from vllm_ascend.models.families import FAMILIES


def table(heading, page="support.md"):
    text = (DOCS / page).read_text()
    rows = re.search(rf"^\| {heading} \|.*\n.*\n((?:\|.*\n)+)", text, re.MULTILINE)[1]
    return dict([cell.strip() for cell in row.split("|")[1:3]] for row in rows.splitlines())


def listed(values):
    return ", ".join(map(str, values)) or "off"


def test_families():
    families = {family.name: f"`{family.architecture}`" for family in FAMILIES.values()}
    assert table("Family", "models.md") == families


def test_features():
    assert table("Kind") == {
        "Models": listed(support.MODEL_FEATURES),
        "Attention": listed(support.ATTENTION_FEATURES),
        "Head sizes": listed(HEAD_SIZES),
        "Experts": listed(support.ROUTING_FEATURES),
        "Formats": listed(support.FORMATS),
        "Quantised checkpoints": listed(support.QUANTIZATIONS),
        "Speculative methods": listed(support.METHODS),
    }


def test_refused_settings(every_setting):
    rows = table("Refused").items()
    shown = {flag: served for flags, served in rows for flag in re.findall("`(.*?)`", flags)}
    refused = {each.flag: each.rule for each in every_setting if isinstance(each.rule, Refused)}
    assert shown == {
        flag: f"any but {listed(rule.only)}" if rule.only else listed(rule.values)
        for flag, rule in refused.items()
    }


def test_the_examples_of_ignored_settings(every_setting):
    shown = {flag for flags in table("Ignored") for flag in re.findall("`(.*?)`", flags)}
    assert shown and shown <= {
        each.flag for each in every_setting if isinstance(each.rule, Ignored)
    }
