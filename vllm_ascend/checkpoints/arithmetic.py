"""Settings of config.json that change a model's arithmetic, and that vLLM's model would ignore."""

from collections.abc import Iterator

from vllm.config import ModelConfig


def causes(model: ModelConfig) -> Iterator[str]:
    """The settings that cannot be served as transformers serves them, in a sentence each."""
    yield from ()
