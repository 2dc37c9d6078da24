"""The most that sampling can ask of memory, run once while vLLM measures.

vLLM profiles one row of logits for each request. A step may verify K + 1 rows of each, under a
grammar and with log-probabilities, and then score a prompt.
"""

from dataclasses import replace

import numpy as np
import torch
from vllm import SamplingParams
from vllm.utils.math_utils import cdiv
from vllm.v1.core.sched.output import GrammarOutput
from vllm.v1.worker.gpu.input_batch import InputBatch, expand_idx_mapping
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.sample import prompt_logprob

from vllm_ascend.deployment.memory.estimates import most_sampled
from vllm_ascend.deployment.memory.logprobs import PROFILED


def rehearse_sampling(runner: GPUModelRunner) -> None:
    """Call it only on the last pipeline stage, which is the one that samples."""
    assert runner.sampler is not None and runner.structured_outputs_worker is not None
    # deployment/memory/logprobs.py has a reserve for any more than these.
    num_logprobs = min(max(runner.model_config.max_logprobs, 1), runner.vocab_size, PROFILED)
    params = SamplingParams.for_sampler_warmup()
    params.logprobs = num_logprobs
    batch = _largest_batch(runner)
    for slot in range(batch.num_reqs):
        runner.sampler.add_request(slot, params)
    runner.sampler.apply_staged_writes()

    bitmask_shape = (batch.num_reqs * runner.decode_query_len, cdiv(runner.vocab_size, 32))
    grammar_output = GrammarOutput(batch.req_ids, np.full(bitmask_shape, -1, dtype=np.int32))
    pool = runner.structured_outputs_worker.grammar_bitmask
    for _ in range(pool.max_concurrency):  # Each of its buffers grows at first use, for good.
        pool.copy_to_uva(grammar_output.grammar_bitmask)

    num_prompt_tokens = min(runner.max_num_tokens, prompt_logprob.CHUNK_SIZE)
    hidden_states = torch.zeros(
        max(num_prompt_tokens, batch.num_tokens),
        runner.model_config.get_hidden_size(),
        dtype=runner.dtype,
        device=runner.device,
    )
    runner.sample(hidden_states, batch, grammar_output)
    prompt_logprob.compute_prompt_logprobs_with_chunking(
        prompt_token_ids=hidden_states.new_zeros(num_prompt_tokens, dtype=torch.int64),
        prompt_hidden_states=hidden_states[:num_prompt_tokens],
        logits_fn=runner.model.compute_logits,
        num_prompt_logprobs=num_logprobs,
    )


def _largest_batch(runner: GPUModelRunner) -> InputBatch:
    """A dummy batch in which every row has logits, as when all requests verify their drafts."""
    num_reqs = most_sampled(runner.vllm_config)
    query_len = runner.decode_query_len
    num_tokens = num_reqs * query_len
    batch = InputBatch.make_dummy(num_reqs, num_tokens, runner.input_buffers)
    expanded_idx_mapping, expanded_local_pos = expand_idx_mapping(
        batch.idx_mapping, num_tokens, batch.query_start_loc, query_len
    )
    return replace(
        batch,
        logits_indices=torch.arange(num_tokens, device=runner.device),
        cu_num_logits=batch.query_start_loc.clone(),
        cu_num_logits_np=batch.query_start_loc_np,
        expanded_idx_mapping=expanded_idx_mapping,
        expanded_local_pos=expanded_local_pos,
        num_draft_tokens=num_tokens - num_reqs,
    )
