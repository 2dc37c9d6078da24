"""An engine of either plugin over the real torch_npu wheel, in a process of its own.

Everything is counted from the calls that reach the empty CANN, so both are judged alike.
"""

import itertools
import os
import re
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from tools.bench import official, profiler
from tools.bench.workload import (
    BATCHES,
    Batch,
    padding_of,
    runner_of,
    scheduler_of,
    usual_layer,
    watching,
)
from tools.contract import vendor
from vllm_ascend.cli.check.isolation import enter_private_network

LAUNCH = re.compile(
    r"aclnn\w+(?<!WorkspaceSize)|triton:\w+|upload|download|copy|aclrtMemsetAsync"
    r"|aclrtMemcpyBatch\w*|aclrtLaunchKernel\w*|aclopCompileAndExecute\w*"
)
ATTENTION = ("aclnnFusedInferAttentionScore",)
COUNTED_STEPS = 4
CONTEXT_REQUESTS = 4
CONTEXT_STEPS = 20


def _inside(calls: list[str], begin: str, end: str) -> Iterator[tuple[bool, str]]:
    """Pairs each call with whether it lies between a `begin` and the next `end`."""
    inside = False
    for call in calls:
        if call == begin:
            inside = True
        elif call == end:
            inside = False
        yield inside, call


def launches_in(calls: list[str]) -> list[str]:
    """A task update calls its operator too, but launches nothing."""
    marked = _inside(calls, "aclmdlRICaptureTaskUpdateBegin", "aclmdlRICaptureTaskUpdateEnd")
    return [call for updating, call in marked if not updating and LAUNCH.fullmatch(call)]


def count(calls: list[str]) -> dict[str, int]:
    # Outside the worker the engine waits for an earlier step's tokens, as it does on CUDA.
    in_worker = [call for inside, call in _inside(calls, "enter", "leave") if inside]
    return {
        "launches": len(launches_in(calls)),
        "blocking_reads": sum(call.startswith("aclrtSynchronize") for call in in_worker),
        "task_updates": calls.count("aclmdlRICaptureTaskUpdateBegin"),
        "uploads": calls.count("upload"),
    }


def _accept_every_draft(scheduler: Any) -> None:
    """No operator computes, so the scheduler is told that each row gave a token."""
    update = scheduler.update_from_output
    rows_seen: Counter[str] = Counter()

    def is_past_its_prompt(name: str) -> bool:
        request = scheduler.requests.get(name)
        return request is not None and rows_seen[name] >= request.num_prompt_tokens

    def accepted(scheduled: Any, output: Any) -> Any:
        rows_seen.update(scheduled.num_scheduled_tokens)
        drafts = scheduled.scheduled_spec_decode_tokens
        output.sampled_token_ids = [
            [1] * (1 + len(drafts.get(name, ()))) if is_past_its_prompt(name) else []
            for name in output.req_ids
        ]
        return update(scheduled, output)

    scheduler.update_from_output = accepted


class WheelEngine:
    def start(self, side: str, options: dict[str, Any]) -> None:
        """`side` is "ours", or one of the official plugin's modes."""
        if "kv_transfer_config" in options:
            enter_private_network()
        vendor.load()
        import triton

        def log_launch(kernel: Any, *args: Any, **kwargs: Any) -> None:
            vendor.note_call(f"triton:{kernel.__name__}")

        triton.JITFunction.run = log_launch
        if side in official.MODES:
            options = options | official.stand_in_for_a_card(side)
        else:
            import vllm_ascend

            vllm_ascend.DRIVER_NODE = Path(os.devnull)
        from vllm import LLM
        from vllm.model_executor.models import registry

        registry._run_in_subprocess = lambda inspect: inspect()  # A child could not load the wheel.
        self._llm = LLM(**options)
        _accept_every_draft(scheduler_of(self._llm))
        marked = _inside(vendor.take_cann_calls(), "aclmdlRICaptureBegin", "aclmdlRICaptureEnd")
        runs = itertools.groupby(marked, lambda pair: pair[0])
        graphs = [launches_in([call for _, call in run]) for inside, run in runs if inside]
        deepest = max(graphs, key=lambda calls: sum(call.startswith(ATTENTION) for call in calls))
        self._captured_layer = usual_layer(deepest, ATTENTION)  # The target's, not the draft's.

    def captured_layer(self) -> list[str]:
        return self._captured_layer

    def _steps(self, step: str, sampling: str, requests: int, n: int) -> Iterator[Callable]:
        """Yields `n` steps to run, and does between them whatever is not to be measured."""
        if step == "decode":
            batch = Batch(self._llm, requests, sampling)
            batch.settle()
            yield from itertools.repeat(batch.decode, n)
            batch.close()
        elif step == "join":
            running = Batch(self._llm, min(requests, max(BATCHES) - 1), sampling)
            running.settle()
            for _ in range(n):
                newcomer = Batch(self._llm, 1, sampling)
                yield newcomer.join
                newcomer.close()
            running.close()
        else:
            for _ in range(n):
                batch = Batch(self._llm, requests, sampling, max_tokens=1)
                yield batch.prefill
                batch.close()

    @contextmanager
    def _marking_the_worker(self, padding: list[int]) -> Iterator[None]:
        runner = runner_of(self._llm)

        def enter() -> None:
            vendor.note_call("enter")

        def leave(result: object) -> None:
            vendor.note_call("leave")

        def note_padding(batch: Any) -> None:
            padding.append(padding_of(batch))

        with ExitStack() as stack:
            for method in ("execute_model", "sample_tokens"):
                stack.enter_context(watching(runner, method, enter, leave))
            stack.enter_context(watching(runner, "prepare_inputs", lambda: None, note_padding))
            yield

    def counts(self, step: str, sampling: str, requests: int) -> dict[str, Any]:
        """Counts the median step, because now and then one also gives requests new blocks."""
        seen = []
        for run in self._steps(step, sampling, requests, COUNTED_STEPS):
            padding: list[int] = []
            vendor.take_cann_calls()
            with self._marking_the_worker(padding):
                run()
            calls = vendor.take_cann_calls()
            launches = launches_in(calls)
            layer = self._captured_layer
            figures = count(calls) | {"padded_rows": sum(padding), "layer_operators": len(layer)}
            seen.append(figures | {"launched": launches, "layer": layer})
        return sorted(seen, key=lambda figures: figures["launches"])[len(seen) // 2]

    def cpu_seconds(self, step: str, sampling: str, requests: int, n: int) -> list[float]:
        """The CPU time of all the process's threads, for each of `n` steps."""
        seconds = []
        for run in self._steps(step, sampling, requests, n):
            vendor.take_cann_calls()
            start = time.process_time()
            run()
            seconds.append(time.process_time() - start)
        return seconds

    def at_context(self, step: str, tokens: int) -> tuple[float, int]:
        """The CPU seconds and the transient bytes of a step whose requests are that long."""
        import torch

        if step == "decode":
            batch = Batch(self._llm, CONTEXT_REQUESTS, "greedy", prompt_tokens=tokens)
            batch.settle()
            steps = CONTEXT_STEPS
        else:
            batch = Batch(self._llm, 1, "greedy", prompt_tokens=2 * tokens)
            steps = 1
            scheduler = scheduler_of(self._llm)
            budget = scheduler.max_num_scheduled_tokens
            batch.step()
            while scheduler.running[0].num_computed_tokens + 1.5 * budget < tokens:
                batch.step()
        vendor.take_cann_calls()
        torch.npu.reset_peak_memory_stats()
        held = torch.npu.memory_allocated()
        start = time.process_time()
        for _ in range(steps):
            batch.step()
        seconds = (time.process_time() - start) / steps
        transient_bytes = torch.npu.max_memory_allocated() - held
        batch.close()
        return seconds, transient_bytes

    def profile(self, step: str, sampling: str, requests: int, n: int) -> profiler.Seconds:
        seconds = profiler.Seconds()
        for run in self._steps(step, sampling, requests, n):
            vendor.take_cann_calls()
            with profiler.sampling(seconds):
                run()
        return seconds


if __name__ == "__main__":
    engine = WheelEngine()
    pipe = Connection(int(sys.argv[1]))
    while True:
        method, arguments = pipe.recv()
        pipe.send(getattr(engine, method)(*arguments))
