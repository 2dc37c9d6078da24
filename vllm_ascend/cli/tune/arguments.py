"""Shares a command line out between `vllm serve` and `vllm bench serve`."""

import argparse
import json
import re
from collections.abc import Container
from dataclasses import dataclass
from typing import Any

from vllm.benchmarks.serve import add_cli_args
from vllm.entrypoints.cli.serve import ServeSubcommand

from vllm_ascend.cli.serve_arguments import Parser
from vllm_ascend.cli.tune.choice import OFF, SCHEDULE, Setting

SHORTHANDS = {
    "method": "spec_method",
    "model": "spec_model",
    "num_speculative_tokens": "spec_tokens",
}
SPECULATION = ("--speculative-config", "-sc", "--spec-method", "--spec-model", "--spec-tokens")
LISTENING = ("--host", "--port", "--uds", "--ssl-keyfile", "--ssl-certfile", "--ssl-ca-certs")


def take(argv: list[str], flags: Container[str]) -> tuple[list[str], list[str]]:
    """These flags with their values, and the rest. vLLM also takes --a_b and --a-b.key=value."""
    taken: list[str] = []
    rest = side = list[str]()
    for word in argv:
        if flag := re.match(r"--?[a-zA-Z][\w-]*(?=[.=]|$)", word):
            side = taken if flag[0].replace("_", "-") in flags else rest
        side.append(word)
    return taken, rest


@dataclass(frozen=True)
class Arguments:
    serve: list[str]  # Without speculation.
    draft: dict[str, Any]  # What --speculative-config holds, without what is being tuned.
    given_tokens: int | None
    bench: list[str]
    api_keys: list[str] | None
    client: argparse.Namespace

    def serving(self, setting: Setting) -> list[str]:
        speculation = ["--speculative-config", json.dumps(self.draft | setting.speculation())]
        return self.serve + speculation * (setting != OFF)


def share(argv: list[str]) -> Arguments:
    """A flag that both commands know is the server's."""
    vllm, bench_parser = Parser(prog="vllm"), Parser(prog="vllm bench serve")
    serve_parser = ServeSubcommand().subparser_init(vllm.add_subparsers())
    add_cli_args(bench_parser)
    flags = bench_parser._option_string_actions.keys() - serve_parser._option_string_actions.keys()
    bench, serve = take(argv, flags)
    if "--config" in serve:
        serve = vllm._pull_args_from_config(["serve", *serve])[1:]
    server = vllm.parse_args(["serve", *serve])
    if server.model_tag and server.model_tag != serve[0] and "--model" not in serve:
        raise ValueError(f"Put the model, {server.model_tag}, before the other arguments.")
    if server.nnodes > 1:
        raise ValueError("tune starts servers on this machine only. Drop --nnodes.")
    draft = {key: value for key, name in SHORTHANDS.items() if (value := getattr(server, name))}
    draft |= {key.replace("-", "_"): v for key, v in (server.speculative_config or {}).items()}
    if not draft:
        raise ValueError("""Name the draft, as in --speculative-config '{"model": "DRAFT"}'.""")
    tokens = draft.pop("num_speculative_tokens", None)
    for key in (SCHEDULE, "enable_adaptive_verification"):
        draft.pop(key, None)
    bench_parser.set_defaults(
        model=server.model_tag or server.model,
        served_model_name=(server.served_model_name or [None])[0],
        **{k: getattr(server, k) for k in ("tokenizer", "tokenizer_mode", "trust_remote_code")},
        **{"backend": "openai-chat", "endpoint": "/v1/chat/completions"},
        **{"dataset_name": None, "num_prompts": None, "disable_tqdm": True},
    )
    client = bench_parser.parse_args(bench)
    if client.max_concurrency:
        raise ValueError("Use --concurrency in place of --max-concurrency.")
    if client.dataset_path and not client.dataset_name:
        raise ValueError("--dataset-path needs a --dataset-name, such as custom or sharegpt.")
    return Arguments(take(serve, SPECULATION)[1], draft, tokens, bench, server.api_key, client)
