"""The models that the plugin serves, as docs/support.md shows. settings/ has vLLM's flags."""

from vllm_ascend import quantization
from vllm_ascend.attention.kinds import KINDS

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
ATTENTION_FEATURES = tuple(dict.fromkeys(name for kind in KINDS for name in kind.features))
ROUTING_FEATURES = (
    *("top-k routing", "grouped routing", "softmax scoring", "sigmoid scoring", "a routing bias"),
    *("a routed scaling factor", "silu experts", "shared experts"),
    *("sqrtsoftplus scoring", "hash routing", "a clamped SwiGLU"),
)
METHODS = ("dflash", "dspark", "eagle3", "mtp", "ngram", "ngram_gpu")
FORMATS = ("bfloat16", "float16")
QUANTIZATIONS = quantization.METHODS
BACKENDS = ("CUSTOM", "FLASH_ATTN")
