"""Runs the tests on a card if there is one, and on the software NPU otherwise."""

import os

import pytest

import vllm_ascend

os.environ.update(VLLM_HOST_IP="127.0.0.1", VLLM_NO_USAGE_STATS="1", GLOO_SOCKET_IFNAME="lo")
os.environ.setdefault("OMP_NUM_THREADS", "1")
if os.environ.get("VLLM_ASCEND_REQUIRE_CARD"):
    if vllm_ascend.software_chip() or not vllm_ascend.DRIVER_NODE.exists():
        pytest.exit("VLLM_ASCEND_REQUIRE_CARD is set, and no card is in use.", returncode=1)
elif not vllm_ascend.DRIVER_NODE.exists() and not os.path.exists("/dev/nvidiactl"):
    os.environ.setdefault("VLLM_ASCEND_SIM", "a2")

if vllm_ascend.register_platform():
    from vllm.plugins import load_general_plugins

    load_general_plugins()


def pytest_runtest_setup(item):
    if item.get_closest_marker("software_npu") and not vllm_ascend.software_chip():
        pytest.skip("needs the software NPU")


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    from tests.support.checkpoints import Checkpoints

    return Checkpoints(tmp_path_factory.mktemp("checkpoints"))


@pytest.fixture(autouse=True)
def deepseeks_own_model_type():
    """Reading Kimi's configuration renames transformers' class, and so every later checkpoint."""
    from transformers import DeepseekV3Config

    yield
    DeepseekV3Config.model_type = "deepseek_v3"
