"""The draft models. vLLM's own call CUDA operators to store the context's keys and values."""

from typing import Any

import torch
from typing_extensions import override
from vllm.model_executor.models.qwen3_dflash import DFlashQwen3ForCausalLM, DFlashQwen3Model
from vllm.model_executor.models.qwen3_dflash2 import DFlash2Qwen3ForCausalLM, DFlash2Qwen3Model
from vllm.model_executor.models.qwen3_dspark import Qwen3DSparkForCausalLM, Qwen3DSparkModel

from vllm_ascend.kernels.context_norm_rotary import norm_rotate_context
from vllm_ascend.models.qwen3 import is_fusable
from vllm_ascend.spec_decode import configs


class AscendContext(DFlashQwen3Model):
    """vLLM projects, norms, rotates and stores in turn; one kernel can do the middle two."""

    @override
    def _build_fused_kv_buffers(self) -> None:
        super()._build_fused_kv_buffers()
        self._fused = is_fusable(self.layers[0].self_attn)
        for layer in self.layers:
            layer.self_attn.attn.impl.causal = layer.self_attn.causal

    @override
    def _normalize_context_states(self, context_states: torch.Tensor) -> torch.Tensor:
        return self.hidden_norm(context_states)

    @override
    def precompute_and_store_context_kv(
        self,
        context_states: torch.Tensor,
        context_positions: torch.Tensor,
        context_slot_mapping: Any = None,
    ) -> None:
        self._positions = context_positions
        super().precompute_and_store_context_kv(
            context_states, context_positions, context_slot_mapping
        )

    @override
    def _project_context_kv(self, *args: Any) -> tuple[torch.Tensor, torch.Tensor]:
        if not self._fused:
            return super()._project_context_kv(*args)
        kv = self._project_context_kv_token_major(*args)
        table = self.layers[0].self_attn.rotary_emb._match_cos_sin_cache_dtype(kv)
        return norm_rotate_context(
            self._positions, kv, self._k_norm_weights, self._rms_norm_eps, table
        )

    @override
    def _normalize_context_k(self, all_k: torch.Tensor) -> torch.Tensor:
        if self._fused:
            return all_k
        layers = zip(self.layers, all_k, strict=True)
        return torch.stack([layer.self_attn.k_norm(keys) for layer, keys in layers])

    @override
    def _apply_context_rope(self, all_k: torch.Tensor, context_positions: torch.Tensor) -> None:
        if not self._fused:
            rows = all_k.flatten(0, 1)
            rope = self.layers[0].self_attn.rotary_emb
            rows.copy_(rope(context_positions.repeat(len(all_k)), rows)[0])


class _DFlash2Model(AscendContext, DFlash2Qwen3Model):
    pass


class _DSparkModel(AscendContext, Qwen3DSparkModel):
    pass


class AscendDFlashDraft(DFlashQwen3ForCausalLM):
    speculator_config_class = configs.AscendDFlashConfig
    model_cls = AscendContext


class AscendDFlash2Draft(DFlash2Qwen3ForCausalLM):
    speculator_config_class = configs.AscendDFlash2Config
    model_cls = _DFlash2Model


class AscendDSparkDraft(Qwen3DSparkForCausalLM):
    speculator_config_class = configs.AscendDSparkConfig
    model_cls = _DSparkModel
