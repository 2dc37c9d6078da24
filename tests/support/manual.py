"""Reads the manual, so that tests can try its commands as they are printed."""

import re
import shlex
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"


def section(page, heading):
    """The text from a second-level heading to the next."""
    text = (DOCS / page).read_text()
    return text.split(f"\n## {heading}\n")[1].partition("\n## ")[0]


def commands(page, heading):
    """The words of each command in a section's first block of them."""
    block = re.search(r"```sh\n(.*?)```", section(page, heading), re.DOTALL)[1]
    lines = block.replace("\\\n", "").splitlines()
    return [shlex.split(line) for line in lines if not line.startswith("#")]


def serve_commands(heading):
    """The arguments of each `vllm serve` line in a section of the page of models, by model."""
    return {words[2]: words[3:] for words in commands("models.md", heading)}
