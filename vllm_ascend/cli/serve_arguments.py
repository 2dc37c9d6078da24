"""Reads the arguments of `vllm serve` with its own parser and checks."""

import argparse
import re
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any, NoReturn

import yaml
from typing_extensions import override
from vllm import AsyncEngineArgs
from vllm.config import VllmConfig
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.entrypoints.common import cli_args
from vllm.reasoning import ReasoningParserManager
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser

from vllm_ascend.errors import sentence_of

# By flag, its new value. None removes the flag, and True gives it alone.
Changes = dict[str, int | float | str | None]
SHORT_FLAGS = {
    "--tensor-parallel-size": "-tp",
    "--pipeline-parallel-size": "-pp",
    "--data-parallel-size": "-dp",
    "--data-parallel-size-local": "-dpl",
    "--data-parallel-start-rank": "-dpr",
    "--decode-context-parallel-size": "-dcp",
    "--nnodes": "-n",
}


class Parser(FlexibleArgumentParser):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.hints: list[str] = []

    @override
    def load_config_file(self, file_path: str) -> list[str]:
        try:
            with open(file_path) as file:
                settings = yaml.safe_load(file)
        except (yaml.YAMLError, UnicodeDecodeError) as error:
            raise ValueError(f"{file_path} is not YAML in UTF-8: {error}") from error
        if not isinstance(settings, dict) or not all(isinstance(key, str) for key in settings):
            raise ValueError(f"{file_path} must hold settings, as lines like `max-num-seqs: 64`.")
        # vLLM passes the word None for these, which some flags take.
        if empty := list(_without_value(settings)):
            self.hints.append(f"{file_path} gives no value for {', '.join(empty)}.")
        return super().load_config_file(file_path)

    @override
    def error(self, message: str) -> NoReturn:
        raise ValueError(message)  # argparse would print a page of usage.


def _without_value(settings: dict[str, object]) -> Iterator[str]:
    for key, value in settings.items():
        if value is None:
            yield key
        elif isinstance(value, dict):
            yield from (f"{key}.{inner}" for inner in _without_value(value))


def take(argv: list[str], flags: Container[str]) -> tuple[list[str], list[str]]:
    """These flags with their values, and the rest. vLLM also takes --a_b and --a-b.key=value."""
    taken: list[str] = []
    rest: list[str] = []
    side = rest  # A value goes where the flag before it went.
    for word in argv:
        if flag := re.match(r"--?[a-zA-Z][\w-]*(?=[.=]|$)", word):
            side = taken if flag[0].replace("_", "-") in flags else rest
        side.append(word)
    return taken, rest


def edited(argv: list[str], arguments: argparse.Namespace, changes: Changes) -> list[str]:
    """`arguments` are those that `argv` gave. A --config file stays, and flags override it."""
    words = list(argv)
    model = arguments.model_tag
    if model in words and "--model" not in words:  # After a flag, it would pass for a value.
        words.remove(model)
        words.insert(0, model)
    for flag, value in changes.items():
        _, words = take(words, {flag, SHORT_FLAGS.get(flag, flag), flag.replace("--", "--no-")})
        if value is True:
            words.append(flag)
        elif value is not None or "--config" in words:
            words += [flag, str(value)]
    return words


def read(argv: list[str]) -> tuple[argparse.Namespace, VllmConfig]:
    parser = Parser(prog="vllm")
    ServeSubcommand().subparser_init(parser.add_subparsers())
    try:
        arguments = parser.parse_args(["serve", *argv])
        return arguments, _configure(arguments)
    except Exception as error:
        if not parser.hints:
            raise
        raise ValueError(" ".join([*parser.hints, sentence_of(error)])) from error


def _configure(arguments: argparse.Namespace) -> VllmConfig:
    arguments.model = arguments.model_tag or arguments.model
    cli_args.validate_parsed_serve_args(arguments)
    cli_args.init_parser_plugin(arguments)
    cli_args.validate_api_server_args(arguments)
    engine = AsyncEngineArgs.from_cli_args(arguments)
    if engine.reasoning_parser:
        ReasoningParserManager.get_reasoning_parser(engine.reasoning_parser)
    folder = Path(engine.tokenizer or engine.model)
    if folder.is_dir() and not any(folder.glob("tokenizer*")):
        # vLLM would look up the parser's tokens, and no plan depends on them.
        engine.reasoning_parser = ""
        engine.reasoning_config = None
    return engine.create_engine_config(UsageContext.OPENAI_API_SERVER)
