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
        rope = self.model.layers[self.model.start_layer].self_attn.rotary_emb
        if isinstance(rope, Phi3LongRoPEScaledRotaryEmbedding):
            plain = _as_plain_rotary(rope)
            for layer in self.model.layers[self.model.start_layer : self.model.end_layer]:
                layer.self_attn.rotary_emb = plain


class AscendGlm4(Glm4ForCausalLM, SupportsEagle3, ShardedLogits):
    """Its decoder is Llama's, and collects hidden states for a draft. vLLM only omits to say so."""


def _as_plain_rotary(rope: Phi3LongRoPEScaledRotaryEmbedding) -> RotaryEmbedding:
    """vLLM picks LongRoPE's short or long table at start-up, but then rotates without a kernel."""
    start = rope.original_max_position_embeddings if rope.use_long_rope else 0
    table = rope.long_short_cos_sin_cache[start:]
    plain = RotaryEmbedding(
        rope.head_size, rope.rotary_dim, len(table), rope.base, True, table.dtype, init_cache=False
    )
    plain.register_buffer("cos_sin_cache", table, persistent=False)
    return plain
