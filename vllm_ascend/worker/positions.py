"""M-RoPE's positions, with each prompt's kept on the host.

vLLM keeps three rows of `max_model_len` for every request in memory that the device can address,
which here would be the card's own: 0.75 GiB at Qwen's defaults. Past a prompt's last image, a
position is the token's index plus an offset, so only a step before that point uploads any.
"""

import torch
from torch import Tensor
from typing_extensions import override
from vllm.multimodal.inputs import MultiModalFeatureSpec
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.mm.rope import RopeState

from vllm_ascend.kernels.runner.mrope_positions import offset_positions


class HostRopeState(RopeState):
    def __init__(self, stock: RopeState) -> None:
        super().__init__(
            num_dims=stock.num_dims,
            max_num_reqs=stock.max_num_reqs,
            max_num_tokens=stock.max_num_tokens,
            max_model_len=1,  # This leaves vLLM's own store of prompts all but empty.
            device=stock.device,
        )
        # Each slot's positions, up to the last one that the offset does not give.
        self._prompts: dict[int, Tensor] = {}
        # The positions that this step must upload, each with its first row in the batch.
        self._pending: list[tuple[int, Tensor]] = []

    @override
    def init_prefill_positions(
        self,
        req_idx: int,
        model: torch.nn.Module,
        prefill_token_ids: list[int],
        mm_features: list[MultiModalFeatureSpec],
        position_delta: int | None = None,
    ) -> None:
        """A decode server that gets no images is told the offset, as `position_delta`."""
        self._prompts.pop(req_idx, None)
        self.prefill_delta.np[req_idx] = position_delta or 0
        if not mm_features:
            return
        positions, offset = model.get_mrope_input_positions(prefill_token_ids, mm_features)
        self.prefill_delta.np[req_idx] = offset
        text_positions = torch.arange(positions.shape[1]) + offset
        irregular = (positions != text_positions).any(dim=0).nonzero()
        end = irregular.max() + 1 if len(irregular) else 0
        self._prompts[req_idx] = positions[:, :end]

    def begin_step(self, batch: InputBatch) -> None:
        for batch_idx in batch.is_prefilling_np.nonzero()[0]:
            positions = self._prompts.get(batch.idx_mapping_np[batch_idx])
            if positions is None:
                continue
            start = batch.num_computed_prefill_tokens_np[batch_idx]
            chunk = positions[:, start : start + batch.num_scheduled_tokens[batch_idx]]
            if chunk.numel():
                self._pending.append((batch.query_start_loc_np[batch_idx], chunk))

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
