"""A plan's facts, as `vllm-ascend plan` prints them for people."""

import itertools
from typing import Any

Facts = dict[str, Any]  # An object of the JSON that facts.py makes.


def table(facts: Facts) -> str:
    head = {
        "Chip": facts["chip"],
        "Admitted requests": f"{facts['admitted_requests']} of {facts['max_num_seqs']}",
        "Token budget": facts["token_budget"],
        "Graph mode": facts["graph_mode"],
        "Target graphs": _target_graphs(facts),
        "Draft graphs": _graphs(facts["draft_graphs"]),
        "Pieces": _pieces(facts["target_graphs"] + facts["draft_graphs"]),
    }
    if facts["padding"] is not None:
        head["Padding"] = f"{facts['padding']:.1%} of real rows"
    head["Streams"] = "{used} of {available}".format(**facts["streams"])
    if facts["experts"]:
        head |= _experts(facts["experts"])
    lines = [f"{name:<19}{value}" for name, value in head.items()]
    if facts["memory"]:
        lines += ["", *_memory(facts["memory"]), *_host_memory(facts["memory"])]
    if len(facts["stages"]) > 1:
        lines += ["", *_stages(facts["stages"])]
    if facts["batches"]:
        lines += ["", *_batches(facts["batches"])]
    for limit in facts["limits"]:
        lines += ["", f"Limit: {limit['binds']}", f"       {limit['remedy']}".rstrip()]
    lines.append("")
    lines += [f"Note: {note}" for note in facts["notes"]]
    return "\n".join(lines).rstrip()


def proposal_lines(proposal: Facts | None) -> str:
    """A shell takes all but the command for comments."""
    if proposal is None:
        return "# None of the commands that were tried fits."
    changes = []
    for flag, value in proposal["changes"].items():
        if value is None:
            changes.append(f"no {flag}")
        else:
            changes.append(flag if value is True else f"{flag} {value}")
    cards = proposal["cards"]
    if cards > proposal["given_cards"]:
        where = f"{cards} cards, in place of {proposal['given_cards']}"
    else:
        where = "the same card" if cards == 1 else f"the same {cards} cards"
    lines = [
        f"# This fits on {where}, with {', '.join(changes)}.",
        f"# Its cache holds about {proposal['full_length_requests']:.1f} requests of full length.",
    ]
    if proposal["nodes"] > 1:
        lines.append(f"# It spans {proposal['nodes']} nodes. Give each its own rank and address.")
    return "\n".join([*lines, proposal["command"]])


def _experts(experts: Facts) -> dict[str, str]:
    if experts["why_not_mc2"]:
        lines = {"Dispatcher": f"all-gather, since {experts['why_not_mc2']}"}
    else:
        lines = {
            "Dispatcher": f"MC2 for steps of up to {experts['mc2_tokens']} tokens, else all-gather",
            "MC2's buffer": f"{experts['hccl_buffer_mib']} MiB, held twice among the activations",
        }
    traffic = "{decode_mib_sent:.1f} MiB a layer by {decode_dispatcher}, to decode {decode_tokens}"
    return lines | {"Each rank sends": f"{traffic.format(**experts)} tokens"}


def _target_graphs(facts: Facts) -> str:
    graphs = facts["target_graphs"]
    if not (graphs and facts["has_adapter_graphs"]):
        return _graphs(graphs)
    return f"{_graphs(graphs[: len(graphs) // 2])}, and as many with adapters"


def _graphs(graphs: list[Facts]) -> str:
    rows = [graph["rows"] for graph in graphs if graph["pieces"] == 1]
    return f"{len(rows)}, of {', '.join(map(str, rows))} rows" if rows else "0"


def _pieces(graphs: list[Facts]) -> str:
    in_pieces = [graph for graph in graphs if graph["pieces"] > 1]
    count = sum(graph["pieces"] for graph in in_pieces)
    rows = sorted({graph["rows"] for graph in in_pieces})
    return f"{count}, for steps of {', '.join(map(str, rows))} rows" if rows else "0"


def _batches(batches: list[Facts]) -> list[str]:
    """A line for each run of batch sizes that share a graph."""

    def span(values: list[int]) -> str:
        return f"{values[0]}-{values[-1]}" if len(values) > 1 else str(values[0])

    row = "{:>10}{:>12}{:>12}{:>15}".format
    lines = [row("Requests", "Real rows", "Graph rows", "Padding rows")]
    for graph_rows, group in itertools.groupby(batches, lambda batch: batch["graph_rows"]):
        run = list(group)
        requests = [batch["requests"] for batch in run]
        real_rows = [batch["rows"] for batch in run]
        padding = span([graph_rows - rows for rows in reversed(real_rows)]) if graph_rows else "-"
        lines.append(row(span(requests), span(real_rows), graph_rows or "eager", padding))
    return lines


def _stages(stages: list[Facts]) -> list[str]:
    row = "{:>5}{:>8}{:>11}{:>11}{:>21}{:>11}{:>9}  {}".format
    titles = ("Weights", "Draft", "Activations, graphs", "KV cache")
    lines = [row("Stage", "Layers", *titles, "Streams", "")]
    for number, stage in enumerate(stages):
        sizes = (f"{size:.2f} GiB" for key, size in stage.items() if key.endswith("_gib"))
        remark = "(shown above)" if stage["limits_the_cache"] else ""
        lines.append(row(number, stage["layers"], *sizes, stage["streams"], remark))
    return [line.rstrip() for line in lines]


def _memory(memory: Facts) -> list[str]:
    def line(name: str, key: str) -> str:
        remark = ", estimated" if key in memory["estimated"] else ""
        return f"{name:<19}{memory[key]:6.2f} GiB{remark}"

    about = "about " if "kv_cache_tokens" in memory["estimated"] else ""
    lines = [
        line("Each card may use", "budget_gib") + f" of {memory['card_gib']:.2f}",
        line("  Weights", "weights_gib"),
        line("  Draft", "draft_gib"),
        line("  Activations", "activations_gib"),
        line("  Graphs", "graphs_gib"),
        line("  KV cache", "kv_cache_gib"),
        f"{'The cache holds':<19}{about}{memory['kv_cache_tokens']:,} tokens, or "
        f"{memory['full_length_requests']:.1f} requests of {memory['max_model_len']:,}",
    ]
    if balancer := memory["balancer"]:
        lines.append(
            f"{'The balancer takes':<19}{balancer['redundant_experts_gib']:.2f} GiB of the weights "
            f"for {balancer['redundant_experts']} redundant experts, and "
            f"{balancer['buffers_gib']:.2f} GiB of the activations"
        )
    if adapters := memory["adapters"]:
        slots = "{slots_gib:.2f} GiB of the weights, for {max_loras} of rank {max_lora_rank}"
        lines.append(f"{'Adapters take':<19}{slots.format(**adapters)}")
    return lines


def _host_memory(memory: Facts) -> list[str]:
    lines = []
    if "offloading_gib" in memory:
        lines.append(
            f"{'Offloading takes':<19}{memory['offloading_gib']:6.2f} GiB of each host, and holds "
            f"at least {memory['offloading_tokens']:,} tokens a replica"
        )
    if "store_gib" in memory:
        lines.append(f"{'The store takes':<19}{memory['store_gib']:6.2f} GiB of each host")
    return lines
