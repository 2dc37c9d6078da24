"""Shares a command line out between `vllm serve` and `vllm bench serve`."""

import argparse
import json
from dataclasses import dataclass
from typing import Any

from vllm.benchmarks.serve import add_cli_args, check_goodput_args
from vllm.entrypoints.cli.serve import ServeSubcommand

from vllm_ascend.cli.serve_arguments import Parser, take
from vllm_ascend.cli.tune.choice import OFF, OPTIONS, SCHEDULE, Setting

SHORTHANDS = {
    "method": "spec_method",
    "model": "spec_model",
    "num_speculative_tokens": "spec_tokens",
}
SPECULATION = ("--speculative-config", "-sc", "--spec-method", "--spec-model", "--spec-tokens")
LISTENING = ("--host", "--port", "--uds", "--ssl-keyfile", "--ssl-certfile", "--ssl-ca-certs")


@dataclass(frozen=True)
class Arguments:
    serve: list[str]  # The arguments of `vllm serve`, without those of speculation.
    draft: dict[str, Any]  # What --speculative-config holds, without what is being tuned.
    given_tokens: int | None
    bench: list[str]
    api_keys: list[str] | None
    client: argparse.Namespace

    def serving(self, setting: Setting) -> list[str]:
        if setting == OFF:
            return list(self.serve)
        return [*self.serve, "--speculative-config", json.dumps(setting.speculation(self.draft))]


def share(argv: list[str]) -> Arguments:
    """A flag that both commands know is the server's."""
    vllm_parser = Parser(prog="vllm")
    serve_parser = ServeSubcommand().subparser_init(vllm_parser.add_subparsers())
    bench_parser = Parser(prog="vllm bench serve")
    add_cli_args(bench_parser)
    flags = bench_parser._option_string_actions.keys() - serve_parser._option_string_actions.keys()
    bench, serve = take(argv, flags)
    if "--config" in serve:
        serve = vllm_parser._pull_args_from_config(["serve", *serve])[1:]

    server = vllm_parser.parse_args(["serve", *serve])
    if server.model_tag and server.model_tag != serve[0] and "--model" not in serve:
        raise ValueError(f"Put the model, {server.model_tag}, before the other arguments.")
    if server.nnodes > 1:
        raise ValueError("tune starts servers on this machine only. Drop --nnodes.")
    draft = _speculative_config(server)
    if not draft:
        raise ValueError("""Name the draft, as in --speculative-config '{"model": "DRAFT"}'.""")
    given_tokens = draft.pop("num_speculative_tokens", None)
    for key in (SCHEDULE, "enable_adaptive_verification"):
        draft.pop(key, None)
    if isinstance(options := draft.get(OPTIONS), dict):
        options.pop("lookup", None)
        given_tokens = options.pop("draft_tokens", given_tokens)

    bench_parser.set_defaults(
        model=server.model_tag or server.model,
        served_model_name=server.served_model_name[0] if server.served_model_name else None,
        tokenizer=server.tokenizer,
        tokenizer_mode=server.tokenizer_mode,
        trust_remote_code=server.trust_remote_code,
        backend="openai-chat",
        endpoint="/v1/chat/completions",
        dataset_name=None,
        num_prompts=None,
        disable_tqdm=True,
    )
    client = bench_parser.parse_args(bench)
    if client.max_concurrency:
        raise ValueError("Use --concurrency in place of --max-concurrency.")
    if client.dataset_path and not client.dataset_name:
        raise ValueError("--dataset-path needs a --dataset-name, such as custom or sharegpt.")
    try:
        check_goodput_args(client)  # vLLM would check it only once a server has started.
    except (ValueError, argparse.ArgumentTypeError) as error:
        raise ValueError(f"{error} For example: --goodput ttft:500 tpot:40") from error
    # The table shows these, whatever else the user wants saved.
    client.percentile_metrics = f"ttft,tpot,{client.percentile_metrics or 'itl'}"
    client.metric_percentiles += ",99"
    _, without_speculation = take(serve, SPECULATION)
    return Arguments(
        serve=without_speculation,
        draft=draft,
        given_tokens=given_tokens,
        bench=bench,
        api_keys=server.api_key,
        client=client,
    )


def _speculative_config(server: argparse.Namespace) -> dict[str, Any]:
    """What --speculative-config and its shorthands give together."""
    config = {}
    for key, shorthand in SHORTHANDS.items():
        if value := getattr(server, shorthand):
            config[key] = value
    for key, value in (server.speculative_config or {}).items():
        config[key.replace("-", "_")] = value
    return config
