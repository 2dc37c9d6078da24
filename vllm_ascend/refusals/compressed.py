"""What DeepSeek-V4's attention and drafts cannot serve."""

from collections.abc import Iterator

from vllm.config import ModelConfig, VllmConfig

from vllm_ascend.attention.kinds import is_compressed
from vllm_ascend.attention.latent import limits
from vllm_ascend.models import OWN_DSPARK


def causes(config: VllmConfig) -> Iterator[str]:
    model, spec = config.model_config, config.speculative_config
    if not is_compressed(model):
        return
    if sizes := list(_sizes(model)):
        yield f"The model {model.model} has {', '.join(sizes)}, which is not supported on Ascend."
    scheduler = config.scheduler_config
    flags = {
        "--pipeline-parallel-size": config.parallel_config.pipeline_parallel_size > 1,
        "--disable-hybrid-kv-cache-manager": scheduler.disable_hybrid_kv_cache_manager,
        "--kv-cache-dtype": config.cache_config.cache_dtype != "auto",
        "--model-impl transformers": model.using_transformers_backend(),
    }
    for flag in (flag for flag, used in flags.items() if used):
        yield f"{flag} is not supported for DeepSeek-V4 on Ascend. Remove it."
    if spec is None or spec.method.startswith("ngram"):
        return
    draft = spec.draft_model_config
    if spec.method != "mtp" and getattr(draft, "architecture", None) not in OWN_DSPARK:
        yield (
            "On Ascend, DeepSeek-V4 takes only the draft in its own checkpoint. "
            'Use the method mtp or dspark without a "model", or ngram.'
        )
    elif spec.method == "mtp" and hasattr(draft.hf_config, "dspark_target_layer_ids"):
        yield f"{draft.model} holds a DSpark draft in place of MTP. Use the method dspark."
    elif spec.draft_tensor_parallel_size != config.parallel_config.tensor_parallel_size:
        yield "DeepSeek-V4's draft is split as its target is. Remove draft_tensor_parallel_size."


def _sizes(model: ModelConfig) -> Iterator[str]:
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
    return (
        f"{name} {getattr(text, name)}" for name, is_allowed in allowed.items() if not is_allowed
    )
