"""Measures steady decode steps of an in-process engine on the software NPU."""

import itertools
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack
from typing import Any

from tools.bench.workload import Batch, padding_of, runner_of, usual_layer, watching
from vllm_ascend.sim import trace

ATTENTION = ("fused_infer_attention_score", "flash_attention")
# Each layer has one of these.
MIXERS = (*ATTENTION, "sparse_flash_attention", "kv_quant_sparse_flash", "delta_rule_kernel")
AVERAGED = (
    "blocking_reads",
    "idle_reads",
    "runnable_during_read",
    "task_updates",
    "launches",
    "draft_launches",
    "uploads",
    "padded_rows",
)


def _marking(owner: Any, method: str, phase: str) -> AbstractContextManager[None]:
    """Notes in the trace where a method begins and ends."""

    def leave(result: Any) -> None:
        padding = padding_of(result) if method == "prepare_inputs" else 0
        trace.note("leave", phase, padding=padding)

    return watching(owner, method, lambda: trace.note("enter", phase), leave)


def _by_phase(events: list[trace.Event]) -> Iterator[tuple[str, trace.Event]]:
    phases = ["engine"]
    for event in events:
        if event.kind == "enter":
            phases.append(event.name)
        yield phases[-1], event
        if event.kind == "leave":
            phases.pop()


def _count(events: list[trace.Event]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for phase, event in _by_phase(events):
        # Between steps the engine waits for an earlier step's tokens, as it does on CUDA.
        if event.kind == "wait" and phase != "engine":
            counts["blocking_reads"] += 1
            if event.details["queued"] == 0:
                counts["idle_reads"] += 1
            counts["runnable_during_read"] += event.details["runnable"]
        elif event.kind == "update":
            counts["task_updates"] += 1
        elif event.kind == "launch":
            counts["launches"] += 1
            if phase == "draft":
                counts["draft_launches"] += 1
            if event.name == "upload":
                counts["uploads"] += 1
        elif event.kind == "leave":
            counts["padded_rows"] += event.details["padding"]
    return counts


def _target_kernels(events: list[trace.Event]) -> list[str]:
    """The names of the target's kernels, inside graphs and outside them."""
    names = []
    for phase, event in _by_phase(events):
        if phase != "target":
            continue
        if "tasks" in event.details:
            names += event.details["tasks"]
        elif event.kind == "launch":
            names.append(event.name)
    return [name for name in names if name != "event"]


def _outline(events: list[trace.Event]) -> list[dict[str, Any]]:
    """One step, with runs of like events merged, for the timeline."""
    outline = []
    shown = (pair for pair in _by_phase(events) if pair[1].kind not in ("enter", "leave"))
    for (phase, kind), run in itertools.groupby(shown, lambda pair: (pair[0], pair[1].kind)):
        merged = [event for _, event in run]
        tasks = [name for name in merged[0].details.get("tasks", []) if name != "event"]
        stall = next((i for i, name in enumerate(tasks) if name in ATTENTION), 0)
        outline.append(
            {"phase": phase, "kind": kind, "count": len(tasks or merged), "before_stall": stall}
        )
    return outline


def measure(
    llm: Any, requests: int, steps: int = 3, sampling: str = "greedy", lora_request: Any = None
) -> dict[str, Any]:
    """Averages over `steps` steps, once every request is decoding."""
    runner = runner_of(llm)
    batch = Batch(llm, requests, sampling, lora_request=lora_request)
    batch.settle()
    with ExitStack() as stack:
        stack.enter_context(_marking(runner, "execute_model", "target"))
        stack.enter_context(_marking(runner, "prepare_inputs", "target"))
        stack.enter_context(_marking(runner, "sample_tokens", "sampling"))
        if runner.speculator is not None:
            stack.enter_context(_marking(runner.speculator, "propose", "draft"))
        events = stack.enter_context(trace.record())
        for _ in range(steps):
            last_step = len(events)
            batch.decode()
    batch.close()
    counts = _count(events)
    return {name: counts[name] / steps for name in AVERAGED} | {
        "layer_operators": len(usual_layer(_target_kernels(events[last_step:]), MIXERS)),
        "launched": [event.name for event in events[last_step:] if event.kind == "launch"],
        "outline": _outline(events[last_step:]),
    }
