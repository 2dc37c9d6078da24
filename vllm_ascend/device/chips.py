"""The chips that the plugin serves."""

from dataclasses import dataclass

BLOCK_SIZE = 128  # The size of a KV block that fused attention documents.
MAX_REQUESTS = 4096  # The most that one call of fused attention takes.
# By a card's nominal GB, the GiB that torch_npu's out-of-memory errors give as its capacity.
CARD_GIB = {64: 60.96, 32: 29.5}


@dataclass(frozen=True)
class Chip:
    name: str
    soc_prefix: str  # The names are in torch_npu's NpuVariables.h.
    # What a communicator takes unless HCCL expands operators on the vector cores.
    streams_per_communicator: int
    cards_in_a_node: int


CHIPS = {
    "a2": Chip("Atlas A2", soc_prefix="Ascend910B", streams_per_communicator=40, cards_in_a_node=8),
    "a3": Chip(
        "Atlas A3", soc_prefix="Ascend910_93", streams_per_communicator=55, cards_in_a_node=16
    ),
}


def chip_of(soc_name: str) -> Chip:
    for chip in CHIPS.values():
        # A bare "Ascend910B" belongs to the generation before A2.
        if soc_name.startswith(chip.soc_prefix) and soc_name != chip.soc_prefix:
            return chip
    raise RuntimeError(f"The chip {soc_name} is not supported: this plugin serves Atlas A2 and A3.")
