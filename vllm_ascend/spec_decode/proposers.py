"""The proposers. vLLM's do the drafting; ours hand them the states that the trainer did."""

from typing import Any

import torch
from torch import Tensor
from typing_extensions import override
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.v1.worker.gpu.spec_decode.dflash.speculator import DFlashSpeculator
from vllm.v1.worker.gpu.spec_decode.dflash2.speculator import DFlash2Speculator
from vllm.v1.worker.gpu.spec_decode.dspark.speculator import DSparkSpeculator
from vllm.v1.worker.gpu.spec_decode.eagle.speculator import EagleSpeculator
from vllm.v1.worker.gpu.spec_decode.mtp.speculator import MTPSpeculator
from vllm.v1.worker.gpu.spec_decode.speculator import DraftModelSpeculator

from vllm_ascend.quantization import rotation
from vllm_ascend.spec_decode.mrope import FollowsMRope
from vllm_ascend.spec_decode.vocabulary import ReducedVocabulary


class AscendProposer(DraftModelSpeculator):
    def __init__(self, vllm_config: VllmConfig, device: torch.device) -> None:
        super().__init__(vllm_config, device)
        # A target gives each state once, in ascending order, and the last before its final norm.
        config = self.draft_model_config.hf_config
        states = getattr(config, "eagle_aux_hidden_state_layer_ids", ())  # MTP reads none.
        index = {state: i for i, state in enumerate(sorted(set(states)))}
        if states and config.reads_final_norm:
            index[vllm_config.model_config.get_total_num_hidden_layers()] = -1
        self._state_order = [index[state] for state in states]

    @override
    def load_model(self, target_model: torch.nn.Module) -> None:
        super().load_model(target_model)
        rotation.adapt(self.model, target_model, self.speculative_config)
        offsets = self.model.draft_id_to_target_id
        self._reduced = None if offsets is None else ReducedVocabulary(offsets, self.vocab_size)

    @override
    def supports_batch_sharded_draft_logits(self) -> bool:
        # The kernels of vLLM's sharded cache are neither in the kernel check nor tested here.
        return False

    @override
    def compute_draft_logits(self, *args: Any) -> Tensor:
        logits = super().compute_draft_logits(*args)
        return self._reduced.widen(logits) if self._reduced and self.use_draft_logits else logits

    @override
    def sample_draft(self, *args: Any, **kwargs: Any) -> Tensor:
        ids = super().sample_draft(*args, **kwargs)
        are_tokens = self.use_draft_logits or self.use_local_argmax_reduction
        return self._reduced.tokens(ids) if self._reduced and not are_tokens else ids

    @override
    def init_cudagraph_manager(self, cudagraph_mode: CUDAGraphMode) -> None:
        eager = self.speculative_config.enforce_eager
        super().init_cudagraph_manager(CUDAGraphMode.NONE if eager else cudagraph_mode)

    @override
    def propose(
        self,
        input_batch: Any,
        attn_metadata: Any,
        slot_mappings: Any,
        last_hidden_states: Tensor,
        aux_hidden_states: list[Tensor] | None,
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        if aux_hidden_states:
            given = [*aux_hidden_states, last_hidden_states]
            aux_hidden_states = [given[index] for index in self._state_order]
        inputs = input_batch, attn_metadata, slot_mappings, last_hidden_states, aux_hidden_states
        return super().propose(*inputs, *args, **kwargs)


class AscendDFlashProposer(AscendProposer, DFlashSpeculator):
    pass


class AscendDFlash2Proposer(AscendProposer, DFlash2Speculator):
    pass


class AscendDSparkProposer(AscendProposer, DSparkSpeculator):
    @override
    def load_model(self, target_model: torch.nn.Module) -> None:
        super().load_model(target_model)
        self._d2t_scatter_index = self._draft_scatter_buf = None  # The logits come widened.

    @override
    def _sample_logits(self, logits: Tensor, *args: Any) -> Tensor:
        if self._reduced and self.use_draft_logits:
            logits = self._reduced.widen(logits)
        return super()._sample_logits(logits, *args)


class AscendEagle3Proposer(AscendProposer, EagleSpeculator):
    hidden_states: Tensor

    def __init__(self, vllm_config: VllmConfig, device: torch.device) -> None:
        super().__init__(vllm_config, device)
        self.hidden_states = self.hidden_states.to(self.draft_model_config.dtype)


class AscendMtpProposer(AscendProposer, MTPSpeculator, FollowsMRope):
    @override
    def load_model(self, target_model: torch.nn.Module) -> None:
        super().load_model(target_model)
        rotation.adapt_mtp(self.model, target_model, self.vllm_config.model_config)

    @override
    def on_prefill_begin(self, num_reqs: int) -> None:
        super().on_prefill_begin(num_reqs)
        self.model.is_first_pass = True

    @override
    def on_multi_step_decode_begin(self, num_reqs: int) -> None:
        super().on_multi_step_decode_begin(num_reqs)
        self.model.is_first_pass = False
