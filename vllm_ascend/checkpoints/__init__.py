"""Reading checkpoints as they were saved, and checking that what was saved is what runs."""

from collections.abc import Iterable, Mapping

from torch import Tensor
from transformers import PreTrainedConfig

Weights = Iterable[tuple[str, Tensor]]


def set_defaults(config: PreTrainedConfig, defaults: Mapping[str, object]) -> None:
    """Fills in those of the settings that the checkpoint has not saved."""
    config.update({key: getattr(config, key, value) for key, value in defaults.items()})
