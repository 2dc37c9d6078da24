"""The README's commands. tests/e2e runs the demo, its `curl`, the installs and the check."""

import re
import shlex
import subprocess
from pathlib import Path

import pytest

from tests.support.planning import run_plan
from vllm_ascend.cli import plan

ROOT = Path(__file__).parents[2]
BLOCKS = re.findall(r"```sh\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
COMMANDS = [shlex.split(line) for line in "".join(BLOCKS).replace("\\\n", "").splitlines()]


def arguments_of(*start):
    (command,) = (command for command in COMMANDS if tuple(command[: len(start)]) == start)
    return command[len(start) :]


def test_no_command_is_untested():
    assert [command[:2] for command in COMMANDS] == [
        ["make", "serve"],
        ["curl", "http://127.0.0.1:8000/v1/chat/completions"],
        ["pip", "install"],
        ["vllm-ascend", "check"],
        ["vllm", "serve"],
        [".venv/bin/vllm-ascend", "plan"],
    ]


def test_make_serve_runs_the_demo():
    steps = subprocess.run(["make", "-n", "serve"], cwd=ROOT, capture_output=True, text=True)
    assert "vllm-ascend demo" in steps.stdout


def test_the_plan(capsys):
    assert plan.main(arguments_of(".venv/bin/vllm-ascend", "plan")) == 0
    assert "64 of 64" in capsys.readouterr().out


def test_the_flags_for_a_card_on_small_models(checkpoints, target):
    _, flag, speculation = arguments_of("vllm", "serve")
    speculation = re.sub(r'z-lab/[^"]*', checkpoints.draft("dflash", target), speculation)
    assert run_plan(target, flag, speculation)["requests_with_graphs"] == 256


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda p: p.name
)
def test_links(page):
    links = re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []
