"""Gives vLLM's portable DeepSeek-V4, which is the XPU's, our attention layer.

Cause: its decoder layer names its attention class, and no registry stands between. Remove when a
platform can choose that class.
"""

from vllm.models.deepseek_v4.xpu import model

from vllm_ascend.attention.compressed.layer import CompressedAttention


def apply() -> None:
    model.DeepseekV4XPUAttention = CompressedAttention
