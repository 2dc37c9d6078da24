"""The plugin as a user installs it, away from this checkout."""

import os
import subprocess
import sys
import zipfile
from email import message_from_bytes
from pathlib import Path

import pytest

from tools.server import serve

ROOT = Path(__file__).resolve().parents[2]
pytestmark = pytest.mark.software_npu  # They install the published vLLM, which is CUDA's.


def uv(*arguments):
    return subprocess.check_output([sys.executable, "-m", "uv", *arguments], text=True)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    uv("build", "--out-dir", folder, ROOT)  # By way of the source distribution.
    return next(folder.glob("*.whl"))


def test_the_wheel_is_whole_and_requires_nothing(wheel):
    files = (path for path in (ROOT / "vllm_ascend").rglob("*") if path.is_file())
    wanted = {str(path.relative_to(ROOT)) for path in files if path.suffix != ".pyc"}
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        metadata = archive.read(next(name for name in names if name.endswith("/METADATA")))
    assert {name for name in names if ".dist-info/" not in name} == wanted
    requirements = message_from_bytes(metadata).get_all("Requires-Dist")
    assert all("extra ==" in requirement for requirement in requirements)


@pytest.mark.nightly
@pytest.mark.parametrize(("source", "method"), [("wheel", "dflash"), ("git", "dspark")])
def test_an_install_changes_nothing_else_and_serves_the_demo(source, method, wheel, tmp_path):
    venv = tmp_path / "venv"
    python = ("--python", venv / "bin/python")
    uv("venv", "--python", sys.executable, venv)
    uv("pip", "install", *python, "--constraint", ROOT / "constraints.txt", "vllm")
    before = set(uv("pip", "freeze", *python).splitlines())
    uv("pip", "install", *python, wheel if source == "wheel" else f"git+{ROOT.as_uri()}")
    (change,) = before ^ set(uv("pip", "freeze", *python).splitlines())
    assert change.startswith("vllm-ascend-spec")

    env = {k: v for k, v in os.environ.items() if not k.startswith(("VLLM_ASCEND", "PYTHON"))}
    demo = (venv / "bin/vllm-ascend", "demo")
    with serve(
        "--method", method, program=demo, start_seconds=600, cwd=tmp_path, env=env
    ) as server:
        for question, expected in {
            "What is the capital of France?": "Paris",
            "Write a Python function that adds two numbers.": "def ",
        }.items():
            assert expected in server.ask(question, max_tokens=48)["message"]["content"]
        assert server.acceptance_length() > 1
