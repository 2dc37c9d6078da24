"""`vllm-ascend plan`: what `vllm serve` would admit and capture with the same arguments."""

import argparse
import itertools
import json
import os
import sys
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from vllm_ascend import register_platform
from vllm_ascend.device.chips import CHIPS, Chip

if TYPE_CHECKING:
    from vllm_ascend.plan.model import Graph, Plan


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="vllm-ascend plan",
        usage="%(prog)s [--chip {a2,a3}] [--json] MODEL [arguments of `vllm serve`]",
        description="Show the admitted requests, graphs and streams. Reads only config.json.",
        allow_abbrev=False,
    )
    parser.add_argument("--chip", type=str.lower, choices=CHIPS, help="default: this card, or a2")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    options, serve_arguments = parser.parse_known_args(argv)
    if not serve_arguments:
        parser.error("name a model, as for `vllm serve`")

    if not register_platform():  # vLLM needs some device to build its configuration for.
        os.environ["VLLM_ASCEND_SIM"] = options.chip or "a2"
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")
    from vllm_ascend.device import runtime

    runtime.assumed_chip = CHIPS.get(options.chip)
    try:
        plan = plan_for(serve_arguments)
    except (ValueError, OSError) as error:
        print(f"`vllm serve` would refuse this: {_reason(error)}", file=sys.stderr)
        return 1
    facts = describe(plan, runtime.current_chip())
    print(json.dumps(facts, indent=2) if options.json else table(facts))
    return 0


def _reason(error: Exception) -> str:
    """pydantic wraps a message in a dump of the whole configuration."""
    errors = getattr(error, "errors", None)
    return (
        "; ".join(e["msg"].removeprefix("Value error, ") for e in errors())
        if errors
        else str(error)
    )


def plan_for(serve_arguments: list[str]) -> "Plan":
    from vllm import AsyncEngineArgs
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.usage.usage_lib import UsageContext
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    from vllm_ascend.device.runtime import current_chip
    from vllm_ascend.plan.config import plan_of

    parser = FlexibleArgumentParser(prog="vllm")
    ServeSubcommand().subparser_init(parser.add_subparsers())
    arguments = parser.parse_args(["serve", *serve_arguments])
    arguments.model = arguments.model_tag or arguments.model
    engine_arguments = AsyncEngineArgs.from_cli_args(arguments)
    config = engine_arguments.create_engine_config(UsageContext.OPENAI_API_SERVER)
    return plan_of(config, current_chip())


def describe(plan: "Plan", chip: Chip) -> dict[str, Any]:
    from vllm_ascend.plan.report import limits

    def graphs(graphs: list["Graph"]) -> list[dict[str, Any]]:
        return [asdict(graph) for graph in graphs]

    deployment = plan.deployment
    return {
        "chip": chip.name,
        "max_num_seqs": deployment.max_num_seqs,
        "admitted_requests": deployment.admitted,
        "token_budget": deployment.token_budget,
        "graph_mode": deployment.mode.name,
        "requests_with_graphs": plan.covered,
        "target_graphs": graphs(plan.target_graphs),
        "draft_graphs": graphs(plan.draft_graphs),
        "padding": plan.padding,
        "batches": [
            {"requests": batch, "rows": batch * plan.verify_len_at(batch), "graph_rows": rows}
            for batch, rows in enumerate(plan.padded_rows(), start=1)
        ],
        "streams": {"used": plan.streams, "available": deployment.streams.available},
        "limits": [asdict(limit) for limit in limits(plan)],
    }


def table(facts: dict[str, Any]) -> str:
    def count(graphs: list[dict[str, Any]]) -> str:
        pieces = sum(graph["pieces"] for graph in graphs)
        sizes = f", of {', '.join(str(graph['rows']) for graph in graphs)} rows" if graphs else ""
        return f"{len(graphs)}{f' in {pieces} pieces' if pieces > len(graphs) else ''}{sizes}"

    def span(values: list[int]) -> str:
        return f"{values[0]}-{values[-1]}" if len(values) > 1 else str(values[0])

    head = {
        "Chip": facts["chip"],
        "Admitted requests": f"{facts['admitted_requests']} of {facts['max_num_seqs']}",
        "Token budget": facts["token_budget"],
        "Graph mode": facts["graph_mode"],
        "Target graphs": count(facts["target_graphs"]),
        "Draft graphs": count(facts["draft_graphs"]),
        "Padding": f"{facts['padding']:.1%} of real rows",
        "Streams": "{used} of {available}".format(**facts["streams"]),
    }
    lines = [f"{name:<19}{value}" for name, value in head.items()]
    row = "{:>10}{:>12}{:>12}{:>15}".format
    lines += ["", row("Requests", "Real rows", "Graph rows", "Padding rows")]
    for rows, group in itertools.groupby(facts["batches"], lambda batch: batch["graph_rows"]):
        requests, real = zip(*((b["requests"], b["rows"]) for b in group), strict=True)
        padding = span([rows - n for n in reversed(real)]) if rows else "-"
        lines.append(row(span([*requests]), span([*real]), rows or "eager", padding))
    for limit in facts["limits"]:
        lines += ["", f"Limit: {limit['binds']}", f"       {limit['remedy']}"]
    return "\n".join(lines)
