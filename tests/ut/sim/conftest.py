import pytest

import vllm_ascend


@pytest.fixture(autouse=True)
def on_the_software_npu():
    if not vllm_ascend.software_chip():
        pytest.skip("these tests break rules, which would hang or corrupt a card")
