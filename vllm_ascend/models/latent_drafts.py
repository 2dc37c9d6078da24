"""Latent attention (MLA) for the block drafts. vLLM has it only for DSpark, on CUDA operators."""

from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedConfig
from typing_extensions import override
from vllm.config import CacheConfig, VllmConfig
from vllm.model_executor.layers.attention import MLAAttention
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.quantization import QuantizationConfig
from vllm.model_executor.models.deepseek_eagle3 import DeepseekV2Eagle3Model
from vllm.model_executor.models.deepseek_v2 import DeepseekV2MLAAttention, DeepseekV2MLP
from vllm.model_executor.models.qwen3_dflash import (
    DFlashQwen3DecoderLayer,
    DFlashQwen3Model,
    _resolve_layer_attention,
    dflash_has_any_non_causal,
)
from vllm.model_executor.models.qwen3_dflash2 import DFlash2Qwen3DecoderLayer

from vllm_ascend.attention.latent.fused import FusedLatentAttention
from vllm_ascend.attention.latent.inputs_kernel import store_and_rotate


class BlockAttention(DeepseekV2MLAAttention):
    """A windowed layer keeps its whole context, so that it can share the target's block table."""

    def __init__(
        self,
        vllm_config: VllmConfig,
        config: PreTrainedConfig,
        layer_idx: int,
        cache_config: CacheConfig | None,
        quant_config: QuantizationConfig | None,
        prefix: str,
    ) -> None:
        super().__init__(
            vllm_config=vllm_config,
            config=config,
            hidden_size=config.hidden_size,
            num_heads=config.num_attention_heads,
            qk_nope_head_dim=config.qk_nope_head_dim,
            qk_rope_head_dim=config.qk_rope_head_dim,
            v_head_dim=config.v_head_dim,
            q_lora_rank=config.q_lora_rank,
            kv_lora_rank=config.kv_lora_rank,
            max_position_embeddings=config.max_position_embeddings,
            cache_config=cache_config,
            quant_config=quant_config,
            prefix=prefix,
        )
        # vLLM has one flag for a cache group. It is the full layers', and a window brings its own.
        self.causal = not dflash_has_any_non_causal(config)
        window, is_causal = _resolve_layer_attention(config, layer_idx)
        if window is not None:
            impl = cast(FusedLatentAttention, self.attn.impl)
            impl.reach = window - 1, 0 if is_causal else window - 1

    @property
    def attn(self) -> MLAAttention:
        """vLLM's drafts look for the layer that has the cache under this name."""
        return self.mla_attn.mla_attn

    @override
    def forward(
        self, positions: Tensor, hidden_states: Tensor, llama_4_scaling: Tensor | None = None
    ) -> Tensor:
        return super().forward(positions, hidden_states, llama_4_scaling)

    def project_context(self, context_states: Tensor) -> Tensor:
        """The latent and the rotary key. The query's rows are three quarters of the matrix."""
        weight = self.fused_qkv_a_proj.weight
        if weight.is_floating_point():
            return F.linear(context_states, weight[self.q_lora_rank :])
        return self.fused_qkv_a_proj(context_states)[0][:, self.q_lora_rank :]


class LatentLayer(DFlashQwen3DecoderLayer):
    def __init__(
        self,
        vllm_config: VllmConfig,
        *,
        config: PreTrainedConfig,
        layer_idx: int,
        cache_config: CacheConfig | None = None,
        quant_config: QuantizationConfig | None = None,
        prefix: str = "",
    ) -> None:
        torch.nn.Module.__init__(self)  # vLLM's would build ordinary attention, and its cache.
        self.self_attn = BlockAttention(
            vllm_config, config, layer_idx, cache_config, quant_config, f"{prefix}.self_attn"
        )
        self.mlp = DeepseekV2MLP(
            hidden_size=config.hidden_size,
            intermediate_size=config.intermediate_size,
            hidden_act=config.hidden_act,
            quant_config=quant_config,
            prefix=f"{prefix}.mlp",
        )
        self.input_layernorm = RMSNorm(config.hidden_size, eps=config.rms_norm_eps)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, eps=config.rms_norm_eps)


class LatentDFlash2Layer(DFlash2Qwen3DecoderLayer, LatentLayer):
    pass


class LatentContext(DFlashQwen3Model):
    """A mixin that goes before a block draft's backbone."""

    decoder_layer_cls: type[DFlashQwen3DecoderLayer] = LatentLayer
    hf_to_vllm_mapper = DeepseekV2Eagle3Model.hf_to_vllm_mapper

    @override
    def _build_fused_kv_buffers(self) -> None:
        """Each layer projects the context with its own weights, so there is nothing to join."""

    @override
    def precompute_and_store_context_kv(
        self,
        context_states: Tensor,
        context_positions: Tensor,
        context_slot_mapping: Tensor | list[Tensor | None] | None = None,
    ) -> None:
        context_states = self.hidden_norm(context_states)
        # The kernel that stores a row also turns its query, so it gets one head of zeros.
        query = context_states.new_zeros(
            len(context_states), 1, self.layers[0].self_attn.qk_head_dim
        )
        if not isinstance(context_slot_mapping, list):
            context_slot_mapping = [context_slot_mapping] * len(self.layers)
        for layer, slot_mapping in zip(self.layers, context_slot_mapping, strict=True):
            attention = layer.self_attn
            kv = attention.project_context(context_states)
            if slot_mapping is not None:  # A dummy step stores nothing.
                store_and_rotate(
                    context_positions,
                    attention.rotary_emb._match_cos_sin_cache_dtype(kv),
                    query,
                    kv,
                    attention.kv_a_layernorm.weight,
                    attention.kv_a_layernorm.variance_epsilon,
                    slot_mapping,
                    attention.mla_attn.planes,
                )
