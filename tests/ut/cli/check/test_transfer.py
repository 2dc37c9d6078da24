"""The probe of a transfer between two devices. tests/e2e/test_check.py runs it as users do."""

import importlib.util
import os
from pathlib import Path

import psutil
import pytest

from vllm_ascend.cli.check import peers, probes
from vllm_ascend.cli.check.probes import transfer

NAME = "Mooncake: blocks go from one device to another"


def test_it_is_skipped_without_mooncake(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    finding = probes.run(NAME)
    assert finding.status == "skip" and "mooncake-transfer-engine-npu" in finding.detail


@pytest.mark.nightly
@pytest.mark.software_npu
def test_it_is_out_of_reach_and_leaves_nothing_and_sees_a_wrong_byte(monkeypatch):
    receive = peers.Peer.receive
    helpers = []

    def inspecting(peer):
        received = receive(peer)
        helper = psutil.Process(peer.process.pid)
        helpers.extend([helper, *helper.children(recursive=True)])
        assert os.readlink(f"/proc/{helper.pid}/ns/net") != os.readlink("/proc/self/ns/net")
        assert Path(f"/proc/{helper.pid}/net/route").read_text().count("\n") == 1  # Its heading.
        received[5, 7] ^= 1
        return received

    monkeypatch.setattr(peers.Peer, "receive", inspecting)
    finding = probes.run(NAME)
    num_bytes = transfer.CACHE_SHAPE[0] * transfer.CACHE_SHAPE[1]
    assert f"1 of {num_bytes} values are wrong. At [5, 7]" in finding.detail
    assert helpers and psutil.wait_procs(helpers, timeout=10)[1] == []
