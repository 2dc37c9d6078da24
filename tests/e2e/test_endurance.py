"""Long runs, and a dying worker."""

import json
import os
import random
import signal
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest
import torch

from tests.support import probe
from tests.support.engine import EXACT, Engine, greedy
from tests.support.reference import Answer, assert_greedy, assert_same_drafts, random_prompts
from tools.server import serve

pytestmark = pytest.mark.nightly


def churn(llm, seed, count, lengths=(1, 4, 30, 120, 129, 250)):
    """Returns how many requests finished whole, how many were aborted, and the greedy ones."""
    from vllm import SamplingParams

    generator, core = random.Random(seed), llm.llm_engine
    wanted, handles, finished, aborted, sent = {}, {}, 0, 0, 0
    greedy_names, survivors = set(), []
    while sent < count or wanted:
        while sent < count and len(wanted) < 12:
            name, sent = f"{seed}-{sent}", sent + 1
            (prompt,) = random_prompts([generator.choice(lengths)], sent % 50)
            wanted[name] = generator.randint(1, 24)
            sampling = generator.choice(
                [
                    {"temperature": 0, "logprobs": Answer.TOP},
                    {"temperature": 1.5, "top_k": 8, "seed": sent},
                    {"top_p": 0.9, "presence_penalty": 1.0, "logprobs": 2},
                ]
            )
            params = SamplingParams(max_tokens=wanted[name], ignore_eos=True, **sampling)
            if params.temperature == 0:
                greedy_names.add(name)
            handles[name] = core.add_request(name, {"prompt_token_ids": prompt}, params)
        for output in core.step():
            if output.finished:
                finished += len(output.outputs[0].token_ids) == wanted.pop(output.request_id)
                if output.request_id in greedy_names:
                    survivors.append((output.prompt_token_ids, Answer.of_output(output)))
        if wanted and generator.random() < 0.05:
            name = generator.choice(list(wanted))
            core.abort_request([handles[name]], internal=True)
            del wanted[name]
            aborted += 1
    return finished, aborted, survivors


def memory(worker):
    return torch.npu.memory_allocated(), psutil.Process().memory_info().rss


def test_soak(checkpoints):
    target = checkpoints.target("qwen3")
    probe_prompt = random_prompts([20], seed=99)
    with Engine(
        target,
        speculative_config=checkpoints.speculation("dflash", target),
        num_gpu_blocks_override=10,
        max_num_batched_tokens=128,
    ) as engine:
        engine.watch()
        engine.tokens(probe_prompt)
        expected, usage, outcomes = engine.drafts(), [], []
        for seed in range(10):
            *counts, survivors = engine.call(churn, seed, 100)
            outcomes.append(counts)
            assert_greedy(checkpoints.models[target], *zip(*survivors, strict=True), EXACT)
            engine.drafts()
            engine.tokens(probe_prompt)
            assert_same_drafts(engine.drafts(), expected, EXACT)
            usage += engine.on_workers(memory)
        assert engine.counter("vllm:num_preemptions") > 0
    finished, aborted = map(sum, zip(*outcomes, strict=True))
    assert finished + aborted == 1000 and aborted > 0
    (device_early, host_early), (device_late, host_late) = usage[2], usage[-1]
    assert device_late - device_early < 1 << 20
    assert host_late - host_early < 64 << 20


def test_default_piecewise_sizes_fit_an_old_drivers_streams(checkpoints):
    target = checkpoints.target(num_hidden_layers=64, hidden_size=64, num_attention_heads=2)
    draft = checkpoints.draft("dflash", target, hidden_size=64)
    with Engine(
        target,
        env={"VLLM_ASCEND_DRIVER_VERSION": "25.2.0"},
        speculative_config={"method": "dflash", "model": draft, "num_speculative_tokens": 3},
        compilation_config={"cudagraph_mode": "PIECEWISE"},
        tensor_parallel_size=2,
        max_num_seqs=32,
        max_num_batched_tokens=256,
        kv_cache_memory_bytes=256 << 20,
    ) as engine:
        assert len(engine.tokens(random_prompts([5]), greedy(4))[0]) == 4
        (captured, _), _ = engine.on_workers(probe.captured_and_planned)[0]
    assert len(captured) == 9 and captured[-1] == 32 * 4  # Ten sizes would not fit the budget.


def test_a_killed_worker_ends_the_server_with_an_error(checkpoints):
    target = checkpoints.target("qwen3")
    speculation = json.dumps(checkpoints.speculation("dflash", target))
    flags = ["-tp", "2", "--max-num-seqs", "4", "--speculative-config", speculation]
    request = {"model": target, "prompt": "a", "max_tokens": 30000, "ignore_eos": True}
    env = os.environ | {"VLLM_ASCEND_SIM_GIB": "1"}
    with serve(target, *flags, env=env) as server, ThreadPoolExecutor() as pool:
        reply = pool.submit(httpx.post, f"{server.url}/v1/completions", json=request, timeout=300)
        while not server.metrics()["vllm:generation_tokens_total"]:
            assert not reply.done()
        children = psutil.Process(server.process.pid).children(recursive=True)
        workers = [child for child in children if "Worker" in child.name()]
        os.kill(workers[-1].pid, signal.SIGKILL)
        assert reply.result().status_code == 500
        server.process.wait(timeout=120)
        assert "died unexpectedly" in server.log
