import inspect

from vllm.models.deepseek_v4.xpu import model


def test_vllm_still_names_its_attention_class():
    """Once a platform can choose it, models/deepseek_v4.py need no longer replace it."""
    assert "self.attn = DeepseekV4XPUAttention(" in inspect.getsource(model.DeepseekV4DecoderLayer)
