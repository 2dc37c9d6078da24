"""Runs the same requests with and without decode context parallelism, step by step."""

import threading
from collections import Counter
from dataclasses import dataclass

from tests.support import probe
from tests.support.engine import EXACT
from tests.support.reference import Answer


@dataclass
class Step:
    mode: str
    rows: dict[str, int]  # By request.
    accepted: dict[str, int]


def sharded(**options):
    return dict(tensor_parallel_size=2, decode_context_parallel_size=2) | options


def watch_steps(worker):
    """Records each step's accepted drafts. `probe.watch_dispatch` must be watching too."""
    runner = worker.model_runner
    sample = runner.sample
    worker.seen_samples = []
    worker.costs = Counter()

    def watched(hidden_states, batch, *args, **kwargs):
        output, num_sampled, *rest = sample(hidden_states, batch, *args, **kwargs)
        worker.seen_samples.append((list(batch.req_ids), num_sampled.clone()))
        return output, num_sampled, *rest

    runner.sample = watched
    if EXACT:
        _count_waits_and_updates(worker.costs)


def _count_waits_and_updates(costs):
    from vllm_ascend.sim import trace

    note = trace.note
    thread = threading.current_thread()  # vLLM awaits a step's tokens on another, as on CUDA.

    def counted(kind, *args, **details):
        if kind in ("wait", "update") and threading.current_thread() is thread:
            costs[kind] += 1
        note(kind, *args, **details)

    trace.note = counted


def take_steps(worker):
    """The steps, and their waits and task updates. Only a last pipeline stage has any."""
    costs = dict(worker.costs)
    steps = []
    dispatched = probe.take_steps(worker)
    for (mode, *_, rows), (req_ids, num_sampled) in zip(
        dispatched, worker.seen_samples, strict=False
    ):
        names = [req_id.partition("-")[0] for req_id in req_ids]  # vLLM adds a random suffix.
        accepted = (num_sampled.cpu() - 1).clamp(min=0).tolist()
        steps.append(
            Step(
                mode,
                rows=dict(zip(names, rows, strict=True)),
                accepted=dict(zip(names, accepted, strict=True)),
            )
        )
    return steps, costs


def answers_on_schedule(engine, arrivals, params):
    """`arrivals` has each prompt with the step at which it joins. Also returns their hits."""

    def run(llm):
        core = llm.llm_engine
        done = {}
        step = 0
        while len(done) < len(arrivals):
            for index, (joins, prompt) in enumerate(arrivals):
                if joins == step:
                    core.add_request(str(index), {"prompt_token_ids": prompt}, params[index])
            if core.has_unfinished_requests():
                done |= {int(out.request_id): out for out in core.step() if out.finished}
            step += 1
        return [done[index] for index in range(len(arrivals))]

    outputs = engine.call(run)
    return list(map(Answer.of_output, outputs)), [out.num_cached_tokens for out in outputs]


def bytes_for_each_token(engine):
    """The size of the first rank's caches, over the tokens that vLLM has room for in them."""
    sizes = engine.on_workers(
        lambda worker: sum(cache.nbytes for cache in worker.model_runner.kv_caches)
    )
    return sizes[0] / engine.call(
        lambda llm: llm.llm_engine.vllm_config.cache_config.kv_cache_size_tokens
    )
