"""Stores a block draft's context. vLLM's models call CUDA operators for its keys and values."""

from typing import Any

import torch
from torch import Tensor
from typing_extensions import override
from vllm.model_executor.models.qwen3_dflash import DFlashQwen3Model

from vllm_ascend.kernels.layers.norm_rotary import norm_rotate_context
from vllm_ascend.models.qwen3 import is_fusable


class AscendContext(DFlashQwen3Model):
    """vLLM projects, norms, rotates and stores in turn; one kernel can do the middle two."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._fused = is_fusable(self.layers[0].self_attn)
        for layer in self.layers:
            layer.self_attn.attn.impl.causal = layer.self_attn.causal

    @override
    def _normalize_context_states(self, context_states: Tensor) -> Tensor:
        return self.hidden_norm(context_states)

    @override
    def precompute_and_store_context_kv(
        self,
        context_states: Tensor,
        context_positions: Tensor,
        context_slot_mapping: Tensor | list[Tensor | None] | None = None,
    ) -> None:
        self._positions = context_positions
        super().precompute_and_store_context_kv(
            context_states, context_positions, context_slot_mapping
        )

    @override
    def _project_context_kv(self, *args: Any) -> tuple[Tensor, Tensor]:
        if not self._fused:
            return super()._project_context_kv(*args)
        kv = self._project_context_kv_token_major(*args)
        cos_sin_cache = self.layers[0].self_attn.rotary_emb._match_cos_sin_cache_dtype(kv)
        return norm_rotate_context(
            self._positions, kv, self._k_norm_weights, self._rms_norm_eps, cos_sin_cache
        )

    @override
    def _normalize_context_k(self, all_k: Tensor) -> Tensor:
        if self._fused:
            return all_k
        return torch.stack(
            [layer.self_attn.k_norm(k) for layer, k in zip(self.layers, all_k, strict=True)]
        )

    @override
    def _apply_context_rope(self, all_k: Tensor, context_positions: Tensor) -> None:
        if self._fused:
            return
        k = all_k.flatten(0, 1)
        positions = context_positions.repeat(len(all_k))
        rotated_k, _ = self.layers[0].self_attn.rotary_emb(positions, k)
        k.copy_(rotated_k)
