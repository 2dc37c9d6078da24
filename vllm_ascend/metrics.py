"""Our Prometheus series. vLLM loads this in each API server, whatever its platform."""

import functools
from typing import Any, NamedTuple

from prometheus_client import Counter, Gauge
from typing_extensions import override
from vllm.config import VllmConfig
from vllm.v1.metrics.loggers import AggregateStatLoggerBase
from vllm.v1.metrics.stats import SchedulerStats

from vllm_ascend import is_active
from vllm_ascend.deployment.plan.config import plan_of
from vllm_ascend.device.runtime import current_chip

MODES = {"FULL": "graph", "PIECEWISE": "piecewise", "NONE": "eager"}


class Step(NamedTuple):
    """It travels as the mode of vLLM's graph statistics, whose fields are fixed."""

    mode: str
    decode_only: bool
    admitted: int
    covered: int

    def __str__(self) -> str:
        kind = "decode" if self.decode_only else "prefill"
        return f"{self.mode} {kind} admitted={self.admitted} graphs={self.covered}"

    @classmethod
    def parse(cls, text: str) -> "Step":
        mode, kind, _, admitted, _, covered = text.replace("=", " ").split()
        return cls(mode, kind == "decode", int(admitted), int(covered))


def capacity(config: VllmConfig) -> tuple[int, int]:
    plan = plan_of(config, current_chip())
    return plan.deployment.admitted, plan.covered


class AscendStatLogger(AggregateStatLoggerBase):
    def __init__(self, vllm_config: VllmConfig, engine_indexes: list[int]) -> None:
        self._config, self._engines = vllm_config, engine_indexes
        self._series: dict[int, dict[Any, Any]] = {}

    @override
    def log_engine_initialized(self) -> None:
        """vLLM's own logger is built after ours, and removes every `vllm:` series that it finds."""
        if not is_active():
            return
        usual = ["model_name", "engine"]
        steps = Counter("vllm:ascend_steps", "Target steps.", [*usual, "mode", "decode_only"])
        rows = Counter("vllm:ascend_rows", "Rows in target steps.", [*usual, "kind"])
        gauge = functools.partial(Gauge, labelnames=usual, multiprocess_mode="mostrecent")
        admitted = gauge("vllm:ascend_admitted_requests", "The most requests that run at once.")
        covered = gauge("vllm:ascend_largest_graph_batch", "Decodes up to this have a graph.")
        for engine in self._engines:
            labels = self._config.model_config.served_model_name, engine
            self._series[engine] = {
                (mode, decodes): steps.labels(*labels, name, str(decodes).lower())
                for mode, name in MODES.items()
                for decodes in (False, True)
            } | {kind: rows.labels(*labels, kind) for kind in ("real", "padding")}
            self._series[engine]["gauges"] = admitted.labels(*labels), covered.labels(*labels)
            self._set_gauges(engine, *capacity(self._config))

    @override
    def record(
        self, scheduler_stats: SchedulerStats | None, *args: Any, engine_idx: int = 0, **kwargs: Any
    ) -> None:
        stats = scheduler_stats and scheduler_stats.cudagraph_stats
        if stats and (series := self._series.get(engine_idx)):
            step = Step.parse(stats.runtime_mode)
            series[step.mode, step.decode_only].inc()
            series["real"].inc(stats.num_unpadded_tokens)
            series["padding"].inc(stats.num_paddings)
            self._set_gauges(engine_idx, step.admitted, step.covered)

    def _set_gauges(self, engine: int, *values: int) -> None:
        for gauge, value in zip(self._series[engine]["gauges"], values, strict=True):
            gauge.set(value)
