"""Our Prometheus series. vLLM loads this in each API server, whatever its platform."""

import functools
from typing import NamedTuple

from prometheus_client import Counter, Gauge
from typing_extensions import override
from vllm.config import VllmConfig
from vllm.v1.metrics.loggers import AggregateStatLoggerBase
from vllm.v1.metrics.stats import IterationStats, MultiModalCacheStats, SchedulerStats

from vllm_ascend import is_active
from vllm_ascend.deployment.plan.config import plan_of
from vllm_ascend.device.runtime import current_chip
from vllm_ascend.graph.stats import StepStat

MODES = {"FULL": "graph", "PIECEWISE": "piecewise", "NONE": "eager"}


def capacity(config: VllmConfig) -> tuple[int, int]:
    """How many requests are admitted, and up to how many a decode batch has a graph."""
    plan = plan_of(config, current_chip())
    return plan.deployment.admitted, plan.covered


class EngineSeries(NamedTuple):
    """One engine's series, with their labels already bound."""

    steps: dict[tuple[str, bool], Counter]  # By graph mode, and by whether the step only decodes.
    real_rows: Counter
    padding_rows: Counter
    admitted: Gauge
    covered: Gauge
    lookup_proposed: Counter
    lookup_accepted: Counter


class AscendStatLogger(AggregateStatLoggerBase):
    def __init__(self, vllm_config: VllmConfig, engine_indexes: list[int]) -> None:
        self._config = vllm_config
        self._engines = engine_indexes
        self._series: dict[int, EngineSeries] = {}

    @override
    def log_engine_initialized(self) -> None:
        """vLLM's own logger is built after ours, and removes every `vllm:` series that it finds."""
        if not is_active():
            return
        labelnames = ["model_name", "engine"]
        steps = Counter("vllm:ascend_steps", "Target steps.", [*labelnames, "mode", "decode_only"])
        rows = Counter("vllm:ascend_rows", "Rows in target steps.", [*labelnames, "kind"])
        gauge = functools.partial(Gauge, labelnames=labelnames, multiprocess_mode="mostrecent")
        admitted = gauge("vllm:ascend_admitted_requests", "The most requests that run at once.")
        covered = gauge("vllm:ascend_largest_graph_batch", "Decodes up to this have a graph.")
        counter = functools.partial(Counter, labelnames=labelnames)
        proposed = counter("vllm:ascend_lookup_proposed_tokens", "Looked-up tokens in steps.")
        accepted = counter("vllm:ascend_lookup_accepted_tokens", "Looked-up tokens accepted.")

        model_name = self._config.model_config.served_model_name
        num_admitted, num_covered = capacity(self._config)
        for engine in self._engines:
            series = EngineSeries(
                steps={
                    (mode, decode_only): steps.labels(
                        model_name, engine, label, str(decode_only).lower()
                    )
                    for mode, label in MODES.items()
                    for decode_only in (False, True)
                },
                real_rows=rows.labels(model_name, engine, "real"),
                padding_rows=rows.labels(model_name, engine, "padding"),
                admitted=admitted.labels(model_name, engine),
                covered=covered.labels(model_name, engine),
                lookup_proposed=proposed.labels(model_name, engine),
                lookup_accepted=accepted.labels(model_name, engine),
            )
            series.admitted.set(num_admitted)
            series.covered.set(num_covered)
            self._series[engine] = series

    @override
    def record(
        self,
        scheduler_stats: SchedulerStats | None,
        iteration_stats: IterationStats | None,
        mm_cache_stats: MultiModalCacheStats | None = None,
        engine_idx: int = 0,
    ) -> None:
        if scheduler_stats is None:
            return
        stats = scheduler_stats.cudagraph_stats
        if stats is None or engine_idx not in self._series:
            return
        assert isinstance(stats, StepStat)
        series = self._series[engine_idx]
        series.steps[stats.runtime_mode, stats.decode_only].inc()
        series.real_rows.inc(stats.num_unpadded_tokens)
        series.padding_rows.inc(stats.num_paddings)
        series.admitted.set(stats.admitted)
        series.covered.set(stats.covered)
        series.lookup_proposed.inc(stats.lookup_proposed)
        series.lookup_accepted.inc(stats.lookup_accepted)
