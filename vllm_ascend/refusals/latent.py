"""What the latent operators cannot serve."""

from collections.abc import Iterator
from typing import Any

from vllm.config import CUDAGraphMode, VllmConfig

from vllm_ascend.attention.kinds import most_draft_tokens, shares_choices
from vllm_ascend.attention.latent import limits
from vllm_ascend.device.chips import MAX_REQUESTS


def causes(config: VllmConfig) -> Iterator[str]:
    model, scheduler = config.model_config, config.scheduler_config
    if not model.use_mla:
        return
    if getattr(config.attention_config.backend, "name", None) == "FLASH_ATTN":
        yield "--attention-backend FLASH_ATTN has no latent attention (MLA). Remove it."
    if getattr(model.hf_text_config, "rope_interleave", True) is False:
        yield f"The model {model.model} turns rope_interleave off, which vLLM would ignore."
    if shares_choices(model) and config.parallel_config.pipeline_parallel_size > 1:
        yield (
            f"The layers of {model.model} share their indexers' choices, and vLLM does not pass "
            "those between stages. Remove --pipeline-parallel-size."
        )
    if (most := most_draft_tokens(model)) is None:
        return
    mode = config.compilation_config.cudagraph_mode
    rule = f"In a graph, Ascend's latent attention (MLA) takes {limits.MAX_ROWS} rows of a request"
    if mode == CUDAGraphMode.FULL and not model.enforce_eager:
        yield f"{rule}, and cudagraph_mode FULL holds prefills. Use FULL_AND_PIECEWISE."
    runs_eagerly = model.enforce_eager or mode in (CUDAGraphMode.NONE, CUDAGraphMode.PIECEWISE)
    if not runs_eagerly and config.uniform_decode_query_len - 1 > most:
        yield f"{rule}. Set num_speculative_tokens to at most {most}, or pass --enforce-eager."
    if scheduler.max_num_seqs + scheduler.max_num_batched_tokens // limits.MAX_ROWS > MAX_REQUESTS:
        yield (
            f"Latent attention (MLA) counts each {limits.MAX_ROWS} rows as a request, and takes "
            f"{MAX_REQUESTS} in a call. Lower --max-num-batched-tokens or --max-num-seqs."
        )


def other_options(layer: Any) -> Iterator[str]:
    """What a layer needs beyond the operators and our kernel, by name."""
    rope, indexer = layer.rotary_emb, layer.indexer
    sizes = layer.kv_lora_rank, layer.qk_rope_head_dim
    served = limits.LATENT_SIZE, limits.ROPE_SIZE
    head = layer.qk_nope_head_dim, layer.v_head_dim
    is_stock = type(indexer).__name__ == "Indexer"
    found = {
        "a latent of {} + {} values".format(*sizes): sizes != served,
        f"{layer.num_heads} latent heads on one rank": layer.num_heads > limits.MAX_HEADS,
        "latent heads that 16 does not divide": any(size % 16 for size in head),
        "latent attention without interleaved rotary pairs": rope is None or rope.is_neox_style,
        "gated latent attention": layer.g_proj is not None,
        "an indexer of the model's own": indexer is not None and not is_stock,
    }
    if is_stock:
        found |= {
            f"an indexer head of {indexer.head_dim}": indexer.head_dim != limits.INDEX_SIZE,
            f"{indexer.n_head} indexer heads": indexer.n_head > limits.MAX_INDEX_HEADS,
            f"an index_topk of {indexer.topk_tokens}": indexer.topk_tokens > limits.MAX_SELECTED,
        }
    return (name for name, used in found.items() if used)
