"""Reads the manual, so that tests can try its commands as they are printed."""

import re
import shlex
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"


def section(page, heading):
    """The text from a second-level heading to the next."""
    text = (DOCS / page).read_text()
    return text.split(f"\n## {heading}\n")[1].partition("\n## ")[0]


def serve_commands(heading):
    """The arguments of each `vllm serve` line in a section's first block of commands, by model."""
    block = re.search(r"```sh\n(.*?)```", section("models.md", heading), re.DOTALL)[1]
    lines = block.replace("\\\n", "").splitlines()
    return {words[2]: words[3:] for words in map(shlex.split, lines)}
