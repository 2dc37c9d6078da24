"""The images, the install script and the nightly harness, as far as they go without a card."""

import os
import subprocess
import tomllib

import pytest

from tools.contract.vendor import ROOT, VERSIONS
from tools.nightly import gsm8k, harness
from vllm_ascend import DRIVER_NODE
from vllm_ascend.cli.check.installation import NEEDED
from vllm_ascend.kernels import compiler


def test_one_list_of_versions_rules():
    assert {name: VERSIONS[name.upper()] for name in NEEDED} == NEEDED
    assert VERSIONS["TRITON_ASCEND"] == compiler.OLDEST
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    card = [f"torch_npu=={VERSIONS['TORCH_NPU']}", f"triton-ascend=={VERSIONS['TRITON_ASCEND']}"]
    assert project["optional-dependencies"]["card"] == card
    tested = (ROOT / "constraints.txt").read_text().split()
    for name in ("torch", "torchvision", "vllm"):
        assert f"{name}=={VERSIONS[name.upper()]}" in tested
    assert f"mooncake-transfer-engine-non-cuda=={VERSIONS['MOONCAKE']}" in tested
    assert f"vllm-router=={VERSIONS['VLLM_ROUTER']}" in tested
    assert f"/cann:{VERSIONS['CANN']}-910b-" in (ROOT / "Dockerfile").read_text()


def test_the_images_differ_only_in_their_chip():
    a2, a3 = ((ROOT / name).read_text() for name in ("Dockerfile", "Dockerfile.a3"))
    assert a2.replace("Atlas A2", "Atlas A3").replace("-910b-", "-a3-") == a3 != a2


@pytest.mark.parametrize(
    ("steps", "settings", "message"),
    [
        ([], {}, "TORCH_INDEX_URL"),
        (["plugin", "triton"], {"TRITON_ASCEND_VERSION": "3.2.0"}, "or later"),
        (["triton"], {"TRITON_ASCEND_VERSION": "3.6.0.post2"}, "or later"),
        (["plugin", "flash_attn"], {}, "set_env.sh"),
        (["vlm"], {}, "'vlm'"),
    ],
)
def test_the_install_script_refuses_before_it_changes_anything(steps, settings, message):
    env = {"PATH": os.defpath, "PYTHON": "false"} | settings
    command = [ROOT / "docker/install.sh", *steps]
    ran = subprocess.run(command, env=env, capture_output=True, text=True)
    assert ran.returncode == 2 and message in ran.stderr


@pytest.mark.parametrize(("language", "added"), [("asc", " -std=c++20"), ("aicpu", "")])
def test_flash_attention_builds_as_cxx20_where_it_includes_torch(language, added):
    command = [ROOT / "docker/cxx20/bisheng", "-x", language, "-std=c++17"]
    seen = subprocess.check_output(command, env={"PATH": os.defpath, "BISHENG": "echo"}, text=True)
    assert seen == f"-x {language} -std=c++17{added}\n"


@pytest.mark.skipif(DRIVER_NODE.exists(), reason="this machine has a card")
def test_a_hardware_job_without_a_card_fails():
    ran = subprocess.run([ROOT / "docker/run.sh", "image"], capture_output=True, text=True)
    assert ran.returncode == 1 and "No Ascend card" in ran.stderr


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("600 + 400 = 1000\n#### 1,000", 1000),
        ("She pays $18.50.", 18.5),
        ("So 10-4", 4),
        ("It falls to -3 degrees.", -3),
        ("$\\boxed{\\$1{,}200}$ after 3 weeks", 1200),
        ("I do not know.", None),
    ],
)
def test_marking_finds_the_answer(text, number):
    assert gsm8k.final_number(text) == number


def answer(*tokens):
    """At each token, b is a near-tie with a, and c is not."""
    top = [{"token": t, "logprob": p} for t, p in {"a": -1, "b": -1.25, "c": -1.5}.items()]
    return [[{"token": token, "logprob": -1, "top_logprobs": top} for token in tokens]]


@pytest.mark.parametrize(
    ("plain", "drafted", "shortfall"),
    [
        (0.9, (0.87, 4.0, answer(*"aaa")), None),
        (0.9, (0.9, 4.0, answer(*"abc")), None),
        (0.9, (0.9, 4.0, answer(*"aca")), "agreement"),
        (0.9, (0.9, 4.0, answer(*"aa")), "agreement"),
        (0.9, (0.86, 4.0, answer(*"aaa")), "accuracy with speculation"),
        (0.1, (0.1, 4.0, answer(*"aaa")), "accuracy without speculation"),
        (0.9, (0.9, 1.0, answer(*"aaa")), "acceptance length"),
    ],
)
def test_each_floor_fails_a_case(plain, drafted, shortfall):
    case, plain = harness.cases()["qwen3-8b-dflash"], harness.Result(plain, 1.0, answer(*"aaa"))
    found = harness.shortfalls(case, plain, harness.Result(*drafted))
    assert [shortfall in text for text in found] == ([True] if shortfall else [])
