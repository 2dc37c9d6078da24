"""Families that are vLLM's Llama but for a detail."""

from vllm.config import VllmConfig
from vllm.model_executor.layers.rotary_embedding import (
    Phi3LongRoPEScaledRotaryEmbedding,
    RotaryEmbedding,
)
from vllm.model_executor.models.glm4 import Glm4ForCausalLM
from vllm.model_executor.models.interfaces import SupportsEagle3
from vllm.model_executor.models.llama import LlamaForCausalLM

from vllm_ascend.models.sharded_logits import ShardedLogits


class AscendQwen2(LlamaForCausalLM):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        # Queries, keys and values have a bias, and attention's output has none.
        vllm_config.model_config.hf_config.update({"qkv_bias": True, "attention_bias": False})
        super().__init__(vllm_config=vllm_config, prefix=prefix)


class AscendPhi3(LlamaForCausalLM):
    """Its checkpoints hold fused projections, which Llama's layers load as they are."""

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        layers = self.model.layers[self.model.start_layer : self.model.end_layer]
        rotary_emb = layers[0].self_attn.rotary_emb
        if isinstance(rotary_emb, Phi3LongRoPEScaledRotaryEmbedding):
            rotary_emb = _as_rotary_embedding(rotary_emb)
            for layer in layers:
                layer.self_attn.rotary_emb = rotary_emb


class AscendGlm4(Glm4ForCausalLM, SupportsEagle3, ShardedLogits):
    """Its decoder is Llama's, and collects hidden states for a draft. vLLM only omits to say so."""


def _as_rotary_embedding(rope: Phi3LongRoPEScaledRotaryEmbedding) -> RotaryEmbedding:
    """vLLM picks LongRoPE's short or long table at start-up, but then rotates without a kernel."""
    start = rope.original_max_position_embeddings if rope.use_long_rope else 0
    cos_sin_cache = rope.long_short_cos_sin_cache[start:]
    rotary_emb = RotaryEmbedding(
        head_size=rope.head_size,
        rotary_dim=rope.rotary_dim,
        max_position_embeddings=len(cos_sin_cache),
        base=rope.base,
        is_neox_style=True,
        dtype=cos_sin_cache.dtype,
        init_cache=False,
    )
    rotary_emb.register_buffer("cos_sin_cache", cos_sin_cache, persistent=False)
    return rotary_emb
