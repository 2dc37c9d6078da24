"""Which models may take images and video."""

from collections.abc import Iterator

from vllm.config import ModelConfig

from vllm_ascend.models.families import FAMILIES
from vllm_ascend.models.towers import tower_of

TEXT_ONLY = "Add --language-model-only to serve its text."


def causes(model: ModelConfig) -> Iterator[str]:
    """Why a model that takes more than text cannot be served, in a sentence each."""
    if tower := tower_of(model):
        yield from tower.causes()
        return
    served = [family.name for family in FAMILIES.values() if family.tower]
    yield (
        f"The model {model.model} ({model.architecture}) takes multimodal inputs, which Ascend "
        f"serves only for {', '.join(served)}. {TEXT_ONLY}"
    )
