"""Command lines that were written for the official plugin."""

import re
from pathlib import Path

import pytest

from vllm_ascend.deployment import migration
from vllm_ascend.patches import environment_table

PAGE = (Path(__file__).parents[3] / "docs/migrating.md").read_text()


@pytest.mark.parametrize(
    ("settings", "feature"),
    [
        ({"eplb_config": {"expert_map_path": "map.json"}}, "placement of experts"),
        ({"rejection_sampler_config": {"enable_entropy_verify": "true"}}, "rules of acceptance"),
        ({"enable_cpu_binding": True, "enable_sparse_sfa_turboquant": 1}, "bit KV cache"),
        ({"expert_offload_config": {"enabled": True}}, "offloading"),
        ({"dump_config": {"task": "statistics"}}, "dumps"),
    ],
)
def test_a_missing_feature_is_refused_once(configure, deep_target, settings, feature):
    with pytest.raises(ValueError) as refusal:
        configure(deep_target, additional_config=settings)
    assert len(re.findall(f"additional-config asks for [a-z -]*{feature}", str(refusal.value))) == 1


def test_every_other_setting_gets_one_line(configure, deep_target, monkeypatch):
    monkeypatch.setenv("VLLM_ASCEND_ENABLE_FLASHCOMM1", "1")
    environment_table.apply()  # As a start with that variable would.
    settings = {
        "enable_cpu_binding": True,
        "enable_reduce_sample": "false",
        "ascend_compilation_config": {"enable_npugraph_ex": True, "fuse_norm_quant": False},
        "eplb_config": {"dynamic_eplb": "False", "expert_heat_collection_interval": 400},
        "gdn_prefill_backend": "triton",
    }
    configure(deep_target, additional_config=settings, fail_on_environ_validation=True)
    lines = list(migration.notes(settings))
    assert [line.split()[0].strip("'") for line in lines] == [
        *settings,
        "VLLM_ASCEND_ENABLE_FLASHCOMM1",
    ]
    assert [line.partition(" Use ")[2] for line in lines] == [
        "--numa-bind.",
        "",
        "",
        "--enable-eplb.",
        "",
        "",
    ]


def test_its_other_methods_are_refused_by_name(configure, deep_target):
    speculation = {"method": "extract_hidden_states", "num_speculative_tokens": 1}
    with pytest.raises(ValueError, match="'extract_hidden_states' is not supported on Ascend"):
        configure(deep_target, speculative_config=speculation)


def test_the_page_shows_the_tables():
    rows = re.findall(r"^\| (`.*`) \| (.*) \|$", PAGE.partition("## Variables")[0], re.MULTILINE)
    shown = {key: text for keys, text in rows for key in re.findall("`(.*?)`", keys)}
    assert shown.keys() == migration.REFUSED.keys() | migration.REPLACED.keys()
    for key, text in (migration.REFUSED | migration.REPLACED).items():
        assert text.split(" in ")[0].lower() in shown[key].lower()
