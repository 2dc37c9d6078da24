"""The rates that settings are ranked by, from what `vllm bench serve` reported."""

from typing import Any

from vllm_ascend.cli.tune.bench import Runs
from vllm_ascend.cli.tune.choice import OFF, Rates, Setting


def throughput(results: dict[Setting, Runs]) -> Rates:
    return {setting: throughput_of(runs) for setting, runs in results.items()}


def throughput_of(runs: Runs) -> dict[int, list[float]]:
    return {load: [run["output_throughput"] for run in repeats] for load, repeats in runs.items()}


def share_within_limit(run: dict[str, Any]) -> float | None:
    """The share of requests that met --goodput. None if it was not given."""
    goodput = run.get("request_goodput")
    return None if goodput is None else goodput / run["request_throughput"]


def loads_beyond_limit(results: dict[Setting, Runs]) -> list[int]:
    """The concurrencies at which no request met --goodput, under any setting."""
    return [
        load
        for load in results[OFF]
        if all(share_within_limit(run) == 0 for runs in results.values() for run in runs[load])
    ]


def ranked(results: dict[Setting, Runs]) -> Rates:
    """Tokens a second. Under --goodput, only those of the requests that met it."""
    beyond = loads_beyond_limit(results)
    loads = [load for load in results[OFF] if load not in beyond]
    if not loads:
        return throughput(results)
    return {
        setting: {load: [_useful_rate(run) for run in runs[load]] for load in loads}
        for setting, runs in results.items()
    }


def _useful_rate(run: dict[str, Any]) -> float:
    share = share_within_limit(run)
    if share is None:
        return run["output_throughput"]
    # None counts as half a request, since a zero would wipe out the setting's other loads.
    return run["output_throughput"] * max(share, 0.5 / run["completed"])
