import os
import subprocess
import sys

import pytest

import vllm_ascend
from vllm_ascend.device import runtime
from vllm_ascend.device.chips import CHIPS, chip_of


def python(code, **env):
    clean = {name: value for name, value in os.environ.items() if name != "VLLM_ASCEND_SIM"}
    return subprocess.run(
        [sys.executable, "-c", code], env=clean | env, capture_output=True, text=True
    )


def test_the_plugin_is_inactive_without_a_card_or_a_request(monkeypatch, tmp_path):
    monkeypatch.delenv("VLLM_ASCEND_SIM", raising=False)
    monkeypatch.setattr(vllm_ascend, "DRIVER_NODE", tmp_path / "davinci_manager")
    assert vllm_ascend.register_platform() is None
    monkeypatch.setenv("VLLM_ASCEND_SIM", " A3 ")
    assert vllm_ascend.register_platform() and vllm_ascend.software_chip() == "a3"


@pytest.mark.software_npu
def test_a_card_with_a_broken_cann_is_an_error_not_the_software_npu(tmp_path):
    (tmp_path / "torch_npu.py").write_text("raise ImportError('libhccl.so: cannot open')")
    result = python(
        "import pathlib, vllm_ascend\n"
        f"vllm_ascend.DRIVER_NODE = pathlib.Path({str(tmp_path)!r})\n"
        "from vllm.platforms import current_platform",
        PYTHONPATH=str(tmp_path),
    )
    assert result.returncode
    assert "torch_npu does not load: libhccl.so" in result.stderr and "set_env.sh" in result.stderr


@pytest.mark.software_npu
def test_an_unknown_software_chip():
    from vllm_ascend import sim

    with pytest.raises(ValueError, match="VLLM_ASCEND_SIM='1' is not a chip. Set it to a2 or a3"):
        sim.install("1")


def test_chips():
    assert chip_of("Ascend910B4-1") is CHIPS["a2"] and chip_of("Ascend910_9362") is CHIPS["a3"]
    for other in ("Ascend310P3", "Ascend910B", "Ascend950PR"):
        with pytest.raises(RuntimeError, match=other):
            chip_of(other)


def test_the_drivers_version(tmp_path, monkeypatch):
    monkeypatch.delenv("VLLM_ASCEND_DRIVER_VERSION", raising=False)
    file = tmp_path / "version.info"
    assert runtime.driver_version(file) is None
    file.write_text("Version=24.1.rc3\nascendhal_version=7.35.23\n")
    assert runtime.driver_version(file) == "24.1.rc3"
    monkeypatch.setenv("VLLM_ASCEND_DRIVER_VERSION", "25.5.1")
    assert runtime.driver_version(file) == "25.5.1"
