"""Gives MTP its target's M-RoPE positions, where vLLM would give it the tokens' indices.

The two part at a prompt's first image. Drafts that were trained apart keep the indices, as
`speculators` and `dflash` train them.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override
from vllm.v1.worker.gpu.spec_decode.target_dependent_ar.speculator import (
    TargetDependentARSpeculator,
)


class FollowsMRope(TargetDependentARSpeculator):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._target_positions: Tensor | None = None
        self._is_first_pass = False

    def follow(self, target_positions: Tensor) -> None:
        """Takes the buffer that the target reads, so that graphs see each step's."""
        self._target_positions = target_positions
        self._offsets = torch.zeros_like(self.input_buffers.positions)
        self.model.forward = functools.partial(self._forward, self.model.forward, target_positions)

    def _forward(
        self, forward: Callable, targets: Tensor, *, positions: Tensor, **inputs: Any
    ) -> Any:
        rows = len(positions)
        if self._is_first_pass:  # It has the target's rows.
            return forward(positions=targets[:, :rows], **inputs)
        # Drafts are text. The clamp is for rows of padding, and for prompts that are not through.
        return forward(positions=(positions + self._offsets[:rows]).clamp_(min=0), **inputs)

    @override
    def _prefill(self, num_reqs: int, *args: Any, **kwargs: Any) -> None:
        if self._target_positions is not None:
            last = self.last_token_indices[:num_reqs]
            indices = self.input_buffers.positions[last]
            torch.sub(self._target_positions[0][last], indices, out=self._offsets[:num_reqs])
        self._is_first_pass = True
        super()._prefill(num_reqs, *args, **kwargs)
        self._is_first_pass = False
