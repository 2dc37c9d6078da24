"""What the plugin serves. Whatever is not here is refused, and docs/support.md shows the same."""

from typing import NamedTuple

# Compared with transformers. Any other decoder is served if its layers need only what is below.
FAMILIES = {
    "Qwen3ForCausalLM": "Qwen3",
    "Qwen3MoeForCausalLM": "Qwen3-MoE",
    "Qwen3NextForCausalLM": "Qwen3-Next",
    "Qwen2ForCausalLM": "Qwen2",
    "LlamaForCausalLM": "Llama",
    "MistralForCausalLM": "Mistral",
    "Glm4ForCausalLM": "GLM-4",
    "Phi3ForCausalLM": "Phi-3",
    "Glm4MoeForCausalLM": "GLM-4.5, 4.6 and 4.7",
    "MiniMaxM2ForCausalLM": "MiniMax-M2",
    "DeepseekV2ForCausalLM": "DeepSeek-V2",
    "DeepseekV3ForCausalLM": "DeepSeek-V3, R1, Kimi-K2",
    "DeepseekV32ForCausalLM": "DeepSeek-V3.2",
    "DeepseekV4ForCausalLM": "DeepSeek-V4",
    "Glm4MoeLiteForCausalLM": "GLM-4.7-Flash",
    "GlmMoeDsaForCausalLM": "GLM-5",
}
# The same, with images and video. Any other multimodal model needs --language-model-only.
MEDIA_FAMILIES = {
    "Qwen3VLForConditionalGeneration": "Qwen3-VL",
    "Qwen3VLMoeForConditionalGeneration": "Qwen3-VL-MoE",
    "Qwen3_5ForConditionalGeneration": "Qwen3.5",
    "Qwen3_5MoeForConditionalGeneration": "Qwen3.5-MoE",
}
# The names are those that refusals/ gives to what it finds in a model.
MODEL_FEATURES = ("text generation",)
ATTENTION_FEATURES = (
    "decoder attention",
    "a sliding window",
    "gated delta nets",
    "latent attention",
    "an indexer",
    "compressed attention",
)
ROUTING_FEATURES = (
    *("top-k routing", "grouped routing", "softmax scoring", "sigmoid scoring", "a routing bias"),
    *("a routed scaling factor", "silu experts", "shared experts"),
    *("sqrtsoftplus scoring", "hash routing", "a clamped SwiGLU"),
)
# Fused attention takes any up to 256 (fused_infer_attention_score_tiling.cpp). These are probed.
HEAD_SIZES = (64, 80, 96, 128, 192, 256)
METHODS = ("dflash", "dspark", "eagle3", "mtp", "ngram", "ngram_gpu")
FORMATS = ("bfloat16", "float16")
QUANTIZATIONS = ("ascend", "compressed-tensors")  # W8A8 only: quantization/ names the rest.


class Setting(NamedTuple):
    path: str  # From vLLM's configuration.
    allowed: tuple[object, ...] = ()  # Besides leaving it off.


BACKENDS = ("CUSTOM", "FLASH_ATTN")
# The settings that need something of the platform. vLLM serves the others by itself.
SETTINGS = {
    "--attention-backend": Setting("attention_config.backend", BACKENDS),
    "--kv-cache-dtype": Setting("cache_config.cache_dtype", ("auto", *FORMATS)),
    "--all2all-backend": Setting(
        "parallel_config.all2all_backend", ("auto", "allgather_reducescatter")
    ),
    "--prefill-context-parallel-size": Setting(
        "parallel_config.prefill_context_parallel_size", (1,)
    ),
    "--decode-context-parallel-size": Setting("parallel_config.decode_context_parallel_size", (1,)),
    "--ubatch-size": Setting("parallel_config.ubatch_size", (1,)),
    "--enable-dbo": Setting("parallel_config.enable_dbo"),
    "--enable-hc-sp": Setting("parallel_config.enable_hc_sp"),
    "--enable-eplb": Setting("parallel_config.enable_eplb"),
    "--enable-elastic-ep": Setting("parallel_config.enable_elastic_ep"),
    "--enable-fault-tolerance": Setting("parallel_config.enable_fault_tolerance"),
    "--enable-lora": Setting("lora_config"),
    "--enable-prompt-embeds": Setting("model_config.enable_prompt_embeds"),
    "--enable-return-routed-experts": Setting("aux_output_config.enabled"),
    "--enable-sleep-mode": Setting("model_config.enable_sleep_mode"),
    "--kv-transfer-config": Setting("kv_transfer_config"),
    "--kv-offloading-size": Setting("cache_config.kv_offloading_size"),
    "--cpu-offload-gb": Setting("offload_config.uva.cpu_offload_gb"),
    "--offload-group-size": Setting("offload_config.prefetch.offload_group_size"),
    "--quantization-config": Setting("model_config.quantization_config"),
    "--watermark-config": Setting("watermark_config"),
    "--use-replayssm": Setting("cache_config.use_replayssm"),
    "--enable-mamba-cache-stochastic-rounding": Setting("mamba_config.enable_stochastic_rounding"),
    "--use-fp64-gumbel": Setting("model_config.use_fp64_gumbel"),
}
# The same, for a model that takes images.
MEDIA_SETTINGS = {
    "--mm-encoder-only": Setting("model_config.multimodal_config.mm_encoder_only"),
    "--mm-encoder-attn-backend": Setting("model_config.multimodal_config.mm_encoder_attn_backend"),
    "--mm-encoder-attn-dtype": Setting("model_config.multimodal_config.mm_encoder_attn_dtype"),
    "--video-pruning-rate": Setting("model_config.multimodal_config.video_pruning_rate"),
    "--ec-transfer-config": Setting("ec_transfer_config"),
    "cudagraph_mm_encoder": Setting("compilation_config.cudagraph_mm_encoder"),
}
# The same, for keys of --speculative-config.
DRAFT_SETTINGS = {
    "attention_backend": Setting("attention_backend", BACKENDS),
    "kv_cache_dtype": Setting("kv_cache_dtype", ("auto", *FORMATS)),
    "draft_lm_head_quantization": Setting("draft_lm_head_quantization"),
}
