"""Watches a worker from the inside, without changing what it does or when it waits."""

import contextlib
import pickle
import threading
from collections import Counter
from pathlib import Path

import torch

WATCHING_LAUNCHES = 4  # The copies that `watch_drafts` adds to each draft.


class Probe:
    """A worker extension."""

    def run_from(self, folder):
        result = pickle.loads(Path(folder, "function").read_bytes())(self)
        name = f"result-{self.parallel_config.data_parallel_index}-{self.rank}"
        Path(folder, name).write_bytes(pickle.dumps(result))


def watch_drafts(worker):
    runner = worker.model_runner
    proposer = runner.speculator
    states = runner.req_states
    worker.seen_drafts = []
    if proposer is None:
        return
    propose = proposer.propose

    def watched(*args, **kwargs):
        tokens = propose(*args, **kwargs)
        if not kwargs.get("dummy_run") and kwargs["num_speculative_tokens"]:
            slots = args[0].idx_mapping
            logits = getattr(proposer, "draft_logits", None)
            worker.seen_drafts.append(
                (
                    states.all_token_ids.gpu[slots],
                    states.num_computed_tokens.gpu[slots],
                    tokens.clone(),
                    tokens[..., None].clone() if logits is None else logits.values[slots],
                )
            )
        return tokens

    proposer.propose = watched


def take_drafts(worker):
    """Maps each context, with its anchor token, to the tokens and logits drafted for it."""
    drafts = {}
    for step in worker.seen_drafts:
        for history, computed, tokens, logits in zip(*(t.cpu() for t in step), strict=True):
            drafts[tuple(history[: computed + 1].tolist())] = (
                tokens.tolist(),
                logits.float().numpy(),
            )
    worker.seen_drafts.clear()
    return drafts


@torch.inference_mode()
def poison_cache(worker):
    """Makes any read of a key that no request has written show in the output."""
    for cache in worker.model_runner.kv_caches:
        # Block 0 is vLLM's null block, which padding reads. States are raw bytes.
        cache[1:].fill_(torch.nan if cache.is_floating_point() else -1)


def null_blocks_are_finite(worker):
    """Padding reads them. Attention runs on unwritten memory while pieces are captured."""
    caches = [cache for cache in worker.model_runner.kv_caches if cache.is_floating_point()]
    return all(cache[0].isfinite().all().item() for cache in caches)


def watch_dispatch(worker):
    """Records each real target step as (graph mode, real rows, padded rows, rows by request)."""
    runner = worker.model_runner
    prepare = runner.prepare_inputs
    worker.seen_steps = []

    def watched(scheduled, state, graph, *args):
        batch = prepare(scheduled, state, graph, *args)
        rows = batch.num_scheduled_tokens.tolist()
        step = graph.cg_mode.name, batch.num_tokens, batch.num_tokens_after_padding, rows
        worker.seen_steps.append(step)
        return batch

    runner.prepare_inputs = watched


def take_steps(worker):
    steps = list(worker.seen_steps)
    worker.seen_steps.clear()
    return steps


def pads_a_prompt_in_pieces(steps, verify_len=None):
    """With `verify_len`, that step must also hold a request that decodes so many rows."""
    return any(
        mode == "PIECEWISE" and real < padded and (verify_len is None or verify_len in rows[:-1])
        for mode, real, padded, rows in steps
    )


def captured_and_planned(worker):
    """The rows of the target's and the draft's graphs, as captured and as planned."""
    from vllm.distributed import get_pp_group

    from vllm_ascend.deployment.plan import report
    from vllm_ascend.deployment.plan.config import plan_of
    from vllm_ascend.deployment.plan.stages import stages_of
    from vllm_ascend.device.runtime import current_chip
    from vllm_ascend.worker.captured import graphs_of

    stage = stages_of(worker.vllm_config)[get_pp_group().rank_in_group]
    runner = worker.model_runner
    plan = plan_of(worker.vllm_config, current_chip(), stage)
    captured = [*graphs_of(runner)], [*graphs_of(runner.speculator)]
    assert [*report.departures(plan, *captured)] == []  # It compares their pieces too.
    planned = plan.target_graphs, plan.draft_graphs

    def rows_of(graphs):
        return sorted(graph.rows for graph in graphs)

    return [(rows_of(target), rows_of(draft)) for target, draft in (captured, planned)]


def watch_step_costs(worker):
    """Counts each step's events by kind, on the model's thread.

    vLLM also awaits outputs between steps and on a second thread, as it does on CUDA.
    """
    from tools.bench.workload import watching
    from vllm_ascend.sim import trace

    note = trace.note
    stepping = []
    worker.step_costs = []

    def counting(kind, *args, **details):
        if threading.get_ident() in stepping:
            worker.step_costs[-1][kind] += 1
        note(kind, *args, **details)

    def resume():
        stepping.append(threading.get_ident())

    def begin():
        worker.step_costs.append(Counter())
        resume()

    trace.note = counting
    worker.step_watches = contextlib.ExitStack()
    for method, enter in (("execute_model", begin), ("sample_tokens", resume)):
        watch = watching(worker.model_runner, method, enter, lambda _: stepping.pop())
        worker.step_watches.enter_context(watch)


def reads_in_steps(worker):
    return sum(step["wait"] for step in worker.step_costs)
