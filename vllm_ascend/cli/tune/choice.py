"""Chooses a setting from measured rates, as pure functions."""

import math
from dataclasses import dataclass
from statistics import geometric_mean, mean, stdev
from typing import Any, TypeVar

T = TypeVar("T")
SCHEDULE = "num_speculative_tokens_per_batch_size"
# Repeats share a server, so their spread misses what differs from one start to the next.
LEAST_GAIN = 0.02


@dataclass(frozen=True, order=True)
class Setting:
    """The simpler sorts first."""

    schedule: tuple[tuple[int, int, int], ...] = ()
    adaptive: bool = False
    tokens: int = 0

    def __str__(self) -> str:
        if self.schedule:
            return "K=" + ", ".join(f"{k} at {first}-{last}" for first, last, k in self.schedule)
        return f"K={self.tokens}" + " adaptive" * self.adaptive if self.tokens else "no speculation"

    def speculation(self) -> dict[str, Any]:
        options = {SCHEDULE: self.schedule, "enable_adaptive_verification": self.adaptive}
        return {"num_speculative_tokens": self.tokens} | {k: v for k, v in options.items() if v}


OFF = Setting()
Rates = dict[Setting, dict[int, list[float]]]  # Tokens a second, by concurrency and repeat.


def beats(ours: list[float], theirs: list[float]) -> bool:
    return mean(ours) - mean(theirs) > max(stdev(ours) + stdev(theirs), LEAST_GAIN * mean(theirs))


def _unbeaten(rates: dict[T, list[float]]) -> set[T]:
    return {key for key in rates if not any(beats(other, rates[key]) for other in rates.values())}


def choose(rates: Rates) -> Setting:
    """Each concurrency counts alike, however few tokens a second it makes."""
    overall = {
        setting: [geometric_mean(repeat) for repeat in zip(*rows.values(), strict=True)]
        for setting, rows in rates.items()
    }
    return min(_unbeaten(overall))


def schedule(rates: Rates, max_num_seqs: int, ranks: int) -> Setting | None:
    """The fewest tiers that give each concurrency an unbeaten K. None if one K does."""
    fixed = {each.tokens: rates[each] for each in rates if not (each.adaptive or each.schedule)}
    tiers: list[tuple[int, set[int]]] = []  # Each one's first batch size, and its candidates.
    before = 0
    for concurrency in sorted(rates[OFF]):
        good = _unbeaten({tokens: rows[concurrency] for tokens, rows in fixed.items()})
        batch = min(math.ceil(concurrency / ranks), max_num_seqs)
        if tiers and tiers[-1][1] & good:
            tiers[-1][1].intersection_update(good)
        elif batch > before:
            tiers.append((math.isqrt(before * batch) + 1, good))
        before = batch
    ends = [first - 1 for first, _ in tiers[1:]] + [max_num_seqs]
    ranges = tuple((first, end, min(good)) for (first, good), end in zip(tiers, ends, strict=True))
    return Setting(ranges, tokens=max(k for *_, k in ranges)) if len(ranges) > 1 else None
