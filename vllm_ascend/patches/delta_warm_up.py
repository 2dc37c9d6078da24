"""Skips the warm-up of vLLM's own gated delta kernels, which our layer never launches.

Cause: vLLM finds the layers by their attributes, and compiles and runs its kernels whatever class
they have. Remove when the layer warms up its own kernels.
"""

from vllm.model_executor.warmup import kernel_warmup

upstream = kernel_warmup.qwen_triton_warmup


def apply() -> None:
    kernel_warmup.qwen_triton_warmup = lambda runner, model_config: None
