"""How many graphs fit a card's streams, by the formula of vllm-ascend 0.11 (utils.py)."""

import re
from dataclasses import dataclass

from vllm_ascend.device.chips import Chip

# From this driver on, a graph's streams are logical ones, which get the card's queues only when
# the graph replays (vllm-ascend's release notes, and capture_model.cc in CANN's runtime).
FIRST_CURRENT_DRIVER = (25, 5, 1)
USABLE_STREAMS = 30_000  # Of 32,768.
USABLE_OLD_STREAMS = 1800  # Of 1,984.
MOST_PEERS = 16  # The cards of one machine.
ADVICE = (
    "Capture fewer graphs: drop the capture sizes from --compilation-config to get defaults "
    'that fit, or pass --compilation-config \'{"cudagraph_mode": "FULL_DECODE_ONLY"}\'. '
    "`vllm-ascend plan` shows the count. Drivers from 25.5.1 on allow more."
)


@dataclass(frozen=True)
class StreamBudget:
    available: int
    per_graph: int
    per_graph_at_worst: int

    @property
    def max_graphs(self) -> int:
        return self.available // self.per_graph

    @property
    def safe_graphs(self) -> int:
        """The limit for graphs that a server can do without."""
        return self.available // self.per_graph_at_worst


def stream_budget(
    chip: Chip,
    driver: str | None,
    communicators: int,
    ranks: int,
    expert_parallel: bool,
    aiv: bool,
    outside_graphs: int = 0,
) -> StreamBudget:
    """`ranks` share the communicators. `outside_graphs` counts others, which no graph uses."""
    if aiv:
        reserved = 0
        per_graph = 1 + communicators
        if expert_parallel:
            per_graph += 1
    else:
        reserved = chip.streams_per_communicator * (communicators + outside_graphs)
        per_graph = 1 + 2 * communicators
    if driver is not None and not driver_has_limit(driver):
        return StreamBudget(USABLE_STREAMS - reserved, per_graph, per_graph_at_worst=per_graph)
    # Groups of 8 and 16 ranks have run out of streams within the formula (vllm-ascend #9596 and
    # #3869), so allow each communicator a stream for every rank.
    at_worst = max(per_graph, 1 + communicators * min(ranks, MOST_PEERS))
    return StreamBudget(USABLE_OLD_STREAMS - reserved, per_graph, per_graph_at_worst=at_worst)


def driver_has_limit(version: str | None) -> bool:
    """False for an unknown driver too. Release candidates ("24.1.rc3") precede their release."""
    if version is None:
        return False
    numbers = [int(part) for part in re.findall(r"(?:^|\.)(\d+)", version)]
    return tuple(numbers[:3]) < FIRST_CURRENT_DRIVER
