"""The stages of a pipeline. Without one, the whole model is a single stage."""

from typing import NamedTuple

from vllm.config import VllmConfig
from vllm.distributed.utils import get_pp_indices

from vllm_ascend.attention.kinds import kinds_of


class Stage(NamedTuple):
    number: int  # The first is 0.
    layers: int
    is_last: bool  # The last stage samples, and holds the draft.
    neighbours: int
    breaks: int  # The places where a piecewise graph is cut.

    @property
    def communicators(self) -> int:
        """One for each neighbour (torch_npu's pointToPoint), and one that returns the samples."""
        return self.neighbours + 1 if self.neighbours else 0


def stages_of(config: VllmConfig) -> list[Stage]:
    model = config.model_config
    num_layers = model.get_total_num_hidden_layers()
    pp_size = config.parallel_config.pipeline_parallel_size
    stages = []
    for pp_rank in range(pp_size):
        layers = range(*get_pp_indices(num_layers, pp_rank, pp_size))
        neighbours = [rank for rank in (pp_rank - 1, pp_rank + 1) if 0 <= rank < pp_size]
        stage = Stage(
            number=pp_rank,
            layers=len(layers),
            is_last=pp_rank == pp_size - 1,
            neighbours=len(neighbours),
            breaks=len(layers) + sum(kind.extra_pieces(model, layers) for kind in kinds_of(model)),
        )
        stages.append(stage)
    return stages


def upper_bound(config: VllmConfig) -> Stage:
    """All stages capture the same sizes, so these are chosen for one that has the most of all."""
    stages = stages_of(config)
    return stages[-1]._replace(
        layers=max(stage.layers for stage in stages),
        breaks=max(stage.breaks for stage in stages),
        neighbours=max(stage.neighbours for stage in stages),
    )
