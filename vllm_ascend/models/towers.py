"""What planning and refusing need to know of a family's vision tower."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

from vllm.config import ModelConfig
from vllm.utils.import_utils import resolve_obj_by_qualname

from vllm_ascend.models.families import family_of


class Tower(ABC):
    def __init__(self, model: ModelConfig) -> None:
        self.model = model
        # Whether each tensor-parallel rank has the whole tower, and takes some of the pictures.
        self.splits_pictures = model.get_multimodal_config().mm_encoder_tp_mode == "data"

    def causes(self) -> Iterator[str]:
        """Why this checkpoint's images cannot be served, in a sentence each."""
        return iter(())

    def features_per_token(self) -> int:
        """How many vectors of the language model's width the tower gives for one token."""
        return 1

    @abstractmethod
    def peak_bytes(self, num_tokens: int, tp_size: int) -> int:
        """One rank's activations while the tower makes this many tokens at once."""


def tower_of(model: ModelConfig) -> Tower | None:
    """None if the family is served for text alone."""
    family = family_of(model)
    if family is None or family.tower is None:
        return None
    return resolve_obj_by_qualname(__package__ + family.tower.replace(":", "."))(model)
