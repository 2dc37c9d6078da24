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
    params = SamplingParams.for_sampler_warmup()
    # memory/logprobs.py has a reserve for any more than these.
    params.logprobs = min(max(runner.model_config.max_logprobs, 1), runner.vocab_size, PROFILED)
    batch = _largest_batch(runner)
    for slot in range(batch.num_reqs):
        runner.sampler.add_request(slot, params)
    runner.sampler.apply_staged_writes()

    masks = batch.num_reqs * runner.decode_query_len, cdiv(runner.vocab_size, 32)
    grammar = GrammarOutput(batch.req_ids, np.full(masks, -1, dtype=np.int32))
    pool = runner.structured_outputs_worker.grammar_bitmask
    for _ in range(pool.max_concurrency):  # Each of its buffers grows at first use, for good.
        pool.copy_to_uva(grammar.grammar_bitmask)

    rows = min(runner.max_num_tokens, prompt_logprob.CHUNK_SIZE)
    size = max(rows, batch.num_tokens), runner.model_config.get_hidden_size()
    hidden = torch.zeros(size, dtype=runner.dtype, device=runner.device)
    runner.sample(hidden, batch, grammar)
    tokens = hidden.new_zeros(rows, dtype=torch.int64)
    prompt_logprob.compute_prompt_logprobs_with_chunking(
        tokens, hidden[:rows], runner.model.compute_logits, params.logprobs
    )


def _largest_batch(runner: GPUModelRunner) -> InputBatch:
    requests, length = most_sampled(runner.vllm_config), runner.decode_query_len
    rows = requests * length
    batch = InputBatch.make_dummy(requests, rows, runner.input_buffers)
    states, depths = expand_idx_mapping(batch.idx_mapping, rows, batch.query_start_loc, length)
    return replace(
        batch,
        logits_indices=torch.arange(rows, device=runner.device),
        cu_num_logits=batch.query_start_loc.clone(),
        cu_num_logits_np=batch.query_start_loc_np,
        expanded_idx_mapping=states,
        expanded_local_pos=depths,
        num_draft_tokens=rows - requests,
    )
