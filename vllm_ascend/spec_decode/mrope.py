"""Gives MTP its target's M-RoPE positions, where vLLM would give it the tokens' indices.

The two part at a prompt's first image. Drafts that were trained apart keep the indices, as
`speculators` and `dflash` train them.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor
from typing_extensions import override
from vllm.config import VllmConfig
from vllm.v1.worker.gpu.spec_decode.target_dependent_ar.speculator import (
    TargetDependentARSpeculator,
)

DraftOutput: TypeAlias = Tensor | tuple[Tensor, Tensor]


class FollowsMRope(TargetDependentARSpeculator):
    def __init__(self, vllm_config: VllmConfig, device: torch.device) -> None:
        super().__init__(vllm_config, device)
        self._target_positions: Tensor | None = None
        self._is_first_pass = False

    def follow(self, target_positions: Tensor) -> None:
        """Takes the buffer that the target reads, so that graphs see each step's."""
        self._target_positions = target_positions
        self._offsets = torch.zeros_like(self.input_buffers.positions)
        self.model.forward = functools.partial(self._forward, self.model.forward, target_positions)

    def _forward(
        self,
        forward: Callable[..., DraftOutput],
        target_positions: Tensor,
        *,
        positions: Tensor,
        **kwargs: Any,
    ) -> DraftOutput:
        num_tokens = len(positions)
        if self._is_first_pass:
            # This pass has the same rows as the target's.
            positions = target_positions[:, :num_tokens]
        else:
            # Drafts are text. The clamp is for rows of padding, and for unfinished prompts.
            positions = (positions + self._offsets[:num_tokens]).clamp_(min=0)
        return forward(positions=positions, **kwargs)

    @override
    def _prefill(self, num_reqs: int, *args: Any, **kwargs: Any) -> None:
        if self._target_positions is not None:
            last_rows = self.last_token_indices[:num_reqs]
            token_indices = self.input_buffers.positions[last_rows]
            mrope_positions = self._target_positions[0][last_rows]
            torch.sub(mrope_positions, token_indices, out=self._offsets[:num_reqs])
        self._is_first_pass = True
        super()._prefill(num_reqs, *args, **kwargs)
        self._is_first_pass = False
