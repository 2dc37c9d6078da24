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
    parser.add_argument(
        "--only", metavar="TEXT", default="", help="run only the checks whose names hold TEXT"
    )
    parser.add_argument(
        "--timeout", metavar="SECONDS", type=positive, default=600, help="for one check: 600"
    )
    parser.add_argument(
        "--model", help="with a draft: compare its acceptance under graphs with eager"
    )
    parser.add_argument("--draft", help="the draft's name or folder")
    parser.add_argument(
        "--method", help="vLLM's name for the draft's method, if the draft does not state it"
    )
    parser.add_argument("--draft-tokens", metavar="K", type=positive, help="drafted in a step: 4")
    options, engine_arguments = parser.parse_known_args(argv)
    lacks_model = options.draft and not options.model
    lacks_draft = options.model and not (options.draft or engine_arguments)
    if lacks_model or lacks_draft:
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
