"""Which of the host's NUMA nodes each card's worker should run on."""

import os
import re
import subprocess
from pathlib import Path

from vllm_ascend.device.chips import CHIPS, Chip

SYSFS = Path("/sys")


def nodes_of_cards(cards: list[int], chip: Chip) -> list[int]:
    """`cards` holds ids as ASCEND_RT_VISIBLE_DEVICES does."""
    usable = sorted({_node_of_cpu(cpu) for cpu in os.sched_getaffinity(0)})
    if len(usable) == 1:
        return usable * len(cards)
    # The columns start with NPU ID, Chip ID and Chip Logic ID. A controller has no logic id.
    rows = re.findall(r"^\s*(\d+)\s+(\d+)\s+(\d+)\s", _npu_smi("-m"), re.MULTILINE)
    addresses = {int(card): ("-i", board, "-c", die) for board, die, card in rows}

    def node_of(card: int) -> int:
        if card not in addresses:
            raise _unknown(f"`npu-smi info -m` lists no card {card}")
        # No node is nearer to an A3's chips than another (the official plugin's cpu_binding.py).
        if chip is not CHIPS["a3"]:
            nearest = _node_of_slot(addresses[card])
            if nearest in usable:
                return nearest
        # Spread by place among all cards, so that separate servers do not choose the same node.
        place = sorted(addresses).index(card)
        return usable[place * len(usable) // len(addresses)]

    return [node_of(card) for card in cards]


def nodes_of_cpu_lists(lists: list[str]) -> list[int]:
    """The node at which each of numactl's CPU lists, such as "24-31,40", starts."""
    return [_node_of_cpu(int(re.split("[,-]", cpus)[0])) for cpus in lists]


def _node_of_cpu(cpu: int) -> int:
    for link in SYSFS.glob(f"devices/system/cpu/cpu{cpu}/node[0-9]*"):
        return int(link.name.removeprefix("node"))
    raise ValueError(f"Cannot bind to CPU {cpu}: this host has no such CPU on any NUMA node.")


def _node_of_slot(address: tuple[str, ...]) -> int:
    """It is -1 where the firmware does not say, as in most virtual machines."""
    slot = re.search(r"PCIe Bus Info\s*:\s*(\S+)", _npu_smi("-t", "board", *address))
    if slot is None:
        return -1
    file = SYSFS / "bus/pci/devices" / slot[1].lower() / "numa_node"
    return int(file.read_text()) if file.exists() else -1


def _npu_smi(*options: str) -> str:
    try:
        return subprocess.check_output(["npu-smi", "info", *options], text=True, timeout=60)
    except (OSError, subprocess.SubprocessError) as error:
        raise _unknown(str(error)) from error


def _unknown(reason: str) -> ValueError:
    return ValueError(
        f"--numa-bind cannot find the cards' NUMA nodes: {reason}. "
        "Make npu-smi work here, or give each card's node in --numa-bind-nodes."
    )
