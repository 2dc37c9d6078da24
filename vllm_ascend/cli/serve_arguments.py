"""Reads the arguments of `vllm serve` with its own parser and checks."""

import argparse
from collections.abc import Iterator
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
