"""The results as a table, and what they mean in words."""

from collections.abc import Iterator
from statistics import mean, stdev
from typing import Any

from vllm_ascend.cli.tune import rates
from vllm_ascend.cli.tune.bench import Runs
from vllm_ascend.cli.tune.choice import OFF, Rates, Setting, beats

LEFT_ALIGNED = ("Setting", "Accepted by position")


def table(results: dict[Setting, Runs], baseline_again: Runs) -> str:
    named = {str(setting): runs for setting, runs in results.items()}
    named[f"{OFF}, again"] = baseline_again
    groups = [
        [_row(load, name, runs[load], baseline) for name, runs in named.items()]
        for load, baseline in results[OFF].items()
    ]
    header = {title: title for title in groups[0][0]}
    widths = {
        title: max(len(title), *(len(row[title]) for group in groups for row in group))
        for title in header
    }

    def line(row: dict[str, str]) -> str:
        cells = [
            cell.ljust(widths[title]) if title in LEFT_ALIGNED else cell.rjust(widths[title])
            for title, cell in row.items()
        ]
        return "  ".join(cells).rstrip() + "\n"

    return line(header) + "\n".join("".join(map(line, group)) for group in groups)


def _row(
    load: int, name: str, repeats: list[dict[str, Any]], baseline: list[dict[str, Any]]
) -> dict[str, str]:
    def mean_of(key: str) -> str:
        """Results that were saved under other --metric-percentiles lack some keys."""
        values = [run[key] for run in repeats if key in run]
        return f"{mean(values):.1f}" if values else "-"

    speeds = [run["output_throughput"] for run in repeats]
    row = {
        "Concurrency": str(load),
        "Setting": name,
        "Tokens/s": f"{mean(speeds):.1f} ± {stdev(speeds):.1f}",
        "Gain": f"{mean(speeds) / mean(run['output_throughput'] for run in baseline):.2f}×",
        "TTFT ms": mean_of("mean_ttft_ms"),
        "p99 TTFT": mean_of("p99_ttft_ms"),
        "TPOT ms": mean_of("mean_tpot_ms"),
        "p99 TPOT": mean_of("p99_tpot_ms"),
    }
    shares = [share for share in map(rates.share_within_limit, repeats) if share is not None]
    if shares:
        row["In limit"] = f"{mean(shares):.0%}"
    accepted = [run.get("spec_decode_per_position_acceptance_rates", []) for run in repeats]
    positions = zip(*accepted, strict=False)
    row["Accepted by position"] = " ".join(f"{mean(position):3.0%}" for position in positions)
    return row


def drift(first: Runs, last: Runs) -> str | None:
    """Says where the baseline changed by more than the noise between the start and the end."""
    before = rates.throughput_of(first)
    after = rates.throughput_of(last)
    changes = [
        f"{mean(after[load]) / mean(before[load]) - 1:+.0%} at concurrency {load}"
        for load in before
        if beats(after[load], before[load]) or beats(before[load], after[load])
    ]
    if not changes:
        return None
    return (
        f"The machine drifted: timed again at the end, no speculation changed by "
        f"{', '.join(changes)}. Trust no smaller difference between settings. To measure afresh, "
        "stop other work and give another --output."
    )


def missed_limit(results: dict[Setting, Runs]) -> str | None:
    beyond = rates.loads_beyond_limit(results)
    if not beyond:
        return None
    if len(beyond) == len(results[OFF]):
        return "No request met --goodput, so the choice is by speed alone. Loosen the limit."
    return (
        f"No request met --goodput at concurrency {', '.join(map(str, beyond))}, which the choice "
        "leaves out. Keep the load below that."
    )


def verdict(ranked: Rates, chosen: Setting) -> Iterator[str]:
    def loads_lost_by(settings: list[Setting]) -> str:
        """The concurrencies at which serving without speculation beats all of these."""
        return ", ".join(
            str(load)
            for load, baseline in ranked[OFF].items()
            if all(beats(baseline, ranked[setting][load]) for setting in settings)
        )

    if loads := loads_lost_by([setting for setting in ranked if setting != OFF]):
        yield f"Speculation loses at concurrency {loads}, with every setting."
    if loads := loads_lost_by([chosen]):
        yield f"The choice is slower than no speculation at concurrency {loads}."
    if chosen == OFF:
        yield "Over these concurrencies, no setting beats serving without speculation."
    else:
        yield f"The choice is {chosen}: the simplest that no other beats by more than the noise."
