"""Drafts on Ascend: thin subclasses of vLLM's proposers and draft models."""

# Each of these names its proposer, which is how the stock "method" selects ours.
DRAFTS = {
    "DFlashDraftModel": "AscendDFlashDraft",
    "DFlash2DraftModel": "AscendDFlash2Draft",
    "Qwen3DSparkModel": "AscendDSparkDraft",
    "Eagle3LlamaForCausalLM": "AscendLlamaEagle3Draft",
    "Eagle3Qwen3ForCausalLM": "AscendQwen3Eagle3Draft",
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


def register_drafts() -> None:
    from vllm import ModelRegistry

    for architecture, name in DRAFTS.items():
        ModelRegistry.register_model(architecture, f"vllm_ascend.models.drafts:{name}")
    for architecture, name in (MTP_DRAFTS | OWN_DSPARK).items():
        ModelRegistry.register_model(architecture, f"vllm_ascend.models.{name}")
