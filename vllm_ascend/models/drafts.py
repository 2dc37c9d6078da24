"""The draft models: vLLM's, with what their trainers' models do besides."""

import copy
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.models.deepseek_eagle3 import Eagle3DeepseekV2ForCausalLM
from vllm.model_executor.models.llama_eagle3 import Eagle3LlamaForCausalLM
from vllm.model_executor.models.qwen3_dflash import DFlashQwen3ForCausalLM, DFlashQwen3Model
from vllm.model_executor.models.qwen3_dflash2 import DFlash2Qwen3ForCausalLM, DFlash2Qwen3Model
from vllm.model_executor.models.qwen3_dspark import (
    DSparkMarkovHead,
    Qwen3DSparkForCausalLM,
    Qwen3DSparkModel,
)
from vllm.model_executor.models.qwen3_eagle3 import Eagle3Qwen3ForCausalLM
from vllm.v1.worker.gpu.spec_decode.dflash.utils import with_draft_dtype

from vllm_ascend.attention.cache_dtype import INT8
from vllm_ascend.checkpoints import Weights
from vllm_ascend.checkpoints.trainers import convert_tensors, unused_tensors
from vllm_ascend.models.draft_context import AscendContext
from vllm_ascend.models.latent_drafts import LatentContext, LatentDFlash2Layer
from vllm_ascend.models.markov import MixedMarkovHead
from vllm_ascend.spec_decode import configs


class AscendDraft(torch.nn.Module):
    """A mixin that goes before vLLM's draft model, and gives it its own dtype and windows."""

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        spec = vllm_config.speculative_config
        assert spec is not None
        target = spec.target_model_config
        dtype = spec.draft_model_config.dtype

        draft_config = copy.copy(with_draft_dtype(vllm_config, dtype))
        draft_config.cache_config = copy.copy(draft_config.cache_config)
        # The target's window would otherwise apply to the draft's full layers.
        draft_config.cache_config.sliding_window = None
        # Only the target's attention has an int8 cache.
        if dtype != target.dtype or draft_config.cache_config.cache_dtype == INT8:
            draft_config.cache_config.cache_dtype = "auto"
        with set_current_vllm_config(draft_config, prefix=prefix):
            super().__init__(vllm_config=draft_config, prefix=prefix)

        self.dtype = dtype
        self.verifier_norm: Tensor | None = None  # The target's final norm, if saved here.
        # Sampling takes logits in the target's dtype. A head's input is normed, so it fits.
        for module in self.modules():
            if isinstance(module, ParallelLMHead | DSparkMarkovHead):
                module.to(target.dtype)
            elif isinstance(module, LogitsProcessor):
                module.head_dtype = target.head_dtype
        # The check of a checkpoint reads this attribute, which has transformers' name.
        self._keys_to_ignore_on_load_unexpected = unused_tensors(self.config)

    @override
    def load_weights(self, weights: Weights) -> Any:
        """Returns what vLLM's draft does: some report the names that they load, and some None."""
        saved = dict(weights)  # vLLM's drafts also read every tensor before they load one.
        self.verifier_norm = saved.get("verifier_norm.weight")
        return super().load_weights(convert_tensors(saved.items(), self.config))

    @override
    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        """Scores the draft's own vocabulary. The proposer turns its ids into the target's."""
        return self.logits_processor(self.lm_head, hidden_states)


class _DFlashBackbone(DFlashQwen3Model):
    @override
    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        embeddings = super().embed_input_ids(input_ids)
        scale = self.config.dflash_config.get("input_embedding_scale", 1)
        return embeddings if scale == 1 else embeddings * scale


class _DSparkBackbone(Qwen3DSparkModel):
    def __init__(
        self, *, vllm_config: VllmConfig, start_layer_id: int = 0, prefix: str = ""
    ) -> None:
        super().__init__(vllm_config=vllm_config, start_layer_id=start_layer_id, prefix=prefix)
        if self.config.markov_head_type != "vanilla":
            self.markov_head = MixedMarkovHead(self.config, f"{prefix}.markov_head")


class _DFlashModel(AscendContext, _DFlashBackbone):
    pass


class _DFlash2Model(AscendContext, DFlash2Qwen3Model):
    pass


class _DSparkModel(AscendContext, _DSparkBackbone):
    pass


class _LatentDFlashModel(LatentContext, _DFlashBackbone):
    pass


class _LatentDFlash2Model(LatentContext, DFlash2Qwen3Model):
    decoder_layer_cls = LatentDFlash2Layer


class _LatentDSparkModel(LatentContext, _DSparkBackbone):
    pass


class _BlockDraft(AscendDraft):
    """It has either kind of attention, and may norm each of the target's states (`fc_norm`)."""

    dense_model_cls: type[DFlashQwen3Model]
    latent_model_cls: type[DFlashQwen3Model]

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        spec = vllm_config.speculative_config
        assert spec is not None
        config = spec.draft_model_config.hf_config
        self.model_cls = self.latent_model_cls if config.is_latent else self.dense_model_cls
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        self.model.fc_norm = None
        if config.saved.get("fc_norm"):
            self.model.fc_norm = torch.nn.ModuleList(
                RMSNorm(config.hidden_size, eps=config.rms_norm_eps)
                for _ in config.eagle_aux_hidden_state_layer_ids
            )

    @override
    def combine_hidden_states(self, hidden_states: Tensor) -> Tensor:
        if norms := self.model.fc_norm:
            states = hidden_states.to(self.dtype).chunk(len(norms), dim=-1)
            normed = [norm(state) for norm, state in zip(norms, states, strict=True)]
            hidden_states = torch.cat(normed, dim=-1)
        return super().combine_hidden_states(hidden_states)


class AscendDFlashDraft(_BlockDraft, DFlashQwen3ForCausalLM):
    speculator_config_class = configs.AscendDFlashConfig
    dense_model_cls = _DFlashModel
    latent_model_cls = _LatentDFlashModel

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        dflash_config = self.config.dflash_config
        self.logits_processor.scale *= dflash_config.get("output_multiplier", 1)
        soft_cap = dflash_config.get("final_logit_softcapping") or 0
        if soft_cap > 0:
            # z-lab scales the logits before it caps them, and vLLM after.
            self.logits_processor.soft_cap = soft_cap / self.logits_processor.scale


class AscendDFlash2Draft(_BlockDraft, DFlash2Qwen3ForCausalLM):
    speculator_config_class = configs.AscendDFlash2Config
    dense_model_cls = _DFlash2Model
    latent_model_cls = _LatentDFlash2Model


class AscendDSparkDraft(_BlockDraft, Qwen3DSparkForCausalLM):
    speculator_config_class = configs.AscendDSparkConfig
    dense_model_cls = _DSparkModel
    latent_model_cls = _LatentDSparkModel

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        # vLLM's proposer asks for this, and then calls markov_step.
        self.has_recurrent_markov_head = isinstance(self.model.markov_head, MixedMarkovHead)

    def markov_step(
        self, prev_token_ids: Tensor, hidden_states: Tensor, state: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        return self.model.markov_head.step(prev_token_ids, hidden_states, state)

    @override
    def compute_confidence(self, head_hidden: Tensor, markov_embed: Tensor) -> Tensor:
        embedding = markov_embed[:, -self.config.markov_rank :]
        return super().compute_confidence(head_hidden, embedding.to(self.dtype))


class _Eagle3Draft(AscendDraft):
    speculator_config_class = configs.AscendEagle3Config

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        for layer in self.model.layers[1:]:
            del layer.hidden_norm  # Only the first layer uses it, and trainers save only that.

    @override
    def combine_hidden_states(self, hidden_states: Tensor) -> Tensor:
        return super().combine_hidden_states(hidden_states.to(self.dtype))

    @override
    def forward(
        self,
        input_ids: Tensor,
        positions: Tensor,
        hidden_states: Tensor,
        inputs_embeds: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        if inputs_embeds is None:
            inputs_embeds = self.embed_input_ids(input_ids)
        return super().forward(input_ids, positions, hidden_states, inputs_embeds.to(self.dtype))


class AscendLlamaEagle3Draft(_Eagle3Draft, Eagle3LlamaForCausalLM):
    pass


# vLLM's draft inherits from a target, whose `forward` takes other arguments.
class AscendQwen3Eagle3Draft(_Eagle3Draft, Eagle3Qwen3ForCausalLM):  # type: ignore[misc]
    pass


class AscendLatentEagle3Draft(_Eagle3Draft, Eagle3DeepseekV2ForCausalLM):  # type: ignore[misc]
    pass
