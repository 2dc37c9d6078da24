"""The proposers under `"lookup": true`: a model drafts N positions, and lookup may take all K."""

import copy
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.spec_decode.autoregressive.speculator import AutoRegressiveSpeculator
from vllm.v1.worker.gpu.spec_decode.dflash.speculator import DFlashSpeculator
from vllm.v1.worker.gpu.spec_decode.speculator import DraftModelSpeculator
from vllm.v1.worker.gpu.states import RequestState

from vllm_ascend.kernels.runner.lookup import Proposals, look_up
from vllm_ascend.spec_decode import proposers
from vllm_ascend.spec_decode.options import as_the_model_drafts


def _narrowed(vllm_config: VllmConfig) -> VllmConfig:
    assert vllm_config.speculative_config is not None
    narrowed = copy.copy(vllm_config)
    narrowed.speculative_config = as_the_model_drafts(vllm_config.speculative_config)
    return narrowed


class LookupProposer(DraftModelSpeculator):
    """A mixin that goes before one of our proposers, which is what `super()` reaches.

    That one's `speculative_config` and `num_speculative_steps` say N. Its `vllm_config` says K,
    as the shapes that it shares with the target must.
    """

    def __init__(
        self, vllm_config: VllmConfig, device: torch.device, req_states: RequestState
    ) -> None:
        self._req_states = req_states
        self._num_positions = vllm_config.num_speculative_tokens
        super().__init__(_narrowed(vllm_config), device)
        self.vllm_config.speculative_config = vllm_config.speculative_config

        self._tokens = self.draft_tokens.new_zeros(self.max_num_reqs, self._num_positions)
        self._starts = self.draft_tokens.new_zeros(self.max_num_reqs, dtype=torch.int32)
        self._ends = torch.zeros_like(self._starts)
        self.proposals = Proposals(self._tokens, self._starts, self._ends)

    @override
    def _init_draft_logits(self, target_model: torch.nn.Module) -> None:
        """Verification reads a row for each of the K positions."""
        num_drafts = self.num_speculative_steps
        self.num_speculative_steps = self._num_positions
        super()._init_draft_logits(target_model)
        self.num_speculative_steps = num_drafts

    def _candidates(self) -> Tensor | None:
        """The tokens whose cached logits the next draft clears, unless it rewrites them all."""
        return None

    @torch.inference_mode()
    @override
    def propose(
        self,
        input_batch: InputBatch,
        attn_metadata: dict[str, Any],
        slot_mappings: dict[str, Tensor],
        last_hidden_states: Tensor,
        aux_hidden_states: list[Tensor] | None,
        num_sampled: Tensor,
        *args: Any,
        num_speculative_tokens: int,
        dummy_run: bool = False,
        **kwargs: Any,
    ) -> Tensor:
        drafts = super().propose(  # type: ignore[safe-super, misc]
            input_batch,
            attn_metadata,
            slot_mappings,
            last_hidden_states,
            aux_hidden_states,
            num_sampled,
            *args,
            num_speculative_tokens=min(num_speculative_tokens, self.num_speculative_steps),
            dummy_run=dummy_run,
            **kwargs,
        )
        # A dummy step's slots belong to other requests.
        if num_speculative_tokens and not dummy_run:
            look_up(
                self.proposals,
                drafts=drafts,
                num_steps=num_speculative_tokens,
                all_token_ids=self._req_states.all_token_ids.gpu,
                total_len=self._req_states.total_len.gpu,
                max_len=self.draft_max_seq_len,
                idx_mapping=input_batch.idx_mapping,
                num_sampled=num_sampled,
                vocab_size=self.vocab_size,
                temperature=self.temperature,
                draft_logits=None if self.draft_logits is None else self.draft_logits.values,
                candidates=self._candidates(),
            )
        return self._tokens[: len(drafts)]


class _BesideBlock(LookupProposer, DFlashSpeculator):
    @override
    def _num_graph_context_tokens(self, num_reqs: int) -> int:
        """The draft's graph stores every row that the target verified."""
        return min(num_reqs * (self._num_positions + 1), self.max_num_tokens)


class _BesidePasses(LookupProposer, AutoRegressiveSpeculator):
    """vLLM reads from `vllm_config` whether to capture the later passes, and how many."""

    @override
    def init_cudagraph_manager(self, cudagraph_mode: CUDAGraphMode) -> None:
        super().init_cudagraph_manager(cudagraph_mode)
        assert self.decode_cudagraph_manager is not None
        self.decode_cudagraph_manager.vllm_config = _narrowed(self.vllm_config)

    @override
    def capture(self) -> None:
        vllm_config = self.vllm_config
        self.vllm_config = _narrowed(vllm_config)
        super().capture()
        self.vllm_config = vllm_config


class LookupDFlashProposer(_BesideBlock, proposers.AscendDFlashProposer):
    pass


class LookupDFlash2Proposer(_BesideBlock, proposers.AscendDFlash2Proposer):
    @override
    def _candidates(self) -> Tensor:
        return self.candidate_sampler.cached_candidate_ids


class LookupDSparkProposer(_BesideBlock, proposers.AscendDSparkProposer):
    pass


class LookupEagle3Proposer(_BesidePasses, proposers.AscendEagle3Proposer):
    pass


class LookupMtpProposer(_BesidePasses, proposers.AscendMtpProposer):
    pass
