"""--numa-bind on a host of four nodes with two CPUs each, as sysfs and npu-smi show it."""

import os

import pytest

from vllm_ascend.device import numa
from vllm_ascend.device.chips import CHIPS

NEAR = [3, 3, 2, 2, 0, 0, 1, 1]
HEADER = "\tNPU ID    Chip ID    Chip Logic ID    Chip Name\n"


@pytest.fixture
def host(tmp_path, monkeypatch):
    """Returns a function that installs cards, given as (board, die, node) in order of logic id."""
    for cpu in range(8):
        (tmp_path / f"devices/system/cpu/cpu{cpu}/node{cpu // 2}").mkdir(parents=True)
    monkeypatch.setattr(numa, "SYSFS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)))
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.defpath}")

    def install(cards):
        table = HEADER
        for card, (board, die, node) in enumerate(cards):
            table += f"\t{board}    {die}    {card}    Ascend 910B3\n\t{board}    2    -    Mcu\n"
            slot = f"0000:C{card:X}:00.0"
            answer = tmp_path / f"info -t board -i {board} -c {die}"
            answer.write_text(f"\tNPU ID         : {board}\n\tPCIe Bus Info  : {slot}\n")
            (folder := tmp_path / "bus/pci/devices" / slot.lower()).mkdir(parents=True)
            (folder / "numa_node").write_text(f"{node}\n")
        (tmp_path / "info -m").write_text(table)
        (tmp_path / "npu-smi").write_text('#!/bin/sh\nexec cat "${0%/*}/$*"\n')
        (tmp_path / "npu-smi").chmod(0o755)

    return install


A2 = [(board, 0, node) for board, node in enumerate(NEAR)]


@pytest.mark.software_npu
@pytest.mark.parametrize(
    ("visible", "options", "nodes"),
    [
        (None, {"numa_bind": True}, NEAR),
        ("2,5,6", {"numa_bind": True}, [2, 0, 1]),
        (None, {"numa_bind": True, "device_ids": [6]}, [1]),
        (None, {"numa_bind_nodes": [1]}, [1]),
        (None, {"numa_bind_cpus": ["4-5", "0,1"]}, [2, 0]),
        (None, {}, None),
    ],
)
def test_vllm_gets_a_node_for_each_card(
    host, configure, target, monkeypatch, visible, options, nodes
):
    host(A2)
    if visible:
        monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", visible)
    assert configure(target, **options).parallel_config.numa_bind_nodes == nodes


@pytest.mark.parametrize(
    ("chip", "cards", "nodes"),
    [
        pytest.param("a2", A2[5:7], [0, 1], id="a container with boards 5 and 6"),
        pytest.param("a2", [(n, 0, -1) for n in range(4)], [0, 1], id="no node is given"),
        pytest.param("a3", [(n // 2, n % 2, 3) for n in range(4)], [0, 1], id="a3"),
    ],
)
def test_other_hosts(host, chip, cards, nodes):
    host(cards)
    assert numa.nodes_of_cards([0, 1], CHIPS[chip]) == nodes


def test_only_nodes_that_this_process_may_use(host, monkeypatch):
    host(A2)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {2, 3, 4})
    assert numa.nodes_of_cards([0, 2, 4, 6], CHIPS["a2"]) == [1, 2, 2, 1]


def test_faults_name_their_fix(host, monkeypatch, tmp_path):
    host(A2[:2])
    with pytest.raises(ValueError, match="lists no card 2.*--numa-bind-nodes"):
        numa.nodes_of_cards([2], CHIPS["a2"])
    with pytest.raises(ValueError, match="CPU 99"):
        numa.nodes_of_cpu_lists(["99-100"])
    monkeypatch.setenv("PATH", str(tmp_path / "nothing"))
    with pytest.raises(ValueError, match="'npu-smi'.*--numa-bind-nodes"):
        numa.nodes_of_cards([0], CHIPS["a2"])
