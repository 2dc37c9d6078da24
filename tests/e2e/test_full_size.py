"""The cases of tools/nightly/cases.toml."""

import pytest
import torch

import vllm_ascend
from tools.nightly import harness

CASES = harness.cases()


@pytest.mark.nightly
@pytest.mark.timeout(3 * 3600)
@pytest.mark.parametrize("name", CASES)
def test_speculation_keeps_accuracy_and_is_accepted(name, capsys):
    case = CASES[name]
    if case.needs_card and vllm_ascend.software_chip():
        pytest.skip("needs a card")
    if case.devices > torch.npu.device_count():
        pytest.skip(f"needs {case.devices} devices")
    plain, drafted = (harness.measure(case, speculate) for speculate in (False, True))
    with capsys.disabled():
        print(f"\n{name}: without speculation {plain}, with it {drafted}")
        print(f"Answers: {dict(harness.comparison(plain, drafted))}")
    assert not harness.shortfalls(case, plain, drafted)
