"""Chooses a subcommand. Each parses its own arguments, and imports vLLM only if it needs it."""

import argparse
import importlib
import importlib.util
import sys
from typing import NamedTuple

from vllm_ascend.compatibility import refusal


class Command(NamedTuple):
    module: str
    purpose: str


COMMANDS = {
    "demo": Command(".demo", "serve SmolLM2 with a small embedded draft"),
    "plan": Command(
        ".plan.command", "show what `vllm serve` would admit and capture, without a card or weights"
    ),
    "tune": Command(
        ".tune.command", "time speculative settings, and print the `vllm serve` line to use"
    ),
    "check": Command(".check.command", "test this machine, and print a report"),
}


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="vllm-ascend",
        epilog="\n".join(f"  {name:<7}{command.purpose}" for name, command in COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", choices=COMMANDS)
    name = parser.parse_args(sys.argv[1:2]).command
    if name != "check" and importlib.util.find_spec("vllm") and refusal():
        sys.exit(refusal())
    module = importlib.import_module(COMMANDS[name].module, "vllm_ascend.cli")
    sys.exit(module.main(sys.argv[2:]))
