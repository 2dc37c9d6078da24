"""At a real vocabulary the logits outweigh a thin model, so any unprofiled copy of them shows."""

import pytest
import torch
from vllm import SamplingParams
from vllm.sampling_params import StructuredOutputsParams

from tests.support import probe
from tests.support.engine import EXACT, Engine
from tests.support.reference import random_prompts

THIN = dict(vocab_size=151_936, hidden_size=64, intermediate_size=64)
BLOCK_TABLES = 1 << 20  # vLLM builds them after it has sized the cache.


def peak_and_allowance(worker):
    return torch.accelerator.max_memory_reserved(), worker.requested_memory


@pytest.mark.timeout(3600)
@pytest.mark.parametrize(
    ("requests", "drafts", "gib"),
    [
        (8, 8, 1),
        pytest.param(256, 8, 8, marks=pytest.mark.nightly),
        pytest.param(256, 15, 10, marks=pytest.mark.nightly),
    ],
)
def test_nothing_uses_more_than_was_set_aside(checkpoints, requests, drafts, gib):
    target = checkpoints.target(**THIN)
    draft = checkpoints.draft("dflash", target, **THIN)
    costliest = SamplingParams(
        temperature=0.6,
        top_k=20,
        top_p=0.95,
        presence_penalty=0.5,
        logprobs=20,
        prompt_logprobs=20,
        structured_outputs=StructuredOutputsParams(regex="[a-z]{50}"),
        max_tokens=2,
        detokenize=False,
    )
    with Engine(
        target,
        env={"VLLM_ASCEND_SIM_GIB": str(gib)},
        dtype="bfloat16",
        speculative_config={"method": "dflash", "model": draft, "num_speculative_tokens": drafts},
        max_num_seqs=requests,
        max_num_batched_tokens=None if requests == 256 else 128,
        kv_cache_memory_bytes=None,
        compilation_config={"decode_cudagraph_capture_request_sizes": [1, requests]},
    ) as engine:
        engine.on_workers(probe.watch_dispatch)
        engine.generate(random_prompts([12]), costliest)  # So that the grammar is compiled.
        steps = engine.call(run_together, random_prompts([12] * requests), costliest)
        ((peak, allowance),) = engine.on_workers(peak_and_allowance)
    assert [drafts + 1] * requests in [rows for *_, rows in steps]
    assert peak <= allowance + BLOCK_TABLES
    assert not EXACT or 0.9 * gib < allowance / 2**30 < gib


def run_together(llm, prompts, params):
    """A grammar is attached on another thread, and a request waits for its own."""
    core = llm.llm_engine
    for index, prompt in enumerate(prompts):
        core.add_request(str(index), {"prompt_token_ids": prompt}, params)
    for request in core.engine_core.engine_core.scheduler.requests.values():
        while request.structured_output_request.grammar is None:
            pass
    while core.has_unfinished_requests():
        core.step()
    return llm.collective_rpc(probe.take_steps)[0]
