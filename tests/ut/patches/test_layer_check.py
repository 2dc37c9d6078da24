from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig


def test_a_quantization_config_sees_no_model():
    """A quantization config is still shown no norm and no model."""
    assert "quant_config" not in RMSNorm.__init__.__code__.co_varnames
    methods = (getattr(value, "__func__", value) for value in vars(QuantizationConfig).values())
    assert not [m for m in methods if hasattr(m, "__code__") and "model" in m.__code__.co_varnames]
