"""`vllm-ascend plan`: what `vllm serve` would admit, capture and hold with the same arguments."""

import argparse
import itertools
import json
import math
import os
import sys
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from vllm_ascend import register_platform, software_chip
from vllm_ascend.device.chips import CARD_GIB, CHIPS, Chip

if TYPE_CHECKING:
    from vllm_ascend.memory.account import Account
    from vllm_ascend.plan.model import Graph, Plan

GIB = 1 << 30


def _gib(text: str) -> float:
    if not 0 < (size := float(text)) < math.inf:
        raise ValueError(text)
    return size


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="vllm-ascend plan",
        usage="%(prog)s [options] MODEL [arguments of `vllm serve`]",
        description="Show the admitted requests, memory, graphs and streams. Needs no weights.",
        allow_abbrev=False,
    )
    parser.add_argument("--chip", type=str.lower, choices=CHIPS, help="default: this card, or a2")
    size = parser.add_mutually_exclusive_group().add_argument
    size("--card-gb", type=int, choices=CARD_GIB, help="as it is sold; default: this card, or 64")
    size("--card-gib", type=_gib, metavar="GIB", help="any other card's memory, as torch sees it")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    options, serve_arguments = parser.parse_known_args(argv)
    if not serve_arguments:
        parser.error("name a model, as for `vllm serve`")

    if not register_platform():  # vLLM needs some device to build its configuration for.
        os.environ["VLLM_ASCEND_SIM"] = options.chip or "a2"
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")
    from vllm_ascend.device import runtime
    from vllm_ascend.refusals.errors import sentence_of

    gib = options.card_gib or CARD_GIB.get(options.card_gb)
    if gib is None and (options.chip or software_chip()):
        gib = CARD_GIB[64]
    try:
        with runtime.assuming(CHIPS.get(options.chip)):
            facts = facts_for(serve_arguments, gib)
    except Exception as error:  # Whatever stops vLLM here would stop the server too.
        print(f"`vllm serve` would refuse this: {sentence_of(error)}", file=sys.stderr)
        return 1
    print(json.dumps(facts, indent=2) if options.json else table(facts))
    return 0


def facts_for(serve_arguments: list[str], card_gib: float | None) -> dict[str, Any]:
    """Without `card_gib`, it asks this machine's card."""
    from vllm_ascend.cli.serve_arguments import read

    arguments, config = read(serve_arguments)  # This brings up the device, so it comes first.

    from vllm_ascend.checkpoints.drafts import trained_block_advice
    from vllm_ascend.device import runtime
    from vllm_ascend.memory.account import count_stages, tightest
    from vllm_ascend.memory.admission import state_limit
    from vllm_ascend.memory.fit import check_fit
    from vllm_ascend.memory.skeleton import Unbuildable
    from vllm_ascend.plan import report, states
    from vllm_ascend.plan.config import plan_of
    from vllm_ascend.refusals.config import notes

    chip = runtime.current_chip()
    plan = plan_of(config, chip)
    limits, spec = report.limits(plan), config.speculative_config
    if spec is not None and (advice := trained_block_advice(spec)):
        limits.append(report.Limit(advice, ""))
    key = "num_speculative_tokens_per_batch_size"
    if (arguments.speculative_config or {}).get(key) and not getattr(spec, key):
        limits.append(report.dropped_schedule(plan))
    try:
        stages = count_stages(config, int(card_gib * GIB) if card_gib else runtime.card_memory())
        check_fit(account := tightest(stages), trust_estimates=True)
        memory = describe_memory(account)
        if limit := state_limit(account):
            limits.append(limit)
            states.admit(config, account.admitted())
            plan = plan_of(config, chip)
    except Unbuildable as error:
        if not error.needs_values:
            raise
        memory, stages = None, []
        limits.append(report.UNCOUNTED)
    said = {"limits": list(map(asdict, limits)), "notes": list(notes(config))}
    by_stage = [describe_stage(s, account, plan_of(config, chip, s.skeleton.stage)) for s in stages]
    return describe(plan, chip) | {"memory": memory, "stages": by_stage} | said


def describe_stage(account: "Account", tightest: "Account", plan: "Plan") -> dict[str, Any]:
    return {
        "layers": account.skeleton.stage.layers,
        "weights_gib": account.skeleton.weights / GIB,
        "draft_gib": account.skeleton.draft / GIB,
        "activations_and_graphs_gib": (account.activations + account.graphs) / GIB,
        "kv_cache_gib": tightest.blocks * account.block_bytes / GIB,
        "streams": plan.streams,
        "limits_the_cache": account is tightest,
    }


def describe_memory(account: "Account") -> dict[str, Any]:
    cache = account.cache()
    sizes = {
        "card": account.card,
        "budget": account.budget,
        "weights": account.skeleton.weights,
        "draft": account.skeleton.draft,
        "activations": account.activations,
        "graphs": account.graphs,
        "kv_cache": cache.size,
    }
    estimated = ["activations_gib", "graphs_gib"]
    if not account.fixed_cache:  # It gets what the estimates leave.
        estimated += ["kv_cache_gib", "kv_cache_tokens", "full_length_requests"]
    return {f"{name}_gib": size / GIB for name, size in sizes.items()} | {
        "kv_cache_tokens": cache.tokens,
        "full_length_requests": cache.requests,
        "max_model_len": cache.max_model_len,
        "estimated": estimated,
    }


def describe(plan: "Plan", chip: Chip) -> dict[str, Any]:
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
    if facts["memory"]:
        lines += ["", *memory_table(facts["memory"])]
    if len(facts["stages"]) > 1:
        lines += ["", *stage_table(facts["stages"])]
    row = "{:>10}{:>12}{:>12}{:>15}".format
    lines += ["", row("Requests", "Real rows", "Graph rows", "Padding rows")]
    for rows, group in itertools.groupby(facts["batches"], lambda batch: batch["graph_rows"]):
        requests, real = zip(*((b["requests"], b["rows"]) for b in group), strict=True)
        padding = span([rows - n for n in reversed(real)]) if rows else "-"
        lines.append(row(span([*requests]), span([*real]), rows or "eager", padding))
    for limit in facts["limits"]:
        lines += ["", f"Limit: {limit['binds']}", f"       {limit['remedy']}".rstrip()]
    lines += ["", *(f"Note: {note}" for note in facts["notes"])]
    return "\n".join(lines).rstrip()


def stage_table(stages: list[dict[str, Any]]) -> list[str]:
    row = "{:>5}{:>8}{:>11}{:>11}{:>21}{:>11}{:>9}  {}".format
    titles = ("Weights", "Draft", "Activations, graphs", "KV cache")
    lines = [row("Stage", "Layers", *titles, "Streams", "")]
    for number, stage in enumerate(stages):
        sizes = (f"{size:.2f} GiB" for key, size in stage.items() if key.endswith("_gib"))
        remark = "(shown above)" * stage["limits_the_cache"]
        lines.append(row(number, stage["layers"], *sizes, stage["streams"], remark))
    return [line.rstrip() for line in lines]


def memory_table(memory: dict[str, Any]) -> list[str]:
    def line(name: str, key: str) -> str:
        return f"{name:<19}{memory[key]:6.2f} GiB" + ", estimated" * (key in memory["estimated"])

    about = "about " * ("kv_cache_tokens" in memory["estimated"])
    return [
        line("Each card may use", "budget_gib") + f" of {memory['card_gib']:.2f}",
        line("  Weights", "weights_gib"),
        line("  Draft", "draft_gib"),
        line("  Activations", "activations_gib"),
        line("  Graphs", "graphs_gib"),
        line("  KV cache", "kv_cache_gib"),
        f"{'The cache holds':<19}{about}{memory['kv_cache_tokens']:,} tokens, or "
        f"{memory['full_length_requests']:.1f} requests of {memory['max_model_len']:,}",
    ]
