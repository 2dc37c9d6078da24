"""The results as a chart."""

import math
from statistics import mean

from vllm_ascend.cli.tune.choice import OFF, Rates, Setting

COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#8a7f00", "#7b3294")
LEFT, RIGHT, TOP, BOTTOM = 70, 560, 60, 340  # The edges of the plot, in pixels.
TICK_STEPS = (0.05, 0.1, 0.25, 0.5)


def draw(rates: Rates, chosen: Setting, machine: str) -> str:
    """Each setting's gain over no speculation, as SVG."""
    baseline = rates[OFF]
    gains = {  # By setting, concurrency and repeat.
        setting: [[rate / mean(baseline[load]) for rate in by_load[load]] for load in by_load]
        for setting, by_load in rates.items()
    }
    all_gains = [gain for by_load in gains.values() for repeats in by_load for gain in repeats]
    lowest, highest = min(all_gains), max(all_gains)
    step = next((step for step in TICK_STEPS if highest - lowest < 7 * step), 1)
    first_tick = math.floor(lowest / step)
    last_tick = math.floor(highest / step) + 1
    xs = [LEFT + (RIGHT - LEFT) * (index + 0.5) / len(baseline) for index in range(len(baseline))]

    def y_of(gain: float) -> float:
        height = (BOTTOM - TOP) * (gain / step - first_tick) / (last_tick - first_tick)
        return round(BOTTOM - height, 1)

    parts = [
        _text(LEFT, 20, "Tokens a second, relative to no speculation. Bars span the repeats."),
        _text(LEFT, 38, machine),
        _text((LEFT + RIGHT) / 2, BOTTOM + 40, "Concurrency", anchor="middle"),
    ]
    for x, load in zip(xs, baseline, strict=True):
        parts.append(_text(x, BOTTOM + 18, str(load), anchor="middle"))
    for tick in range(first_tick, last_tick + 1):
        y = y_of(tick * step)
        parts.append(_line([(LEFT, y), (RIGHT, y)], "#ddd"))
        parts.append(_text(LEFT - 8, y, f"{tick * step:.2f}×", anchor="end"))

    for index, (setting, by_load) in enumerate(gains.items()):
        colour = COLOURS[(index - 1) % len(COLOURS)] if index else "#000"
        width = 4 if setting == chosen else 2
        shift = 4 * index - 2 * len(gains)  # Settings stand apart, so that no bar hides another.
        points = [(x + shift, y_of(mean(repeats))) for x, repeats in zip(xs, by_load, strict=True)]
        for (x, y), repeats in zip(points, by_load, strict=True):
            parts.append(_line([(x, y_of(min(repeats))), (x, y_of(max(repeats)))], colour))
            parts.append(f'<circle cx="{x:.0f}" cy="{y}" r="3.5" fill="{colour}"/>')
        parts.append(_line(points, colour, width))

        legend_y = TOP + 22 * index
        label = f"{setting} (chosen)" if setting == chosen else str(setting)
        parts.append(_line([(580, legend_y), (604, legend_y)], colour, width))
        parts.append(_text(612, legend_y, label))

    longest_label = max(len(str(setting)) for setting in gains)
    size = f'width="{690 + 8 * longest_label}" height="{BOTTOM + 60}"'
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    )
    return "\n".join([head, f'<rect {size} fill="#fff"/>', *parts, "</svg>\n"])


def _text(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y + 4:.0f}" text-anchor="{anchor}">{words}</text>'


def _line(points: list[tuple[float, float]], colour: str, width: int = 1) -> str:
    path = " ".join(f"{x:.0f},{y}" for x, y in points)
    return f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="{width}"/>'
