"""Why worker/runner.py turns prompt log-probabilities off for a padded request."""

import numpy as np
import torch
from vllm import SamplingParams
from vllm.v1.worker.gpu.input_batch import InputBatch, InputBuffers
from vllm.v1.worker.gpu.sample.prompt_logprob import PromptLogprobsWorker


def test_vllm_still_scores_placeholders_as_prompt_tokens():
    device, drafts = torch.device("npu"), 3
    batch = InputBatch.make_dummy(1, 1 + drafts, InputBuffers(1, 1 + drafts, device))
    batch.num_draft_tokens, batch.num_draft_tokens_per_req = drafts, np.array([drafts])
    (request,) = batch.req_ids
    worker = PromptLogprobsWorker(max_num_reqs=1, device=device)
    worker.add_request(request, 0, SamplingParams(prompt_logprobs=1))
    scored = worker.compute_prompt_logprobs(
        logits_fn=lambda hidden: hidden,
        hidden_states=torch.randn(1 + drafts, 64).to(device),
        input_batch=batch,
        all_token_ids=torch.zeros(1, 8, dtype=torch.int32, device=device),
        num_computed_tokens=torch.zeros(1, dtype=torch.int32, device=device),
        prompt_lens=np.array([1]),
    )
    assert len(scored[request].logprobs) == drafts  # A prompt of one token has none.
