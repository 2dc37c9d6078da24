"""vLLM verifies a large batch in chunks, to bound its fp32 copy of the logits."""

from torch import Tensor
from typing_extensions import override
from vllm.v1.outputs import LogprobsTensors
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.sample.output import SamplingMaskTensors
from vllm.v1.worker.gpu.spec_decode.draft_logits import DraftLogitsCache
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler


class AscendRejectionSampler(RejectionSampler):
    @override
    def _verify_in_chunks(
        self,
        logits: Tensor,
        input_batch: InputBatch,
        draft_logits: DraftLogitsCache | None,
        draft_sampled: Tensor,
        pos: Tensor,
        max_chunk_logits: int,
        logprobs_dims: tuple[int, int] | None,
    ) -> tuple[Tensor, Tensor, LogprobsTensors | None, SamplingMaskTensors | None]:
        """A greedy batch makes no such copy, so more chunks would only be more launches."""
        is_copied = self.sampler.needs_logits_processing[input_batch.idx_mapping_np].any()
        if not (is_copied or logprobs_dims or self.fly_window_size):
            max_chunk_logits = len(logits)
        return super()._verify_in_chunks(
            logits, input_batch, draft_logits, draft_sampled, pos, max_chunk_logits, logprobs_dims
        )
