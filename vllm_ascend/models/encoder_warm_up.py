"""Warms a vision tower up on every rank, when the ranks share out the pictures."""

from typing import Any

from torch import nn
from typing_extensions import override
from vllm.model_executor.models.interfaces import SupportsMultiModal


class WarmsEncoder(nn.Module, SupportsMultiModal):
    """A mixin that goes before vLLM's model."""

    use_data_parallel: bool
    _is_encoder_warm = False

    def encode_one_token(self) -> None:
        raise NotImplementedError

    @override
    def embed_multimodal(self, **inputs: object) -> Any:
        """The first call is the profile run's, whose one picture would warm up only one rank."""
        if self.use_data_parallel and not self._is_encoder_warm:
            self.encode_one_token()
            self._is_encoder_warm = True
        return super().embed_multimodal(**inputs)  # type: ignore[safe-super]
