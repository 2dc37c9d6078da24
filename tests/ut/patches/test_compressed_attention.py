import inspect

from vllm.models.deepseek_v4.xpu import model


def test_compressed_attention():
    assert "self.attn = DeepseekV4XPUAttention(" in inspect.getsource(model.DeepseekV4DecoderLayer)
