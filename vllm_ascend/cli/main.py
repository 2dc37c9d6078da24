"""Chooses a subcommand. Each parses its own arguments, and imports vLLM only if it needs it."""

import argparse
import importlib
import importlib.util
import sys

from vllm_ascend.compatibility import refusal

COMMANDS = {
    "demo": "serve SmolLM2 with a small embedded draft",
    "plan": "show what `vllm serve` would admit and capture, without a card or weights",
    "tune": "time several numbers of draft tokens, and print the `vllm serve` line to use",
    "check": "test this machine, and print a report",
}
MODULES = {
    "demo": "vllm_ascend.cli.demo",
    "plan": "vllm_ascend.cli.plan",
    "tune": "vllm_ascend.cli.tune.command",
    "check": "vllm_ascend.cli.check.command",
}


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="vllm-ascend",
        epilog="\n".join(f"  {name:<7}{purpose}" for name, purpose in COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", choices=COMMANDS)
    command = parser.parse_args(sys.argv[1:2]).command
    if command != "check" and importlib.util.find_spec("vllm") and refusal():
        sys.exit(refusal())
    sys.exit(importlib.import_module(MODULES[command]).main(sys.argv[2:]))
