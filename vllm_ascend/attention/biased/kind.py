"""Attention whose scores have a bias by distance, in layers with four short convolutions."""

from collections.abc import Iterator

from vllm.config import CUDAGraphMode, ModelConfig, VllmConfig

from vllm_ascend.attention.biased import limits
from vllm_ascend.attention.dense.kind import flash_flag
from vllm_ascend.attention.kind import AttentionKind, refuse_flags
from vllm_ascend.device.chips import BLOCK_SIZE

# transformers computes the model as if config.json said this, and so do we.
FIXED_SETTINGS = {
    "conv_kernel_size": limits.TAPS,
    "final_logit_softcapping": None,
    "gate_activation": "sigmoid",
    "mtp_hidden_states_first": True,
    "norm_after_topk": True,
    "o_bias": False,
    "q_bias": False,
    "shared_expert_sink": True,
    "use_embed_norm": True,
    "use_gate_bias": True,
    "use_global_scale": True,
    "use_sconv": True,
}


class BiasedKind(AttentionKind):
    """`DenseKind` stands beside it, and answers for the keys that the bias does not reach."""

    features = ("a bias by distance", "short convolutions")
    needs_own_draft = True

    def is_used_by(self, model: ModelConfig) -> bool:
        return hasattr(model.hf_text_config, "rel_extent")

    def unsupported_sizes(self, model: ModelConfig) -> Iterator[str]:
        text = model.hf_text_config
        num_kv_heads = getattr(text, "swa_num_key_value_heads", text.num_key_value_heads)
        head_size = getattr(text, "swa_head_dim", text.head_dim)
        if (num_kv_heads, head_size) != (text.num_key_value_heads, text.head_dim):
            yield (
                f"{num_kv_heads} key-value heads of {head_size} in its windowed layers and "
                f"{text.num_key_value_heads} of {text.head_dim} in the others, as the larger "
                "Inkling does. Ascend serves only Inkling-Small's equal pages"
            )
        if text.head_dim not in limits.HEAD_SIZES:
            yield f"head size {text.head_dim}, and Ascend's biased attention takes 64 or 128"
        extent = max(text.rel_extent, getattr(text, "sliding_window_size", 0))
        if extent > limits.MAX_EXTENT:
            yield f"a bias over {extent} tokens, and Ascend's reaches {limits.MAX_EXTENT}"
        for name, value in FIXED_SETTINGS.items():
            if getattr(text, name, value) != value:
                yield f"{name} {getattr(text, name)}, and Ascend serves it only with {value}"

    def refusals(self, config: VllmConfig) -> Iterator[str]:
        cache, spec = config.cache_config, config.speculative_config
        flags = {
            "--disable-hybrid-kv-cache-manager": (
                config.scheduler_config.disable_hybrid_kv_cache_manager
            ),
            # A block keeps only its last inputs to the convolutions, so no hit may end inside it.
            "--prefix-match-unit": cache.prefix_match_unit not in (None, BLOCK_SIZE),
            "--model-impl transformers": config.model_config.using_transformers_backend(),
            f"{flash_flag(config)} FLASH_ATTN": flash_flag(config),
            # In a whole graph, each request's rows are one tile.
            "cudagraph_mode FULL": config.compilation_config.cudagraph_mode == CUDAGraphMode.FULL,
            "enable_adaptive_verification": spec is not None and spec.enable_adaptive_verification,
        }
        yield from refuse_flags("Inkling", flags)
        if spec is None:
            return
        if spec.uses_target_hidden_states and spec.method != "mtp":
            yield (
                f"Inkling does not give its layers' states to a draft, which {spec.method} needs. "
                "Use the method mtp or ngram."
            )
        if spec.num_speculative_tokens > (max_tokens := _max_draft_tokens(config.model_config)):
            yield (
                f"Inkling's convolutions can take back {max_tokens} rejected tokens, not "
                f"{spec.num_speculative_tokens}. Lower num_speculative_tokens."
            )

    def sharded_sizes(self, model: ModelConfig) -> dict[str, int]:
        return {
            "key-value heads": model.get_total_num_kv_heads(),
            "convolved channels": model.get_hidden_size(),
            "dense MLP columns": model.hf_text_config.intermediate_size,
            "columns of a shared expert": model.hf_text_config.moe_intermediate_size,
        }

    def graph_workspace_bytes(self, model: ModelConfig, config: VllmConfig) -> list[int]:
        return [limits.near_workspace_bytes(model.get_head_size())]


def _max_draft_tokens(model: ModelConfig) -> int:
    """After a step's drafts, the ring must still hold the taps of the token before them."""
    kv_width = model.get_total_num_kv_heads() * model.get_head_size()
    ring_rows = limits.ring_rows(kv_width, model.get_hidden_size())
    return min(ring_rows - (limits.TAPS - 1), limits.SPAN - 1)
