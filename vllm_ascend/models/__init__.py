"""What is particular to a family of models."""

# vLLM gives the first three to its Transformers backend, which would miss our rotary kernel and
# the fused residual add. `--model-impl transformers` still selects it.
NATIVE = {
    "LlamaForCausalLM": "vllm.model_executor.models.llama:LlamaForCausalLM",
    "Qwen2ForCausalLM": "vllm_ascend.models.llama_like:AscendQwen2",
    "Phi3ForCausalLM": "vllm_ascend.models.llama_like:AscendPhi3",
    "Glm4ForCausalLM": "vllm_ascend.models.llama_like:AscendGlm4",
    "Qwen3MoeForCausalLM": "vllm_ascend.models.sharded_logits:AscendQwen3Moe",
    "Glm4MoeForCausalLM": "vllm_ascend.models.sharded_logits:AscendGlm4Moe",
    "MiniMaxM2ForCausalLM": "vllm_ascend.models.minimax:AscendMiniMaxM2",
    "Qwen3VLForConditionalGeneration": "vllm_ascend.models.qwen3_vl:AscendQwen3VL",
    "Qwen3VLMoeForConditionalGeneration": "vllm_ascend.models.qwen3_vl:AscendQwen3VLMoe",
    "DeepseekV4ForCausalLM": "vllm_ascend.models.deepseek_v4:AscendDeepSeekV4",
    **dict.fromkeys(
        [f"{name}ForCausalLM" for name in ("DeepseekV2", "DeepseekV3", "DeepseekV32", "GlmMoeDsa")],
        "vllm_ascend.models.deepseek:AscendDeepSeek",
    ),
}


def register_families() -> None:
    from vllm import ModelRegistry

    for architecture, model in NATIVE.items():
        ModelRegistry.register_model(architecture, model)
