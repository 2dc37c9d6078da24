"""What is particular to a family of models. Each table maps an architecture to its class here."""

# vLLM gives Llama, Qwen2 and Phi-3 to its Transformers backend, which would miss our rotary kernel
# and the fused residual add. `--model-impl transformers` still selects it.
LLAMA = "vllm.model_executor.models.llama:LlamaForCausalLM"
TARGETS = {
    "Qwen2ForCausalLM": "llama_like:AscendQwen2",
    "Phi3ForCausalLM": "llama_like:AscendPhi3",
    "Glm4ForCausalLM": "llama_like:AscendGlm4",
    "Qwen3MoeForCausalLM": "sharded_logits:AscendQwen3Moe",
    "Glm4MoeForCausalLM": "sharded_logits:AscendGlm4Moe",
    "MiniMaxM2ForCausalLM": "minimax:AscendMiniMaxM2",
    "Qwen3VLForConditionalGeneration": "qwen3_vl:AscendQwen3VL",
    "Qwen3VLMoeForConditionalGeneration": "qwen3_vl:AscendQwen3VLMoe",
    "DeepseekV2ForCausalLM": "deepseek:AscendDeepSeek",
    "DeepseekV3ForCausalLM": "deepseek:AscendDeepSeek",
    "DeepseekV32ForCausalLM": "deepseek:AscendDeepSeek",
    "GlmMoeDsaForCausalLM": "deepseek:AscendDeepSeek",
    "DeepseekV4ForCausalLM": "deepseek_v4:AscendDeepSeekV4",
}
# Each of these names its proposer, which is how the stock "method" selects ours.
DRAFTS = {
    "DFlashDraftModel": "drafts:AscendDFlashDraft",
    "DFlash2DraftModel": "drafts:AscendDFlash2Draft",
    "Qwen3DSparkModel": "drafts:AscendDSparkDraft",
    "Eagle3LlamaForCausalLM": "drafts:AscendLlamaEagle3Draft",
    "Eagle3Qwen3ForCausalLM": "drafts:AscendQwen3Eagle3Draft",
}
MTP_DRAFTS = {
    "Qwen3_5MTP": "mtp:AscendQwen3_5Mtp",
    "Qwen3_5MoeMTP": "mtp:AscendQwen3_5MoeMtp",
    "Qwen3NextMTP": "mtp:AscendQwen3NextMtp",
    "DeepSeekMTPModel": "latent_mtp:AscendDeepSeekMtp",
    "DeepseekV32MTPModel": "latent_mtp:AscendDeepSeekMtp",
    "DeepSeekV4MTPModel": "deepseek_v4:AscendDeepSeekV4Mtp",
    "Glm4MoeMTPModel": "mtp:AscendGlm4MoeMtp",
    "Glm4MoeLiteMTPModel": "latent_mtp:AscendGlm4MoeLiteMtp",
}
OWN_DSPARK = {"DSparkDraftModel": "deepseek_v4:AscendDeepSeekV4DSpark"}  # In its target's files.


def register() -> None:
    from vllm import ModelRegistry

    ModelRegistry.register_model("LlamaForCausalLM", LLAMA)
    for architecture, name in (TARGETS | DRAFTS | MTP_DRAFTS | OWN_DSPARK).items():
        ModelRegistry.register_model(architecture, f"{__name__}.{name}")
