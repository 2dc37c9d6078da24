"""The proposers. vLLM's do the drafting; ours hand them the states that the trainer did."""

from typing import Any

import torch
from torch import Tensor
from typing_extensions import override
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.v1.core.sched.output import NewRequestData
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.spec_decode.dflash.speculator import DFlashSpeculator
from vllm.v1.worker.gpu.spec_decode.dflash2.speculator import DFlash2Speculator
from vllm.v1.worker.gpu.spec_decode.dspark.speculator import DSparkSpeculator
from vllm.v1.worker.gpu.spec_decode.eagle.speculator import EagleSpeculator
from vllm.v1.worker.gpu.spec_decode.mtp.speculator import MTPSpeculator
from vllm.v1.worker.gpu.spec_decode.speculator import DraftModelSpeculator
from vllm.v1.worker.gpu.spec_decode.target_dependent_ar.speculator import (
    TargetDependentARSpeculator,
)

from vllm_ascend.attention.lengths import NeedsHostLengths, builders_of
from vllm_ascend.quantization import rotation
from vllm_ascend.spec_decode.lookahead import ReadsCutTokens
from vllm_ascend.spec_decode.mrope import FollowsMRope
from vllm_ascend.spec_decode.padding import MarksPadding
from vllm_ascend.spec_decode.vocabulary import ReducedVocabulary


class AscendProposer(DraftModelSpeculator):
    """A mixin that goes before one of vLLM's speculators, which is what `super()` reaches."""

    def __init__(self, vllm_config: VllmConfig, device: torch.device) -> None:
        super().__init__(vllm_config, device)
        # A target gives each state once, in ascending order, and the last before its final norm.
        config = self.draft_model_config.hf_config
        layer_ids = getattr(config, "eagle_aux_hidden_state_layer_ids", ())  # MTP reads none.
        index_of = {layer_id: index for index, layer_id in enumerate(sorted(set(layer_ids)))}
        if layer_ids and config.reads_final_norm:
            # `propose` appends the normed state to the others.
            index_of[vllm_config.model_config.get_total_num_hidden_layers()] = -1
        self._state_order = [index_of[layer_id] for layer_id in layer_ids]

    @override
    def load_model(self, target_model: torch.nn.Module) -> None:
        super().load_model(target_model)
        rotation.adapt(self.model, target_model, self.speculative_config)
        offsets = self.model.draft_id_to_target_id
        self._reduced_vocab = (
            None if offsets is None else ReducedVocabulary(offsets, self.vocab_size)
        )

    @override
    def supports_batch_sharded_draft_logits(self) -> bool:
        # The kernels of vLLM's sharded cache are neither in the kernel check nor tested here.
        return False

    @override
    def compute_draft_logits(self, *args: Any) -> Tensor:
        logits = super().compute_draft_logits(*args)
        if self._reduced_vocab and self.use_draft_logits:
            return self._reduced_vocab.widen(logits)
        return logits

    @override
    def sample_draft(self, *args: Any, **kwargs: Any) -> Tensor:
        sampled_ids = super().sample_draft(*args, **kwargs)
        are_target_ids = self.use_draft_logits or self.use_local_argmax_reduction
        if self._reduced_vocab and not are_target_ids:
            return self._reduced_vocab.tokens(sampled_ids)
        return sampled_ids

    @override
    def init_cudagraph_manager(self, cudagraph_mode: CUDAGraphMode) -> None:
        if self.speculative_config.enforce_eager:
            cudagraph_mode = CUDAGraphMode.NONE
        super().init_cudagraph_manager(cudagraph_mode)  # type: ignore[safe-super]

    @override
    def _configure_decode_metadata_update(self) -> None:
        """The ledger knows the lengths of our drafts' passes, so vLLM need not build each's."""
        for builder in builders_of(self.attn_groups, NeedsHostLengths):
            builder.supports_draft_decode_metadata_update = True
        super()._configure_decode_metadata_update()

    @override
    def propose(
        self,
        input_batch: InputBatch,
        attn_metadata: dict[str, Any],
        slot_mappings: dict[str, Tensor],
        last_hidden_states: Tensor,
        aux_hidden_states: list[Tensor] | None,
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        if aux_hidden_states:
            target_states = [*aux_hidden_states, last_hidden_states]
            aux_hidden_states = [target_states[index] for index in self._state_order]
        return super().propose(  # type: ignore[safe-super]
            input_batch,
            attn_metadata,
            slot_mappings,
            last_hidden_states,
            aux_hidden_states,
            *args,
            **kwargs,
        )


class AscendDFlashProposer(AscendProposer, DFlashSpeculator):
    pass


class AscendDFlash2Proposer(AscendProposer, DFlash2Speculator):
    pass


class AscendDSparkProposer(MarksPadding, AscendProposer, DSparkSpeculator):
    @override
    def _padding_rows(self, num_tokens: int) -> Tensor:
        is_idle = self.target_input_buffers.is_padding[:1]
        return self.input_buffers.is_padding[:num_tokens] | is_idle

    @override
    def load_model(self, target_model: torch.nn.Module) -> None:
        super().load_model(target_model)
        # `_sample_logits` widens the logits, so vLLM need not scatter them.
        self._d2t_scatter_index = None
        self._draft_scatter_buf = None

    @override
    def _sample_logits(self, logits: Tensor, *args: Any) -> Tensor:
        if self._reduced_vocab and self.use_draft_logits:
            logits = self._reduced_vocab.widen(logits)
        return super()._sample_logits(logits, *args)


class AscendAutoregressiveProposer(AscendProposer, TargetDependentARSpeculator):
    """Makes a pass for each token. All but the first lie in one graph."""

    def __init__(self, vllm_config: VllmConfig, device: torch.device) -> None:
        super().__init__(vllm_config, device)
        self._req_ids: list[str] = []
        # The batch whose slots, temperatures and seeds the draft's buffers hold.
        self._copied_req_ids: list[str] | None = None

    @override
    def _configure_decode_metadata_update(self) -> None:
        super()._configure_decode_metadata_update()
        if self.speculative_config.uses_dynamic_speculative_decoding():
            # vLLM would capture each size again for each K, which the plan has no streams for.
            self.supports_decode_metadata_update = False

    @override
    def capture(self) -> None:
        self._copied_req_ids = None
        super().capture()

    @override
    def add_request(self, req_index: int, new_req_data: NewRequestData) -> None:
        self._copied_req_ids = None  # A resumed request keeps its id, but not its slot.
        super().add_request(req_index, new_req_data)

    @override
    def propose(self, input_batch: InputBatch, *args: Any, **kwargs: Any) -> Tensor:
        self._req_ids = input_batch.req_ids
        return super().propose(input_batch, *args, **kwargs)

    @override
    def _copy_request_inputs(
        self,
        num_reqs: int,
        idx_mapping: Tensor,
        temperature: Tensor,
        seeds: Tensor,
        dummy_run: bool = False,
    ) -> None:
        """These take four launches, and change only with the batch."""
        if dummy_run or self._req_ids != self._copied_req_ids:
            super()._copy_request_inputs(num_reqs, idx_mapping, temperature, seeds, dummy_run)
            self._copied_req_ids = None if dummy_run else self._req_ids


class AscendEagle3Proposer(AscendAutoregressiveProposer, EagleSpeculator):
    hidden_states: Tensor

    def __init__(self, vllm_config: VllmConfig, device: torch.device) -> None:
        super().__init__(vllm_config, device)
        self.hidden_states = self.hidden_states.to(self.draft_model_config.dtype)


class AscendMtpProposer(MarksPadding, AscendAutoregressiveProposer, MTPSpeculator, FollowsMRope):
    @override
    def _padding_rows(self, num_tokens: int) -> Tensor:
        if self._is_first_pass:  # It has the target's rows, and a later pass one for each request.
            return self.target_input_buffers.is_padding[:num_tokens]
        return self.idx_mapping[:num_tokens] < 0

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


class AscendMultiModuleMtpProposer(MarksPadding, AscendProposer, ReadsCutTokens):
    """Runs each module over the rows of the target's step. All lie in one graph."""

    @override
    def _padding_rows(self, num_tokens: int) -> Tensor:
        return self.target_input_buffers.is_padding[:num_tokens]
