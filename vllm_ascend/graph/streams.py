"""How many graphs fit a card's streams, by the formula of vllm-ascend 0.11 (utils.py)."""

import re
from dataclasses import dataclass

from vllm_ascend.device.chips import Chip

USABLE_STREAMS = 1800  # Of the card's 1984.
FIRST_RELAXED_DRIVER = (25, 5, 1)  # vllm-ascend's release notes
ADVICE = (
    "Capture fewer graphs: drop the capture sizes from --compilation-config to get defaults "
    'that fit, or pass --compilation-config \'{"cudagraph_mode": "FULL_DECODE_ONLY"}\'. '
    "`vllm-ascend plan` shows the count. Drivers from 25.5.1 on allow more."
)


@dataclass(frozen=True)
class StreamBudget:
    available: int
    per_graph: int

    @property
    def max_graphs(self) -> int:
        return self.available // self.per_graph


def stream_budget(
    chip: Chip, communicators: int, expert_parallel: bool, aiv: bool, outside_graphs: int = 0
) -> StreamBudget:
    """`outside_graphs` counts further communicators, which no graph uses."""
    if aiv:
        per_graph = 1 + communicators
        if expert_parallel:
            per_graph += 1
        return StreamBudget(USABLE_STREAMS, per_graph)
    reserved = chip.streams_per_communicator * (communicators + outside_graphs)
    return StreamBudget(USABLE_STREAMS - reserved, 1 + 2 * communicators)


def driver_has_limit(version: str | None) -> bool:
    """False for an unknown driver too. Release candidates ("24.1.rc3") precede their release."""
    if version is None:
        return False
    numbers = [int(part) for part in re.findall(r"(?:^|\.)(\d+)", version)]
    return tuple(numbers[:3]) < FIRST_RELAXED_DRIVER
