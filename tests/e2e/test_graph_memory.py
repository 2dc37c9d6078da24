"""Graphs know only addresses: those of a pool that they share, and those of the weights."""

import pytest
import torch

from tests.support.engine import EXACT, Engine
from tests.support.reference import assert_greedy, tolerance, worst_draft_error
from vllm_ascend.graph.acl_graph import AclGraph


def spoil_outputs_at_the_next_replay(worker):
    """Whether a later graph really overwrites them depends on the pool's layout. Here it does."""
    runner, outputs = worker.model_runner, []
    execute, replay = runner.execute_model, AclGraph.replay
    worker.spoiled = 0

    def executing(*args, **kwargs):
        outputs.clear()
        result = execute(*args, **kwargs)
        if state := runner.execute_model_state:
            outputs.extend([state.hidden_states, *state.aux_hidden_states])
        return result

    def replaying(graph):
        while outputs:
            outputs.pop().fill_(torch.nan)
            worker.spoiled += 1
        replay(graph)

    runner.execute_model, AclGraph.replay = executing, replaying


def sampler_input_is_finite(worker):
    """Repeats the end of vLLM's warm-up, on states that the draft has overwritten."""
    runner, finite = worker.model_runner, []
    states = torch.full_like(runner._dummy_run(runner.max_num_reqs)[1], torch.nan)
    head = runner.model.logits_processor
    with head.register_forward_hook(lambda *call: finite.append(call[-1].isfinite().all().item())):
        runner._dummy_sampler_run(states)
    return finite


@pytest.mark.parametrize(
    "draft", ["eagle3-reduced", pytest.param("dflash", marks=pytest.mark.nightly)]
)
def test_nothing_reads_a_graphs_output_after_another_has_run(checkpoints, prompts, draft):
    target = checkpoints.target("qwen3_moe")
    speculation = checkpoints.speculation(draft, target)
    models = checkpoints.models[speculation["model"]], checkpoints.models[target]
    with Engine(
        target,
        speculative_config=speculation,
        max_num_seqs=5,
        max_num_batched_tokens=64,
    ) as engine:
        engine.watch()
        engine.on_workers(spoil_outputs_at_the_next_replay)
        assert_greedy(models[1], prompts, engine.tokens(prompts), EXACT)
        assert worst_draft_error(*models, engine.drafts()) < tolerance(EXACT)
        assert engine.on_workers(lambda worker: worker.spoiled) > [0]
        assert engine.on_workers(sampler_input_is_finite) == [[True]]


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("qwen3_moe", {}),
        pytest.param("qwen3", {}, marks=pytest.mark.nightly),
        pytest.param(
            *("qwen3_moe", {"tensor_parallel_size": 2, "enable_expert_parallel": True}),
            marks=pytest.mark.nightly,
        ),
    ],
)
def test_graphs_serve_reloaded_weights(checkpoints, prompts, kind, options):
    first, second = checkpoints.target(kind), checkpoints.target(kind, seed=7)
    speculation = checkpoints.speculation("dflash", first)
    draft = checkpoints.models[speculation["model"]]
    with Engine(
        first, speculative_config=speculation, enable_prefix_caching=False, **options
    ) as engine:
        engine.watch()
        for folder in (second, first):
            engine.call(
                lambda llm, path: llm.collective_rpc(
                    "reload_weights", kwargs={"weights_path": path}
                ),
                folder,
            )
            target = checkpoints.models[folder]
            assert_greedy(target, prompts[:3], engine.tokens(prompts[:3]), EXACT)
            assert worst_draft_error(draft, target, engine.drafts()) < tolerance(EXACT)
