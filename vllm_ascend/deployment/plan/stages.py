"""The stages of a pipeline. Without one, the whole model is a single stage."""

from typing import NamedTuple

from vllm.config import VllmConfig
from vllm.distributed.utils import get_pp_indices


class Stage(NamedTuple):
    number: int  # From 0.
    layers: int
    is_last: bool  # That one samples, and holds the draft.
    neighbours: int

    @property
    def communicators(self) -> int:
        """One for each neighbour (torch_npu's pointToPoint), and one that returns the samples."""
        return self.neighbours + bool(self.neighbours)


def stages_of(config: VllmConfig) -> list[Stage]:
    layers = config.model_config.get_total_num_hidden_layers()
    count = config.parallel_config.pipeline_parallel_size
    shares = (range(*get_pp_indices(layers, number, count)) for number in range(count))
    return [
        Stage(n, len(share), n == count - 1, neighbours=(n > 0) + (n < count - 1))
        for n, share in enumerate(shares)
    ]


def upper_bound(config: VllmConfig) -> Stage:
    """All stages capture the same sizes, so these are chosen for one that has the most of all."""
    return Stage(*map(max, zip(*stages_of(config), strict=True)))
