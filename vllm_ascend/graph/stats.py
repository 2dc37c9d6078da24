"""What a worker tells the front end about a step. patches/step_stats.py lets it arrive whole."""

from dataclasses import dataclass, field

from vllm.compilation.cuda_graph import CUDAGraphStat


@dataclass(frozen=True, slots=True)
class StepStat(CUDAGraphStat):
    """Our fields are not compared, since `--cudagraph-metrics` prints equal steps as one row."""

    decode_only: bool = field(compare=False)
    admitted: int = field(compare=False)
    covered: int = field(compare=False)
    lookup_proposed: int = field(default=0, compare=False)
    lookup_accepted: int = field(default=0, compare=False)
