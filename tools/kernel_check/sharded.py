"""The launches that --enable-batch-sharded-sampling adds, on the second of four ranks."""

from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from torch import float32, int32, int64
from vllm.v1.worker.gpu.sample import batch_shard

from tools.kernel_check.step import META, REQUESTS, Step, tensor

GROUP = SimpleNamespace(world_size=4, rank_in_group=1)
TOP_LOGPROBS = 20


def sample_in_shards(step: Step) -> None:
    step.idx_mapping_np = np.arange(REQUESTS)
    step.req_ids = [str(request) for request in range(REQUESTS)]
    step.cu_num_logits_np = np.arange(REQUESTS + 1) * (step.drafts + 1)
    step.seq_lens_cpu_upper_bound = torch.ones(REQUESTS)
    step.num_admitted_draft_tokens = step.num_draft_tokens_per_req = None
    with mock.patch.multiple(
        batch_shard,
        get_tp_group=lambda: GROUP,
        replace=lambda batch, **_: batch,
        tensor_model_parallel_all_gather=lambda part, dim: part,
    ):
        sharder = batch_shard.BatchSharder(
            max_num_reqs=REQUESTS,
            max_num_logits_per_req=step.drafts + 1,
            device=META,
            adaptive_verification_enabled=False,
        )
        *_, metadata = sharder.shard_sampler_inputs(step, grammar_output=None)
        for count_nans in (False, True):
            batch_shard.gather_sampler_output(
                local_output=_output(step),
                metadata=metadata,
                device=META,
                global_batch=step,
                local_batch=step,
                gather_num_nans=count_nans,
                logprobs_dims=(TOP_LOGPROBS, 0),
            )


def _output(step: Step) -> SimpleNamespace:
    rows = step.num_logits
    columns = TOP_LOGPROBS + 1
    return SimpleNamespace(
        sampled_token_ids=step.sampled,
        num_sampled=step.num_sampled,
        num_rejected=step.num_rejected,
        num_nans=tensor(int32, rows),
        logprobs_tensors=SimpleNamespace(
            logprob_token_ids=tensor(int64, rows, columns),
            logprobs=tensor(float32, rows, columns),
            selected_token_ranks=tensor(int64, rows),
        ),
    )
