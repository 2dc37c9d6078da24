"""Tells a draft's experts which rows are padding, so that those are sent nowhere."""

from abc import abstractmethod
from typing import Any

from torch import Tensor
from vllm.v1.worker.gpu.spec_decode.speculator import DraftModelSpeculator

from vllm_ascend.ops.moe.rows import padding_marked_by


class MarksPadding(DraftModelSpeculator):
    """A mixin. vLLM marks none of MTP's rows, and none of an idle rank's block."""

    @abstractmethod
    def _padding_rows(self, num_tokens: int) -> Tensor:
        """It must read only buffers that vLLM fills before each replay."""

    def _run_model(self, num_tokens: int, *args: Any, **kwargs: Any) -> Any:
        def marks() -> Tensor | None:
            # The draft gets the target's buffers once memory has been profiled.
            return self._padding_rows(num_tokens) if hasattr(self, "target_input_buffers") else None

        with padding_marked_by(marks):
            return super()._run_model(num_tokens, *args, **kwargs)  # type: ignore[misc]
