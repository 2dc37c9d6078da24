"""vLLM's model runner, whole. This only listens to it, to keep the host's lengths exact."""

from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from vllm_ascend.attention import lengths
from vllm_ascend.attention.fused import read_lengths_from
from vllm_ascend.attention.ledger import LengthLedger
from vllm_ascend.ops.qwen3 import fuse_attention_inputs
from vllm_ascend.spec_decode import placeholders
from vllm_ascend.spec_decode.proposers import AscendDFlashProposer


class AscendModelRunner(GPUModelRunner):
    def __init__(self, vllm_config: VllmConfig, device: torch.device) -> None:
        super().__init__(vllm_config, device)
        self._ledger: LengthLedger | None = None
        self._placeholder_slots: list[int] = []

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        for model in filter(None, (self.get_model(), self.get_draft_model())):
            fuse_attention_inputs(model)

    def initialize_kv_cache(self, *args: Any, **kwargs: Any) -> None:
        super().initialize_kv_cache(*args, **kwargs)
        if self.speculator is None:
            read_lengths_from(lengths.from_host, self.attn_groups)
            return
        ledger = LengthLedger(self.max_num_reqs)
        if self.adaptive_verification is None:
            needed = read_lengths_from(ledger.target_lengths, self.attn_groups)
        else:  # It chooses even the query lengths on the device.
            needed = False
            read_lengths_from(lengths.from_device, self.attn_groups)
        if isinstance(self.speculator, AscendDFlashProposer):
            needed |= self.speculator.use_ledger(ledger)
        else:
            read_lengths_from(lengths.from_device, getattr(self.speculator, "attn_groups", []))
        self._ledger = ledger if needed else None

    def add_requests(self, scheduler_output: SchedulerOutput) -> None:
        super().add_requests(scheduler_output)
        for request in scheduler_output.scheduled_new_reqs:
            slot = self.req_states.req_id_to_index[request.req_id]
            if self._ledger is not None:
                self._ledger.admit(slot, request.num_computed_tokens)
            if request.req_id in scheduler_output.scheduled_spec_decode_tokens:
                self._placeholder_slots.append(slot)
                if self.adaptive_verification is not None:
                    placeholders.deny_budget(slot, self.adaptive_verification)

    def prepare_inputs(self, *args: Any, **kwargs: Any) -> InputBatch:
        batch = super().prepare_inputs(*args, **kwargs)
        if self._ledger is not None:
            self._ledger.begin_step(batch)
        while self._placeholder_slots:
            placeholders.leave_uncounted(self._placeholder_slots.pop(), self.req_states)
        return batch

    def postprocess_sampled(self, *args: Any, **kwargs: Any) -> None:
        super().postprocess_sampled(*args, **kwargs)
        if self._ledger is not None:
            self._ledger.end_step(self.req_states.num_computed_tokens.gpu)
