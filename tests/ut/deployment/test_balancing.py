"""--enable-eplb before an engine starts: the official plugin's keys, and the plan's memory."""

import json

import pytest

from tests.support import routed
from tests.support.planning import run_plan, write_config
from vllm_ascend.deployment.refusals.config import notes

EXPERT_PARALLEL = dict(tensor_parallel_size=2, enable_expert_parallel=True)
# From the official tutorial for DeepSeek-V3.1.
TUTORIAL = {
    "dynamic_eplb": True,
    "expert_heat_collection_interval": 50,
    "algorithm_execution_interval": 5,
    "eplb_policy_type": 2,
    "num_redundant_experts": 16,
}


@pytest.fixture(scope="module")
def moe(checkpoints):
    return checkpoints.target("qwen3_moe")


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"eplb_config": TUTORIAL}, (50, 55, 16)),
        ({"dynamic_eplb": "True"}, (600, 650, 0)),
    ],
)
def test_the_official_keys_become_vllms(configure, moe, settings, expected):
    config = configure(moe, additional_config=settings, **EXPERT_PARALLEL)
    eplb = config.parallel_config.eplb_config
    assert config.parallel_config.enable_eplb and eplb.communicator == "torch_gloo"
    assert (eplb.window_size, eplb.step_interval, eplb.num_redundant_experts) == expected
    (note,) = notes(config)
    assert f"--enable-eplb --eplb-config.window_size {expected[0]} " in note


@pytest.mark.parametrize(
    ("changes", "layout", "words"),
    [
        ({}, dict(tensor_parallel_size=2), "needs --enable-expert-parallel"),
        ({"num_redundant_experts": 3}, EXPERT_PARALLEL, "evenly distributed"),
        ({"expert_heat_collection_interval": 0}, EXPERT_PARALLEL, "window_size"),
    ],
)
def test_official_keys_that_cannot_work(configure, moe, changes, layout, words):
    with pytest.raises(ValueError, match=words):
        configure(moe, additional_config={"eplb_config": TUTORIAL | changes}, **layout)


def test_the_plan_counts_redundant_experts_and_the_buffer(tmp_path):
    """Qwen3-30B-A3B's experts, in two layers."""
    write_config(tmp_path, "qwen3_moe", num_hidden_layers=2, num_key_value_heads=4, head_dim=128)
    flags = [tmp_path, "-tp", 4, "--enable-expert-parallel"]
    plain = run_plan(*flags)["memory"]
    eplb = ["--enable-eplb", "--eplb-config", json.dumps({"num_redundant_experts": 8})]
    balanced = run_plan(*flags, *eplb)["memory"]
    expert = 3 * 2048 * 768 * 2 / 2**30
    balancer = balanced["balancer"]
    assert plain["balancer"] is None
    assert balancer["redundant_experts_gib"] == 2 * 2 * expert
    assert balanced["weights_gib"] - plain["weights_gib"] == pytest.approx(4 * expert, rel=1e-3)
    assert balancer["buffers_gib"] == pytest.approx(34 * expert, rel=0.01)
    assert balanced["activations_gib"] - plain["activations_gib"] >= 34 * expert


def test_groups_are_judged_without_the_redundant_experts(checkpoints):
    """With two more, GLM's 12 experts would not make four equal groups."""
    flags = ["-tp", 2, "--enable-expert-parallel", "--dtype", "bfloat16", "--enable-eplb"]
    facts = run_plan(
        routed.write(checkpoints, "glm"), *flags, "--eplb-config.num_redundant_experts", 2
    )
    assert facts["memory"]["balancer"]["redundant_experts"] == 2
