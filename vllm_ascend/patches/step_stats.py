"""Lets our fields of a step's graph statistics reach the front end.

Cause: the front end decodes statistics by their declared types, and so drops a subclass's fields.
Those that are dicts need a connector. Remove when a worker can send statistics of its own.
"""

from vllm.v1.metrics.stats import SchedulerStats

from vllm_ascend.graph.stats import StepStat


def apply() -> None:
    SchedulerStats.__annotations__["cudagraph_stats"] = StepStat | None
