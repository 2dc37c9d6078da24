"""The README's commands, and all links. tests/e2e runs the demo, `curl`, installs and check."""

import ast
import re
import shlex
import subprocess
import tomllib
from pathlib import Path

import pytest

from tests.support.manual import section
from tests.support.planning import run_plan
from vllm_ascend.cli.plan import command as plan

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


# These set attributes of other objects, and yet need no row under "Live objects".
NEEDS_NO_ROW = {
    "patches/": "They have a table of their own.",
    "sim/": "It is the device, and imports nothing of vLLM's.",
    "cli/": "It fills in arguments and its probes' stand-ins, outside any engine.",
    "platform.py": "It sets the configuration in vLLM's platform hooks.",
    "deployment/defaults.py": "A platform hook calls it to set the configuration.",
    "deployment/balancing.py": "A platform hook calls it to set the configuration.",
    "deployment/int8_cache.py": "A platform hook calls it to set the configuration.",
    "deployment/memory/account.py": "It changes a copy.",
    "deployment/memory/advice.py": "It changes a copy.",
    "deployment/memory/layouts.py": "It changes a copy.",
    "deployment/refusals/config.py": "It changes a copy.",
    "spec_decode/options.py": "It changes a copy.",
    "attention/lengths/__init__.py": "The builders are ours.",
    "checkpoints/deferred.py": "The tensor subclass is ours.",
    "checkpoints/flow.py": "The record is ours.",
    "transfer/multi.py": "A platform hook calls it to set the configuration.",
    "transfer/mooncake/connector.py": "It changes a copy.",
    "transfer/mooncake/receiver.py": "The records are ours.",
    "graph/acl_graph.py": "The class is ours.",
    "distributed/mc2.py": "The options are a new group's.",
    "ops/moe/exchange.py": "The experts' method is ours.",
    "startup.py": "The module is ours.",
    "attention/ngram/table.py": "The parameters are ours.",
    "models/qwen4/layers.py": "The indexer's module is ours.",
}
# These have a row for a change that `changes_another_object` cannot see.
UNSEEN_CHANGES = {
    "models/mtp.py": "A subclass of vLLM's sets it on `self`.",
    "worker/worker.py": "A subclass of vLLM's sets it on `self`.",
    "transfer/connectors.py": "It sets a dictionary's keys.",
    "checkpoints/trainers.py": "It calls the configuration's `update`.",
    "models/kimi/tower.py": "It calls the configuration's `update`.",
    "quantization/compressed_tensors.py": "It removes a dictionary's keys.",
    "quantization/releases.py": "It removes a dictionary's keys.",
}
SETTERS = ("setattr", "delattr", "object.__setattr__", "set_weight_attrs", "replace_parameter")
MODULE_SETTERS = re.compile(r"register_(\w+_hook|buffer|module|parameter)|add_module|set_submodule")


def changes_another_object(node):
    match node:
        case ast.Attribute(value=owner, ctx=ast.Store() | ast.Del()):
            pass
        case ast.Call(func=function, args=[owner, *_]) if ast.unparse(function) in SETTERS:
            pass
        case ast.Call(func=ast.Attribute(value=owner, attr=name)) if MODULE_SETTERS.fullmatch(name):
            pass
        case ast.Attribute(value=ast.Call(func=ast.Name(id="vars"), args=[owner]), attr="update"):
            pass
        case _:
            return False
    return ast.unparse(owner) not in ("self", "cls")


def test_the_architecture_page_lists_every_file_that_changes_a_live_object():
    table = section("architecture.md", "What we change in vLLM").partition("### Live objects")[2]
    listed = {name for names in first_column(table) for name in names}
    package = ROOT / "vllm_ascend"
    folders = tuple(name for name in NEEDS_NO_ROW if name.endswith("/"))
    files = {file.relative_to(package).as_posix(): file for file in package.rglob("*.py")}
    changing = {
        name
        for name, file in files.items()
        if not name.startswith(folders)
        and any(map(changes_another_object, ast.walk(ast.parse(file.read_text()))))
    }
    assert changing - listed == NEEDS_NO_ROW.keys() - set(folders)
    assert listed - changing == UNSEEN_CHANGES.keys()
