"""M-RoPE's positions, with each prompt's kept on the host.

vLLM keeps three rows of `max_model_len` for every request in memory that the device can address,
which here would be the card's own: 0.75 GiB at Qwen's defaults. Past a prompt's last image, a
position is the token's index plus an offset, so only a step before that point uploads any.
"""

from typing import Any

import torch
from torch import Tensor
from typing_extensions import override
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.mm.rope import RopeState

from vllm_ascend.kernels.runner.mrope_positions import offset_positions


class HostRopeState(RopeState):
    def __init__(self, stock: RopeState) -> None:
        super().__init__(stock.num_dims, stock.max_num_reqs, stock.max_num_tokens, 1, stock.device)
        self._prompts: dict[int, Tensor] = {}  # By slot, as far as the offset is not enough.
        self._pending: list[tuple[int, Tensor]] = []  # By their first row in this step.

    @override
    def init_prefill_positions(
        self, req_idx: int, model: Any, prefill_token_ids: list[int], mm_features: list, **_: Any
    ) -> None:
        self._prompts.pop(req_idx, None)
        self.prefill_delta.np[req_idx] = 0
        if mm_features:
            positions, offset = model.get_mrope_input_positions(prefill_token_ids, mm_features)
            unlike = (positions != torch.arange(positions.shape[1]) + offset).any(dim=0).nonzero()
            self.prefill_delta.np[req_idx] = offset
            self._prompts[req_idx] = positions[:, : unlike.max() + 1 if len(unlike) else 0]

    def begin_step(self, batch: InputBatch) -> None:
        for request in batch.is_prefilling_np.nonzero()[0]:
            if (prompt := self._prompts.get(batch.idx_mapping_np[request])) is not None:
                first = batch.num_computed_prefill_tokens_np[request]
                chunk = prompt[:, first : first + batch.num_scheduled_tokens[request]]
                self._pending += [(batch.query_start_loc_np[request], chunk)] * bool(chunk.numel())

    @override
    def prepare_positions(
        self,
        idx_mapping: Tensor,
        query_start_loc: Tensor,
        prefill_lens: Tensor,
        input_positions: Tensor,
    ) -> None:
        offsets = self.prefill_delta.gpu
        offset_positions(self.positions, input_positions, offsets, idx_mapping, query_start_loc)
        while self._pending:
            row, chunk = self._pending.pop()
            self.positions[:, row : row + chunk.shape[1]] = async_tensor_h2d(chunk, self.device)
