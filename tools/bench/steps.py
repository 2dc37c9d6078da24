"""Measures steady decode steps of an in-process engine on the software NPU."""

import itertools
import statistics
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from vllm import LLM, SamplingParams

from tools.bench.profiler import cpu_seconds
from vllm_ascend.sim import trace

ATTENTION = ("fused_infer_attention_score", "flash_attention")
SETTLING_STEPS = 3


@contextmanager
def _marking(owner: Any, method: str, phase: str) -> Iterator[None]:
    """Notes in the trace where a method begins and ends."""
    original = getattr(owner, method)

    def marked(*args: Any, **kwargs: Any) -> Any:
        trace.note("enter", phase)
        result = original(*args, **kwargs)
        trace.note("leave", phase, batch=result if method == "prepare_inputs" else None)
        return result

    setattr(owner, method, marked)
    try:
        yield
    finally:
        delattr(owner, method)


def _by_phase(events: list[trace.Event]) -> Iterator[tuple[str, trace.Event]]:
    phases = ["engine"]
    for event in events:
        if event.kind == "enter":
            phases.append(event.name)
        yield phases[-1], event
        if event.kind == "leave":
            phases.pop()


def _draft_launches_on_cuda(speculator: Any) -> Counter[str]:
    """What vLLM launches before a draft's graph (dflash/speculator.py): the input kernel for each
    cache group, the staging of hidden states, and the blanking of a padded step's unused rows."""
    groups = len(getattr(speculator, "draft_kv_cache_group_ids", ()))
    return Counter({"dflash_inputs_kernel": groups, "aten::cat.out": 1, "aten::fill_.Scalar": 1})


def _count(events: list[trace.Event], speculator: Any) -> Counter[str]:
    counts: Counter[str] = Counter()
    as_on_cuda: Counter[str] = Counter()
    for phase, event in _by_phase(events):
        if (event.kind, phase) == ("enter", "draft"):
            as_on_cuda = _draft_launches_on_cuda(speculator)
        # Between steps the engine waits for an earlier step's tokens, as it does on CUDA.
        if event.kind == "wait" and phase != "engine":
            counts["blocking_reads"] += 1
            counts["idle_reads"] += event.details["queued"] == 0
            counts["runnable_during_read"] += event.details["runnable"]
        counts["task_updates"] += event.kind == "update"
        if event.kind == "launch":
            counts["launches"] += 1
            counts["draft_launches"] += phase == "draft"
            as_on_cuda[event.name] -= 1
            counts["draft_launches_beyond_cuda"] += phase == "draft" and as_on_cuda[event.name] < 0
            counts["uploads"] += event.name == "upload"
        if event.kind == "leave" and (batch := event.details["batch"]):
            counts["padded_rows"] += batch.num_tokens_after_padding - batch.num_tokens
    return counts


def _kernels_per_layer(events: list[trace.Event]) -> int:
    """The usual count from one attention to the next. Layers that feed a draft have one more."""
    names = []
    for event in events:
        names += event.details.get("tasks", [event.name] if event.kind == "launch" else [])
    kernels = [name for name in names if name != "event"]
    attentions = [i for i, name in enumerate(kernels) if name in ATTENTION]
    return statistics.mode(b - a for a, b in itertools.pairwise(attentions))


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
    llm: LLM, requests: int, steps: int = 3, context: int = 16, timed_steps: int = 0
) -> dict[str, Any]:
    """Averages over `steps` steps, once every request is decoding."""
    engine = llm.llm_engine
    (runner,) = llm.collective_rpc(lambda worker: worker.model_runner)
    room = engine.model_config.max_model_len - context
    params = SamplingParams(temperature=0, ignore_eos=True, max_tokens=room)
    ids = [
        engine.add_request(
            str(i), {"prompt_token_ids": [(i + n) % 256 for n in range(context)]}, params
        )
        for i in range(requests)
    ]
    lengths: dict[str, int] = {}

    def run(count: int) -> None:
        for _ in range(count):
            lengths.update((o.request_id, len(o.outputs[0].token_ids)) for o in engine.step())

    while len(lengths) < requests:
        run(1)
    run(SETTLING_STEPS)
    tokens = sum(lengths.values())
    with ExitStack() as stack:
        stack.enter_context(_marking(runner, "execute_model", "target"))
        stack.enter_context(_marking(runner, "prepare_inputs", "target"))
        stack.enter_context(_marking(runner, "sample_tokens", "sampling"))
        if runner.speculator is not None:
            stack.enter_context(_marking(runner.speculator, "propose", "draft"))
        events = stack.enter_context(trace.record())
        run(steps - 1)
        last_step = len(events)
        run(1)
    counts = _count(events, runner.speculator)
    result: dict[str, Any] = {
        name: counts[name] / steps
        for name in (
            *("blocking_reads", "idle_reads", "runnable_during_read", "task_updates"),
            *("launches", "draft_launches", "draft_launches_beyond_cuda", "uploads", "padded_rows"),
        )
    }
    result["kernels_per_layer"] = _kernels_per_layer(events)
    result["tokens_per_pass"] = (sum(lengths.values()) - tokens) / steps / requests
    result["outline"] = _outline(events[last_step:])
    if timed_steps:
        with cpu_seconds() as seconds:
            run(timed_steps)
        for who in ("vllm", "ours", "updates"):
            result[f"{who}_ms"] = 1e3 * seconds[who] / timed_steps
    assert engine.get_num_unfinished_requests() == requests, "A request ended while being measured."
    engine.abort_request(ids, internal=True)
    run(2)
    return result
