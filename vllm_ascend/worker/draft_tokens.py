"""The draft tokens of each request slot, written in few launches and on the AI cores."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.worker.gpu.states import RequestState

SCATTER_LAUNCHES = 3  # The slots' upload, the rows' fill and the copy.


class DraftTokens(Tensor):
    """vLLM's runner assigns a step's drafts by index, inline, so only the tensor can step in."""

    # As for a Parameter, operators see and return plain tensors.
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __setitem__(self, slots: Any, tokens: Any) -> None:
        # For over 100 rows of int64, index_put_ runs on the AI CPU (aclnn_index_put_impl.cpp).
        # index_copy_ stays on the AI cores (scatter_update.cpp).
        self.index_copy_(0, slots, tokens)

    def fill_rows(self, slots: list[int], token: int) -> None:
        num_drafts = self.shape[1]
        if num_drafts == 0:
            return
        if len(slots) <= SCATTER_LAUNCHES:
            for slot in slots:
                self[slot].fill_(token)
        else:
            on_device = async_tensor_h2d(slots, self.device, torch.int64)
            self[on_device] = self.new_full((len(slots), num_drafts), token)


@contextmanager
def without_clearing_drafts(req_states: RequestState) -> Iterator[None]:
    """`add_request` clears a slot with a launch of its own, unless it sees no speculation."""
    num_speculative_steps = req_states.num_speculative_steps
    req_states.num_speculative_steps = 0
    try:
        yield
    finally:
        req_states.num_speculative_steps = num_speculative_steps
