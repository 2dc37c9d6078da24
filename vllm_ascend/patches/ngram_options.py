"""Leaves `speculator_options` beside ngram to our refusal, which says what to do instead.

Cause: vLLM refuses them before any platform hook runs, and names no fix.
Remove when a platform can configure a built-in method.
"""

from vllm.v1.worker.gpu.spec_decode.ngram.config import NgramSpeculatorConfig


def apply() -> None:
    NgramSpeculatorConfig.supported_options |= {"speculator_options"}
