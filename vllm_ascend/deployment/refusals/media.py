"""Which models may take images and video."""

from collections.abc import Iterator

from vllm.config import ModelConfig

from vllm_ascend.models.families import FAMILIES

TEXT_ONLY = "Add --language-model-only to serve its text."


def causes(model: ModelConfig) -> Iterator[str]:
    """Why a model that takes more than text cannot be served, in a sentence each."""
    served = {key: family.name for key, family in FAMILIES.items() if family.takes_media}
    if model.architecture not in served:
        yield (
            f"The model {model.model} ({model.architecture}) takes multimodal inputs, which Ascend "
            f"serves only for {', '.join(served.values())}. {TEXT_ONLY}"
        )
        return
    # transformers assumes both for these families, and vLLM neither.
    rope = model.hf_text_config.rope_parameters
    if missing := [key for key in ("mrope_section", "mrope_interleaved") if not rope.get(key)]:
        yield (
            f"The model {model.model} does not set {' or '.join(missing)} in its rotary "
            "parameters, so vLLM would misplace images. Restore the published config.json."
        )
