"""A plan's facts, as `vllm-ascend plan` prints them for people."""

import itertools
from typing import Any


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
        lines += ["", *_memory(facts["memory"])]
    if len(facts["stages"]) > 1:
        lines += ["", *_stages(facts["stages"])]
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


def _stages(stages: list[dict[str, Any]]) -> list[str]:
    row = "{:>5}{:>8}{:>11}{:>11}{:>21}{:>11}{:>9}  {}".format
    titles = ("Weights", "Draft", "Activations, graphs", "KV cache")
    lines = [row("Stage", "Layers", *titles, "Streams", "")]
    for number, stage in enumerate(stages):
        sizes = (f"{size:.2f} GiB" for key, size in stage.items() if key.endswith("_gib"))
        remark = "(shown above)" * stage["limits_the_cache"]
        lines.append(row(number, stage["layers"], *sizes, stage["streams"], remark))
    return [line.rstrip() for line in lines]


def _memory(memory: dict[str, Any]) -> list[str]:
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
