"""Gated delta layers and KDA, which keep a state in place of keys, between layers of attention."""

from collections.abc import Iterator

from vllm.config import ModelConfig, VllmConfig
from vllm.v1.kv_cache_interface import KVCacheGroup, KVCacheLayout

from vllm_ascend.attention.dense.kind import flash_flag
from vllm_ascend.attention.kind import AttentionKind, Grouping, LayerConfigs
from vllm_ascend.attention.latent.kind import has_indexer
from vllm_ascend.attention.pooled.indexer import pools_keys
from vllm_ascend.attention.recurrent.groups import group_hybrid


class GatedDeltaKind(AttentionKind):
    features = ("gated delta nets", "KDA")
    layer_module = "vllm_ascend.attention.recurrent.layer"
    # A state is one piece and shares its block's memory, so a block's keys and values must be too.
    kv_cache_layout = KVCacheLayout.LBHNC
    holds_states = True

    def is_used_by(self, model: ModelConfig) -> bool:
        """A hybrid with other recurrent layers is refused once they are built."""
        return model.is_hybrid

    def unsupported_sizes(self, model: ModelConfig) -> Iterator[str]:
        if model.use_mla and has_indexer(model) and not pools_keys(model):
            yield "an indexer beside recurrent layers, which is not supported on Ascend"

    def refusals(self, config: VllmConfig) -> Iterator[str]:
        if flag := flash_flag(config):
            yield f"{flag} FLASH_ATTN for a hybrid model is not supported on Ascend. Remove it."

    def sharded_sizes(self, model: ModelConfig) -> dict[str, int]:
        config = model.hf_text_config
        kda_config = getattr(config, "linear_attn_config", None) or {}
        return {
            "delta key heads": getattr(config, "linear_num_key_heads", 0),
            "KDA heads": kda_config.get("num_heads", 0),
        }

    def group_layers(self, layers: LayerConfigs, as_vllm_does: Grouping) -> list[KVCacheGroup]:
        return group_hybrid(layers, as_vllm_does)
