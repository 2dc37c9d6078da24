from types import SimpleNamespace

from vllm_ascend.patches import mxfp4_method


def test_mxfp4_method():
    """vLLM's hook still renames the method, whatever the platform."""
    settings = {"quant_method": "compressed-tensors", "format": "mxfp4-pack-quantized"}
    config = SimpleNamespace(quantization_config=settings)
    mxfp4_method.upstream(
        SimpleNamespace(hf_config=config, hf_text_config=None, model_arch_config=None)
    )
    assert settings["quant_method"] == "mxfp4"
