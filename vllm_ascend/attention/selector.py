"""Which backend serves a layer, and what that choice costs in memory."""

from vllm.config import VllmConfig
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.attention.selector import AttentionSelectorConfig

from vllm_ascend.attention.cache_dtype import INT8
from vllm_ascend.attention.dense.limits import flash_workspace_bytes

# By the names that --attention-backend takes.
DENSE_BACKENDS = {
    "CUSTOM": "vllm_ascend.attention.dense.fused.FusedAttentionBackend",
    "FLASH_ATTN": "vllm_ascend.attention.dense.flash.FlashAttentionBackend",
}
LATENT_BACKEND = "vllm_ascend.attention.latent.fused.FusedLatentBackend"
SHARDED_LATENT_BACKEND = "vllm_ascend.attention.latent.sharded.ShardedLatentBackend"
SPARSE_BACKEND = "vllm_ascend.attention.latent.sparse.SparseLatentBackend"
INT8_SPARSE_BACKEND = "vllm_ascend.attention.latent.int8.Int8SparseBackend"


def backend_path(selected: AttentionBackendEnum | None, layer: AttentionSelectorConfig) -> str:
    if layer.use_mla and layer.use_sparse:
        return INT8_SPARSE_BACKEND if layer.kv_cache_dtype == INT8 else SPARSE_BACKEND
    if layer.use_mla:
        return SHARDED_LATENT_BACKEND if layer.use_dcp else LATENT_BACKEND
    return DENSE_BACKENDS["CUSTOM" if selected is None else selected.name]


def unprofiled_workspace_bytes(config: VllmConfig) -> int:
    """Profiling skips attention, and so flash-attn-npu's workspace."""
    if config.attention_config.backend is not AttentionBackendEnum.FLASH_ATTN:
        return 0
    model = config.model_config
    num_heads = model.get_num_attention_heads(config.parallel_config)
    return flash_workspace_bytes(num_heads, model.get_head_size(), model.max_model_len)
