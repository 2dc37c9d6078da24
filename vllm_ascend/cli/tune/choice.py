"""Chooses a setting from measured rates, as pure functions."""

import math
from dataclasses import dataclass
from statistics import geometric_mean, mean, stdev
from typing import Any, TypeVar

T = TypeVar("T")
SCHEDULE = "num_speculative_tokens_per_batch_size"
OPTIONS = "speculator_options"
# Repeats share a server, so their spread misses what differs from one start to the next.
LEAST_GAIN = 0.02


@dataclass(frozen=True, order=True)
class Setting:
    """The simpler sorts first."""

    schedule: tuple[tuple[int, int, int], ...] = ()
    adaptive: bool = False
    lookup: bool = False
    tokens: int = 0
    drafted: int = 0  # How many of the tokens the model drafts, if lookup alone gives the rest.

    def __str__(self) -> str:
        """Saved results are named after this, so a setting's text never changes."""
        if not self.tokens:
            return "no speculation"
        tiers = ", ".join(f"{k} at {first}-{last}" for first, last, k in self.schedule)
        words = [f"K={tiers or self.tokens}"]
        if self.adaptive:
            words.append("adaptive")
        if self.lookup:
            words.append("lookup")
        if self.drafted:
            words.append(f"({self.drafted} drafted)")
        return " ".join(words)

    @property
    def is_plain(self) -> bool:
        """Whether it is a fixed K and nothing else."""
        return self == Setting(tokens=self.tokens)

    def speculation(self, draft: dict[str, Any]) -> dict[str, Any]:
        """The whole of --speculative-config, given the keys that are not being tuned."""
        config: dict[str, Any] = draft | {"num_speculative_tokens": self.tokens}
        if self.lookup:
            config[OPTIONS] = draft.get(OPTIONS, {}) | {"lookup": True}
        if self.drafted:
            config[OPTIONS]["draft_tokens"] = self.drafted
        if self.schedule:
            config[SCHEDULE] = self.schedule
        if self.adaptive:
            config["enable_adaptive_verification"] = True
        return config


OFF = Setting()
Rates = dict[Setting, dict[int, list[float]]]  # Tokens a second, by concurrency and repeat.


def beats(ours: list[float], theirs: list[float]) -> bool:
    noise = max(stdev(ours) + stdev(theirs), LEAST_GAIN * mean(theirs))
    return mean(ours) - mean(theirs) > noise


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
    rates_by_tokens = {
        setting.tokens: by_load for setting, by_load in rates.items() if setting.is_plain
    }
    # Each tier has its first batch size, and the Ks that are unbeaten throughout it.
    starts: list[int] = []
    candidates: list[set[int]] = []
    previous_batch = 0
    for load in sorted(rates[OFF]):
        unbeaten = _unbeaten({tokens: by_load[load] for tokens, by_load in rates_by_tokens.items()})
        batch = min(math.ceil(load / ranks), max_num_seqs)
        if candidates and candidates[-1] & unbeaten:
            candidates[-1] &= unbeaten
        elif batch > previous_batch:
            # A tier starts just past the geometric mean of the two batches that were measured.
            starts.append(math.isqrt(previous_batch * batch) + 1)
            candidates.append(unbeaten)
        previous_batch = batch
    if len(starts) < 2:
        return None
    ends = [start - 1 for start in starts[1:]] + [max_num_seqs]
    tokens = [min(unbeaten) for unbeaten in candidates]
    return Setting(schedule=tuple(zip(starts, ends, tokens, strict=True)), tokens=max(tokens))
