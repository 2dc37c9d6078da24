"""Attention to the best groups of four tokens, and to the unfinished group, as in Qwen4."""

from collections.abc import Iterator

import torch
from vllm.config import ModelConfig, ParallelConfig, VllmConfig
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheGroup

from vllm_ascend.attention.cache_dtype import INT8
from vllm_ascend.attention.kind import AttentionKind
from vllm_ascend.attention.latent import limits
from vllm_ascend.attention.pooled import pages
from vllm_ascend.attention.pooled.indexer import indexer_of, pools_keys

# The operator's pages have at most 1,024 rows.
MAX_KV_HEADS = 4


class PooledKind(AttentionKind):
    """Its models are hybrids, so `GatedDeltaKind` arranges their cache."""

    features = ("an indexer of pooled keys",)
    max_draft_tokens = pages.MAX_DRAFT_TOKENS
    has_int8_cache = True

    def is_used_by(self, model: ModelConfig) -> bool:
        return pools_keys(model)

    def unsupported_sizes(self, model: ModelConfig) -> Iterator[str]:
        indexer = indexer_of(model)
        assert indexer is not None
        head_size = limits.LATENT_SIZE // 2  # A key and its value make one latent.
        most_tokens = limits.MAX_SELECTED * pages.GROUP_SIZE
        if not model.use_mla and model.get_head_size() != head_size:
            yield f"head size {model.get_head_size()} beside an indexer, which needs {head_size}"
        if not model.use_mla and model.get_total_num_kv_heads() > MAX_KV_HEADS:
            yield f"over {MAX_KV_HEADS} key-value heads beside an indexer"
        if indexer.head_dim != limits.INDEX_SIZE:
            yield f"index heads of {indexer.head_dim}, and Ascend's take {limits.INDEX_SIZE}"
        if indexer.num_heads > limits.MAX_INDEX_HEADS:
            yield f"{indexer.num_heads} index heads, and Ascend takes {limits.MAX_INDEX_HEADS}"
        if indexer.group_size != pages.GROUP_SIZE:
            yield f"keys pooled by {indexer.group_size}, and Ascend pools {pages.GROUP_SIZE}"
        if not pages.GROUP_SIZE <= indexer.budget <= most_tokens:
            yield f"an indexer that keeps {indexer.budget} tokens, and Ascend's keeps {most_tokens}"
        if not getattr(model.hf_text_config, "index_kpool_always_select_tail", True):
            yield "index_kpool_always_select_tail off, and Ascend always attends to the last tokens"

    def refusals(self, config: VllmConfig) -> Iterator[str]:
        model, spec = config.model_config, config.speculative_config
        if model.using_transformers_backend():
            yield f"--model-impl transformers is not supported for {model.model}. Remove it."
        if (config.cache_config.prefix_match_unit or 0) % pages.GROUP_SIZE:
            yield (
                f"The model {model.model} pools its keys by {pages.GROUP_SIZE}, and a cached "
                "prefix cannot end inside a group. Make --prefix-match-unit a multiple of that."
            )
        if spec is not None and spec.num_speculative_tokens > pages.MAX_DRAFT_TOKENS:
            yield (
                f"Pooled keys can take back {pages.MAX_DRAFT_TOKENS} rejected tokens, not "
                f"{spec.num_speculative_tokens}. Lower num_speculative_tokens."
            )

    def profiled_workspace_bytes(self, model: ModelConfig, parallel: ParallelConfig) -> int:
        return limits.WORKSPACE_BYTES

    def graph_workspace_bytes(self, model: ModelConfig, config: VllmConfig) -> list[int]:
        return limits.selection_workspaces(is_int8=config.cache_config.cache_dtype == INT8)

    def bytes_beside_block(self, groups: list[KVCacheGroup]) -> int:
        """The operator's rotary keys: zeros that all layers share, unless int8 rows hold them."""
        specs = (spec for group in groups for spec in group.kv_cache_specs.values())
        keys = [spec for spec in specs if isinstance(spec, AttentionSpec)]
        if any(spec.dtype == torch.int8 for spec in keys):
            return 0
        page_bytes = max((spec.page_size_bytes for spec in keys), default=0)
        return page_bytes * limits.ROPE_SIZE // limits.LATENT_SIZE
