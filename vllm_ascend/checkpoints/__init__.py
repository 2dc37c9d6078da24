"""Reading checkpoints as they were saved, and checking that what was saved is what runs."""

from collections.abc import Iterable

from torch import Tensor

Weights = Iterable[tuple[str, Tensor]]
