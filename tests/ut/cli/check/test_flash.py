"""flash-attn-npu's probes can fail, and its scheduler is loaded with the first layer."""

import sys

import pytest
from vllm.v1.kv_cache_interface import KVCacheLayout

from vllm_ascend.cli.check import probes
from vllm_ascend.sim import flash_attn, trace

pytestmark = pytest.mark.software_npu
NAMES = [name for name in probes.PROBES if name.startswith("Flash attention")]


@pytest.mark.parametrize("name", NAMES)
def test_a_probe_sees_a_wrong_scale(name, monkeypatch):
    assert probes.run(name).status == "ok"
    real = flash_attn.attend
    monkeypatch.setattr(flash_attn, "attend", lambda *a: real(*a[:-2], a[-2] * 2, a[-1]))
    assert "values are wrong" in probes.run(name).detail


def test_the_probes_are_skipped_without_the_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "flash_attn_npu_3", None)
    assert {probes.run(name).status for name in NAMES} == {"skip"}


def test_the_scheduler_has_finished_once_a_model_is_built():
    from vllm_ascend.attention.dense import flash

    flash.load_scheduler.cache_clear()
    with trace.record() as events:
        for _ in range(2):
            flash.FlashAttention(4, 64, 0.125, 2, kv_cache_layout=KVCacheLayout.LHBNC)
    steps = [e.name or e.kind for e in events if e.kind == "wait" or e.name == "flash_schedule"]
    assert steps == ["wait", "flash_schedule", "wait"]
