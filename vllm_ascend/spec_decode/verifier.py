"""Verifies a greedy batch in fewer launches than vLLM's sampler would."""

from typing import Any

from torch import Tensor
from typing_extensions import override
from vllm.v1.outputs import LogprobsTensors
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.sample.output import SamplingMaskTensors
from vllm.v1.worker.gpu.spec_decode.draft_logits import DraftLogitsCache
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler


class AscendRejectionSampler(RejectionSampler):
    _skips_race = False
    _has_raced_in_model_dtype = False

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
        is_copied = self.sampler.needs_logits_processing[input_batch.idx_mapping_np].any()
        # vLLM's chunks bound its fp32 copy of the logits. Without one, they only add launches.
        if not (is_copied or logprobs_dims or self.fly_window_size):
            max_chunk_logits = len(logits)

        temperatures = self.sampler.sampling_states.temperature.np[input_batch.idx_mapping_np]
        self._skips_race = not temperatures.any()
        # Logits also keep the model's dtype at a temperature of 1, but vLLM warms that dtype up
        # with greedy batches only. So the first of them launches the race, to have it compiled.
        if not is_copied and not self._has_raced_in_model_dtype:
            self._skips_race = False
            self._has_raced_in_model_dtype = True
        return super()._verify_in_chunks(
            logits, input_batch, draft_logits, draft_sampled, pos, max_chunk_logits, logprobs_dims
        )

    @override
    def _watermarking_kwargs(
        self, draft_sampled: Tensor, expanded_idx_mapping: Tensor, expanded_local_pos: Tensor
    ) -> dict[str, Any]:
        """This is the one place where a subclass can add to `rejection_sample`'s keywords."""
        keywords = super()._watermarking_kwargs(
            draft_sampled, expanded_idx_mapping, expanded_local_pos
        )
        return keywords | {"all_greedy": self._skips_race}
