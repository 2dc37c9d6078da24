"""Upstream's faults in loading. tests/e2e/test_tensors.py shows the patches at work."""

import pytest
import torch
from vllm.config import LoadConfig
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.model_loader import DefaultModelLoader

from vllm_ascend.checkpoints.flow import Flow
from vllm_ascend.patches import damaged_header


def test_tensor_check():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2))
    check = DefaultModelLoader(LoadConfig()).track_weights_loading
    with pytest.raises(ValueError, match="not initialized"):
        check(model, set())
    model[0].quant_method = UnquantizedLinearMethod()  # As every linear layer of vLLM's has.
    check(model, set())


@pytest.mark.parametrize("inference", [False, True])
def test_a_permuted_tensor_is_followed(inference):
    with torch.inference_mode(inference), Flow() as flow:
        saved, weight = torch.ones(4, 2), torch.empty(4, 2)
        flow.contents(saved).sources.add("wq")
        weight.copy_(saved.view(2, 2, 2).transpose(0, 1).reshape(4, 2))
    assert flow.contents(weight).sources == {"wq"}


def test_damaged_header(tmp_path):
    (path := tmp_path / "model.safetensors").write_text("\x10\0\0\0\0\0\0\0{")
    with pytest.raises(ValueError) as error:
        damaged_header.read_header(path)
    assert path.name not in str(error.value)
