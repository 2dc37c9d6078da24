"""The results as a table, and as a chart."""

import math
from statistics import mean, stdev

from vllm_ascend.cli.tune.bench import Runs
from vllm_ascend.cli.tune.choice import OFF, Rates, Setting

COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#8a7f00")
LEFT, RIGHT, TOP, BOTTOM = 70, 560, 60, 340


def rates_of(results: dict[Setting, Runs]) -> Rates:
    return {
        setting: {load: [run["output_throughput"] for run in each] for load, each in runs.items()}
        for setting, runs in results.items()
    }


def table(results: dict[Setting, Runs]) -> str:
    def spread(values: list[float]) -> str:
        return f"{mean(values):.1f} ± {stdev(values):.1f}"

    rates, width = rates_of(results), max(len(str(setting)) for setting in results)
    row = f"{{:>11}}  {{:<{width}}}{{:>18}}{{:>7}}{{:>16}}  {{}}".format
    lines = [row("Concurrency", "Setting", "Tokens/s", "Gain", "ms/token", "Accepted by position")]
    for load, plain in rates[OFF].items():
        for setting, runs in results.items():
            rate, delay = rates[setting][load], [run["mean_tpot_ms"] for run in runs[load]]
            accepted = (r.get("spec_decode_per_position_acceptance_rates", []) for r in runs[load])
            shares = " ".join(f"{mean(each):3.0%}" for each in zip(*accepted, strict=False))
            gain = f"{mean(rate) / mean(plain):.2f}×"
            lines.append(row(load, str(setting), spread(rate), gain, spread(delay), shares))
        lines.append("")
    return "\n".join(map(str.rstrip, lines))


def chart(rates: Rates, chosen: Setting, machine: str) -> str:
    """Each setting's gain over no speculation, as SVG."""
    gains = {
        setting: [[rate / mean(rates[OFF][load]) for rate in rows[load]] for load in rows]
        for setting, rows in rates.items()
    }
    every = [gain for loads in gains.values() for repeats in loads for gain in repeats]
    step = next((s for s in (0.05, 0.1, 0.25, 0.5) if max(every) - min(every) < 7 * s), 1)
    low, high = math.floor(min(every) / step), math.floor(max(every) / step) + 1
    xs = [LEFT + (RIGHT - LEFT) * (i + 0.5) / len(rates[OFF]) for i in range(len(rates[OFF]))]

    def y(gain: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (gain / step - low) / (high - low), 1)

    def text(x: float, y: float, words: object, anchor: str = "start") -> str:
        return f'<text x="{x:.0f}" y="{y + 4:.0f}" text-anchor="{anchor}">{words}</text>'

    def line(points: list[tuple[float, float]], colour: str, width: int = 1) -> str:
        path = " ".join(f"{x:.0f},{y}" for x, y in points)
        return f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="{width}"/>'

    parts = [text(LEFT, 20, "Tokens a second, relative to no speculation. Bars span the repeats.")]
    parts.append(text(LEFT, 38, machine))
    parts.append(text((LEFT + RIGHT) / 2, BOTTOM + 40, "Concurrency", "middle"))
    parts += [text(x, BOTTOM + 18, load, "middle") for x, load in zip(xs, rates[OFF], strict=True)]
    for tick in (n * step for n in range(low, high + 1)):
        parts.append(line([(LEFT, y(tick)), (RIGHT, y(tick))], "#ddd"))
        parts.append(text(LEFT - 8, y(tick), f"{tick:.2f}×", "end"))
    for i, (setting, loads) in enumerate(gains.items()):
        colour = COLOURS[(i - 1) % len(COLOURS)] if i else "#000"
        width = 2 + 2 * (setting == chosen)
        shift, key = 4 * i - 2 * len(gains), TOP + 22 * i  # So that no bar hides another.
        points = [(x + shift, y(mean(repeats))) for x, repeats in zip(xs, loads, strict=True)]
        for (x, middle), repeats in zip(points, loads, strict=True):
            parts.append(line([(x, y(min(repeats))), (x, y(max(repeats)))], colour))
            parts.append(f'<circle cx="{x:.0f}" cy="{middle}" r="3.5" fill="{colour}"/>')
        parts += [line(points, colour, width), line([(580, key), (604, key)], colour, width)]
        parts.append(text(612, key, f"{setting}{' (chosen)' * (setting == chosen)}"))
    size = f'width="{690 + 8 * max(len(str(each)) for each in gains)}" height="{BOTTOM + 60}"'
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    )
    return "\n".join([head, f'<rect {size} fill="#fff"/>', *parts, "</svg>\n"])
