"""DFlash, DSpark and EAGLE3 on Ascend: thin subclasses of vLLM's proposers and draft models."""

# Each of these names its proposer, which is how the stock "method" selects ours.
DRAFTS = {
    "DFlashDraftModel": "AscendDFlashDraft",
    "DFlash2DraftModel": "AscendDFlash2Draft",
    "Qwen3DSparkModel": "AscendDSparkDraft",
    "Eagle3LlamaForCausalLM": "AscendLlamaEagle3Draft",
    "Eagle3Qwen3ForCausalLM": "AscendQwen3Eagle3Draft",
}


def register_drafts() -> None:
    from vllm import ModelRegistry

    for architecture, name in DRAFTS.items():
        ModelRegistry.register_model(architecture, f"vllm_ascend.models.drafts:{name}")
