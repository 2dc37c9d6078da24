"""`vllm-ascend check`: tests the installation, then the device, then a draft if given one."""

import argparse
import os

from vllm_ascend.cli.check import device, drafts, installation
from vllm_ascend.cli.check.report import Report


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _parse(argv: list[str]) -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(
        prog="vllm-ascend check",
        description="Test this machine, and print a report that is safe to paste into a bug.",
        epilog="With --model, other arguments go to vLLM's engine, such as --tensor-parallel-size.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--only", metavar="TEXT", default="", help="run only the checks whose names hold TEXT")
    add("--timeout", metavar="SECONDS", type=positive, default=600, help="for one check: 600")
    add("--model", help="with a draft: compare its acceptance under graphs with eager")
    add("--draft", help="the draft's name or folder")
    add("--method", help="vLLM's name for the draft's method, if the draft does not state it")
    add("--draft-tokens", metavar="K", type=positive, help="drafted in a step: 4")
    options, engine_arguments = parser.parse_known_args(argv)
    if (options.draft and not options.model) or (
        options.model and not (options.draft or engine_arguments)
    ):
        parser.error("--model and --draft (or --speculative-config) go together")
    if engine_arguments and not options.model:
        parser.error(f"unrecognized arguments: {' '.join(engine_arguments)}")
    return options, engine_arguments


def main(argv: list[str]) -> int:
    options, engine_arguments = _parse(argv)
    report = Report(installation.versions(), list(installation.mistakes()))
    if not report.failed:
        from vllm_ascend.cli.demo import LOCAL  # Not importable under the official plugin.

        os.environ.update(LOCAL | dict(os.environ))
        device.examine(report, options.only, options.timeout)
    if options.model and not report.failed:
        flags = {
            "method": options.method,
            "model": options.draft,
            "num_speculative_tokens": options.draft_tokens,
        }
        speculation = {key: value for key, value in flags.items() if value}
        arguments = ["--model", options.model, *engine_arguments]
        report.findings.append(drafts.examine(arguments, speculation, options.timeout))
    print(report.text())
    return int(report.failed)
