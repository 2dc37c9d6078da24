"""vLLM's model runner, whole. This listens to it, to keep the host's lengths exact."""

from typing import Any

import torch
from torch.distributed import ReduceOp
from typing_extensions import override
from vllm.config import VllmConfig
from vllm.distributed import get_dcp_group, get_dp_group, get_tp_group
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_states.default import DefaultModelState

from vllm_ascend.attention import lengths
from vllm_ascend.attention.backend import NeedsLogitStarts
from vllm_ascend.attention.latent.shards import has_own_communicator
from vllm_ascend.attention.lengths import NeedsHostLengths, builders_of, read_lengths_from
from vllm_ascend.attention.lengths.ledger import LengthLedger, MultiModuleLedger
from vllm_ascend.deployment.plan import states
from vllm_ascend.distributed.groups import connect
from vllm_ascend.distributed.pipeline import open_communicators
from vllm_ascend.kernels.runner.draft_counts import count_drafts
from vllm_ascend.lora.manager import AscendLoRAManager
from vllm_ascend.models.qwen3 import fuse_attention_inputs
from vllm_ascend.ops.moe.exchange import connect_experts
from vllm_ascend.spec_decode.mrope import FollowsMRope
from vllm_ascend.spec_decode.proposers import AscendMultiModuleMtpProposer, AscendProposer
from vllm_ascend.spec_decode.verifier import AscendRejectionSampler
from vllm_ascend.worker.balancer import AscendEplbController
from vllm_ascend.worker.draft_tokens import DraftTokens, without_clearing_drafts
from vllm_ascend.worker.peak import rehearse_sampling
from vllm_ascend.worker.positions import HostRopeState
from vllm_ascend.worker.steps import StepReportingRunner


class AscendModelRunner(StepReportingRunner):
    def __init__(self, vllm_config: VllmConfig, device: torch.device) -> None:
        super().__init__(vllm_config, device)
        self._ledger: LengthLedger | None = None
        self._rope: HostRopeState | None = None
        self._placeholder_slots: list[int] = []
        self._logit_start_readers: list[NeedsLogitStarts] = []
        self._draft_tokens = self.req_states.draft_tokens.as_subclass(DraftTokens)
        self.req_states.draft_tokens = self._draft_tokens
        self.eplb = AscendEplbController(self.parallel_config, device)
        connect(get_tp_group())
        if has_own_communicator(self.parallel_config):
            connect(get_dcp_group())
        if self.pp_handler is not None:
            open_communicators(self.pp_handler)

    @override
    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        models = list(filter(None, (self.get_model(), self.get_draft_model())))
        for model in models:
            fuse_attention_inputs(model)
        connect_experts(self.vllm_config, models)
        if self.model_config.uses_mrope:
            self._keep_positions_on_host()
        if self.rejection_sampler is not None:
            assert self.sampler is not None and self.speculative_config is not None
            self.rejection_sampler = AscendRejectionSampler(
                self.sampler, self.speculative_config, self.device
            )

    @override
    def load_lora_model(
        self, model: torch.nn.Module, vllm_config: VllmConfig, device: torch.device
    ) -> torch.nn.Module:
        self.lora_manager: AscendLoRAManager = AscendLoRAManager(vllm_config, device)
        return self.lora_manager.create_lora_manager(model, vllm_config)

    @override
    def reload_weights(self, *args: Any, **kwargs: Any) -> None:
        if self.parallel_config.enable_eplb:  # vLLM would load experts where they first were.
            raise ValueError("Weights cannot be reloaded under --enable-eplb. Restart the server.")
        super().reload_weights(*args, **kwargs)

    def _keep_positions_on_host(self) -> None:
        model_state = self.model_state
        assert isinstance(model_state, DefaultModelState) and model_state.rope_state is not None
        self._rope = HostRopeState(model_state.rope_state)
        model_state.rope_state = self._rope
        if self.supports_mm_inputs and isinstance(self.speculator, FollowsMRope):
            self.speculator.follow(self._rope.positions)

    @override
    def initialize_kv_cache(
        self, kv_cache_config: KVCacheConfig, is_profiling: bool = False, *args: Any, **kwargs: Any
    ) -> None:
        if kv_cache_config.has_mamba_layers and not is_profiling:
            self._admit_what_fits(kv_cache_config)
        super().initialize_kv_cache(kv_cache_config, is_profiling, *args, **kwargs)
        self._logit_start_readers = builders_of(self.attn_groups, NeedsLogitStarts)
        self._choose_length_sources()

    def _choose_length_sources(self) -> None:
        """Keeps a ledger only if some attention builder turns out to read it."""
        if self.speculative_config is None:
            read_lengths_from(lengths.from_host, self.attn_groups)
            return
        ledger = LengthLedger(self.max_num_reqs)
        if isinstance(self.speculator, AscendMultiModuleMtpProposer):
            ledger = MultiModuleLedger(self.max_num_reqs, self.speculator.num_speculative_steps)
        if self.adaptive_verification is None and self.is_last_pp_rank:
            needed = read_lengths_from(ledger.target_lengths, self.attn_groups)
        else:  # The device alone knows the query lengths, or what a later stage rejected.
            needed = False
            read_lengths_from(lengths.from_device, self.attn_groups)
        # Any other draft keeps the default, and reads the device.
        if isinstance(self.speculator, AscendProposer):
            needed |= read_lengths_from(ledger.draft_lengths, self.speculator.attn_groups)
            for builder in builders_of(self.speculator.attn_groups, NeedsHostLengths):
                builder.draft_pass_lengths = ledger.draft_pass_lengths
        self._ledger = ledger if needed else None

    def _admit_what_fits(self, kv_cache_config: KVCacheConfig) -> None:
        num_fitting = states.requests_in(
            blocks=kv_cache_config.num_blocks,
            groups=kv_cache_config.kv_cache_groups,
            draft_tokens=self.vllm_config.num_spec_tokens_for_verification,
        )
        num_admitted = torch.tensor(min(num_fitting, self.max_num_reqs))
        if self.dp_size > 1:  # Each rank has its own cache, but all must have the same graphs.
            torch.distributed.all_reduce(num_admitted, ReduceOp.MAX, get_dp_group().cpu_group)
        states.admit(self.vllm_config, int(num_admitted))

    def _begin_step(self, batch: InputBatch) -> None:
        if self._ledger is not None:
            self._ledger.begin_step(batch)
        for builder in self._logit_start_readers:
            builder.logit_starts = batch.cu_num_logits

    def _begin_dummy_step(self, batch: InputBatch | None) -> None:
        """A capture has no batch."""
        if self._ledger is not None:
            self._ledger.begin_dummy_step(batch)
        for builder in self._logit_start_readers:
            builder.logit_starts = None

    @torch.inference_mode()
    @override
    def profile_run(self, *args: Any, **kwargs: Any) -> None:
        # A real step holds the model's outputs while it samples, the draft's inputs among them.
        outputs = []
        with self.model.register_forward_hook(lambda _, __, output: outputs.append(output)):
            super().profile_run(*args, **kwargs)
        if self.lora_config is not None:
            self.lora_manager.settle_served_layers()
        # With a cache of a given size, nobody is measuring.
        if self.sampler is not None and not self.cache_config.kv_cache_memory_bytes:
            rehearse_sampling(self)

    @override
    def _dummy_sampler_run(self, hidden_states: torch.Tensor) -> None:
        """Under piecewise graphs, the draft has by now run over the states that vLLM passes."""
        super()._dummy_sampler_run(torch.zeros_like(hidden_states))

    @override
    def capture_model(self, **kwargs: Any) -> int:
        self._begin_dummy_step(None)
        return super().capture_model(**kwargs)

    @override
    def prepare_dummy_attn(
        self, input_batch: InputBatch, *args: Any, **kwargs: Any
    ) -> tuple[tuple[torch.Tensor, ...], torch.Tensor]:
        self._begin_dummy_step(input_batch)
        return super().prepare_dummy_attn(input_batch, *args, **kwargs)

    @override
    def add_requests(self, scheduler_output: SchedulerOutput) -> None:
        requests = scheduler_output.scheduled_new_reqs
        if not requests:
            super().add_requests(scheduler_output)
            return
        with without_clearing_drafts(self.req_states):
            super().add_requests(scheduler_output)
        slots = [self.req_states.req_id_to_index[request.req_id] for request in requests]
        self._draft_tokens.fill_rows(slots, 0)
        for request, slot in zip(requests, slots, strict=True):
            if self._ledger is not None:
                self._ledger.admit(slot, request.num_computed_tokens)
            # A request with one prompt token left is padded with drafts that nobody proposed. vLLM
            # rejects them, but would count them in its metrics and give them adaptive budget.
            if request.req_id in scheduler_output.scheduled_spec_decode_tokens:
                self._placeholder_slots.append(slot)
                if self.adaptive_verification is not None:
                    # patches/adaptive_confidence.py adds this method.
                    self.adaptive_verification.clear_confidence(slot)  # type: ignore[attr-defined]
                # vLLM would also score them as prompt tokens. The one real row scores none.
                if self.prompt_logprobs_worker is not None:
                    self.prompt_logprobs_worker.uses_prompt_logprobs[slot] = False

    @override
    def prepare_inputs(self, *args: Any, **kwargs: Any) -> InputBatch:
        batch = super().prepare_inputs(*args, **kwargs)
        self._begin_step(batch)
        if self._rope is not None:
            self._rope.begin_step(batch)
        # Placeholders are marked only once the input ids are built, since -1 has no embedding.
        if self._placeholder_slots:
            self._draft_tokens.fill_rows(self._placeholder_slots, -1)
            self._placeholder_slots.clear()
        return batch

    @override
    def postprocess_sampled(self, *args: Any, **kwargs: Any) -> None:
        super().postprocess_sampled(*args, **kwargs)
        if self._ledger is not None:
            self._ledger.end_step(self.req_states.num_computed_tokens.gpu)

    @override
    def _get_num_drafted_and_verified(
        self, input_batch: InputBatch
    ) -> tuple[torch.Tensor | None, torch.Tensor | None]:
        if input_batch.num_draft_tokens_per_req is None:
            return None, None
        return count_drafts(
            self.req_states.draft_tokens, input_batch.idx_mapping, input_batch.cu_num_logits
        )
