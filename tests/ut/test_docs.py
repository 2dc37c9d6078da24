"""The README's commands, and all links. tests/e2e runs the demo, `curl`, installs and check."""

import re
import shlex
import subprocess
import tomllib
from pathlib import Path

import pytest

from tests.support.manual import section
from tests.support.planning import run_plan
from vllm_ascend.cli import plan

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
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


def anchors_of(page):
    """The anchors that GitHub gives to a page's headings."""
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors_of(target))


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.*?\]\((.*?)\)", PAGES[0].read_text(), re.MULTILINE)
    assert sorted(ROOT / page for page in listed) == PAGES[1:]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    links = re.findall(r"\]\((?!http)([^)]+)\)", page.read_text())
    assert [link for link in links if not leads_somewhere(page, link)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_files_that_a_page_names_exist(page):
    folders = ("vllm_ascend", "tests", "tools")
    files = [str(file) for folder in folders for file in (ROOT / folder).rglob("*.py")]
    named = re.findall(r"`([\w/]+\.py)`", page.read_text())
    assert [name for name in named if not any(file.endswith(f"/{name}") for file in files)] == []


def first_column(text):
    """The quoted names in the first cell of each row of a table."""
    cells = re.findall(r"^\| (`.*?) \|", text, re.MULTILINE)
    return [re.findall("`(.*?)`", cell) for cell in cells]


def test_the_architecture_page_has_the_layers_that_are_enforced():
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]
    layers = [line.split(" | ") for line in contracts["contracts"][0]["layers"]]
    assert first_column(section("architecture.md", "Layers")) == layers


def test_the_architecture_page_lists_every_patch():
    table = section("architecture.md", "What we change in vLLM").partition("### Live objects")[0]
    patches = sorted(ROOT.glob("vllm_ascend/patches/[a-z]*.py"))
    assert first_column(table) == [[patch.stem] for patch in patches]
