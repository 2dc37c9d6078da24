"""docs/support.md shows the support table, and nothing else."""

import re
from pathlib import Path

from vllm import EngineArgs
from vllm.utils.argparse_utils import FlexibleArgumentParser

from vllm_ascend import support

PAGE = (Path(__file__).parents[3] / "docs/support.md").read_text()


def table(heading):
    rows = re.search(rf"^\| {heading} \|.*\n.*\n((?:\|.*\n)+)", PAGE, re.MULTILINE)[1]
    return dict([cell.strip() for cell in row.split("|")[1:3]] for row in rows.splitlines())


def listed(values):
    return ", ".join(map(str, values)) or "off"


def test_families():
    families = support.FAMILIES | support.MEDIA_FAMILIES
    assert table("Family") == {name: f"`{arch}`" for arch, name in families.items()}


def test_features():
    assert table("Kind") == {
        "Models": listed(support.MODEL_FEATURES),
        "Attention": listed(support.ATTENTION_FEATURES),
        "Head sizes": listed(support.HEAD_SIZES),
        "Experts": listed(support.ROUTING_FEATURES),
        "Formats": listed(support.FORMATS),
        "W8A8 checkpoints": listed(support.QUANTIZATIONS),
        "Speculative methods": listed(support.METHODS),
    }


def test_settings():
    rows = table("Setting").items()
    shown = {name: served for names, served in rows for name in re.findall("`(.*?)`", names)}
    settings = support.SETTINGS | support.DRAFT_SETTINGS
    assert shown == {name: listed(setting.allowed) for name, setting in settings.items()}


def test_each_setting_is_a_flag_of_vllms():
    flags = EngineArgs.add_cli_args(FlexibleArgumentParser())._option_string_actions
    assert [name for name in support.SETTINGS if name not in flags] == []
