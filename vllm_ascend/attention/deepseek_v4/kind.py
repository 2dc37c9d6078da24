"""DeepSeek-V4's attention: a window of recent keys, beside entries that each stand for many."""

from collections.abc import Iterator

from vllm.config import ModelConfig, VllmConfig
from vllm.distributed.utils import get_pp_indices
from vllm.v1.kv_cache_interface import KVCacheGroup

from vllm_ascend.attention.deepseek_v4.groups import groups_of, sink_key_bytes
from vllm_ascend.attention.kind import Grouping, LayerConfigs, refuse_flags
from vllm_ascend.attention.latent import limits
from vllm_ascend.attention.latent.kind import LatentOperatorsKind, compresses_keys

# What vLLM calls the DSpark draft in the model's own checkpoint.
OWN_DSPARK = "DSparkDraftModel"


class CompressedKind(LatentOperatorsKind):
    features = ("compressed attention",)
    needs_own_draft = True

    def is_used_by(self, model: ModelConfig) -> bool:
        # vLLM's use_mla is off under --model-impl transformers, which is refused below.
        return compresses_keys(model)

    def refusals(self, config: VllmConfig) -> Iterator[str]:
        model, scheduler = config.model_config, config.scheduler_config
        if model.use_mla:
            yield from super().refusals(config)
        if sizes := ", ".join(_unsupported_settings(model)):
            yield f"The model {model.model} has {sizes}, which is not supported on Ascend."
        flags = {
            "--disable-hybrid-kv-cache-manager": scheduler.disable_hybrid_kv_cache_manager,
            "--kv-cache-dtype": config.cache_config.cache_dtype != "auto",
            "--model-impl transformers": model.using_transformers_backend(),
        }
        yield from refuse_flags("DeepSeek-V4", flags)
        yield from _draft_refusals(config)

    def sharded_sizes(self, model: ModelConfig) -> dict[str, int]:
        return {"output groups": model.hf_text_config.o_groups}

    def graph_workspace_bytes(self, model: ModelConfig, config: VllmConfig) -> list[int]:
        # Its first layers have no indexer.
        return [limits.SPARSE_WORKSPACE_BYTES, limits.INDEXER_WORKSPACE_BYTES]

    def group_layers(self, layers: LayerConfigs, as_vllm_does: Grouping) -> list[KVCacheGroup]:
        return groups_of(layers)

    def bytes_beside_block(self, groups: list[KVCacheGroup]) -> int:
        return sink_key_bytes(groups)


def _draft_refusals(config: VllmConfig) -> Iterator[str]:
    spec = config.speculative_config
    if spec is None or str(spec.method).startswith("ngram"):
        return
    draft = spec.draft_model_config
    if spec.method != "mtp" and getattr(draft, "architecture", None) != OWN_DSPARK:
        yield (
            "On Ascend, DeepSeek-V4 takes only the draft in its own checkpoint. "
            'Use the method mtp or dspark without a "model", or ngram.'
        )
    elif spec.method == "mtp" and hasattr(draft.hf_config, "dspark_target_layer_ids"):
        yield f"{draft.model} holds a DSpark draft in place of MTP. Use the method dspark."
    elif spec.draft_tensor_parallel_size != config.parallel_config.tensor_parallel_size:
        yield "DeepSeek-V4's draft is split as its target is. Remove draft_tensor_parallel_size."
    elif spec.method != "mtp":
        yield from _dspark_stage_refusals(config, min(draft.hf_config.dspark_target_layer_ids))


def _dspark_stage_refusals(config: VllmConfig, first_read: int) -> Iterator[str]:
    """vLLM's model passes no layer's states on to a later stage."""
    num_layers = config.model_config.get_total_num_hidden_layers()
    pp_size = config.parallel_config.pipeline_parallel_size
    last_start, _ = get_pp_indices(num_layers, pp_size - 1, pp_size)
    if first_read < last_start:
        yield (
            f"DeepSeek-V4's DSpark draft reads its last {num_layers - first_read} layers, so the "
            "last pipeline stage must hold them. Use fewer stages, or set VLLM_PP_LAYER_PARTITION."
        )


def _unsupported_settings(model: ModelConfig) -> Iterator[str]:
    text = model.hf_text_config
    rates = text.compress_rates
    allowed = {
        "head_dim": text.head_dim == limits.LATENT_SIZE,
        "qk_rope_head_dim": text.qk_rope_head_dim == limits.ROPE_SIZE,
        "num_attention_heads": limits.MAX_HEADS % text.num_attention_heads == 0,
        "o_lora_rank": text.o_lora_rank % 16 == 0,
        "index_head_dim": text.index_head_dim == limits.INDEX_SIZE,
        "index_n_heads": text.index_n_heads in (16, 32, limits.MAX_INDEX_HEADS),
        "index_topk": text.index_topk <= limits.MAX_SELECTED,
        "hc_mult": text.hc_mult == 4,
        "compress_rates": rates["compressed_sparse_attention"] == 4
        and rates["heavily_compressed_attention"] % 8 == 0,
    }
    for name, is_allowed in allowed.items():
        if not is_allowed:
            yield f"{name} {getattr(text, name)}"
