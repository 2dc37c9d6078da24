"""Leaves Kimi-K3's MXFP4 release to compressed-tensors' method, which converts it as it loads.

Cause: vLLM renames that release's method to "mxfp4" on every platform, to reach its GPU kernels.
Remove when it asks the platform first.
"""

from vllm.model_executor.models.config import KimiK3ForConditionalGenerationConfig as Hooks

upstream = Hooks.verify_and_update_model_config


def apply() -> None:
    Hooks.verify_and_update_model_config = staticmethod(lambda model_config: None)
