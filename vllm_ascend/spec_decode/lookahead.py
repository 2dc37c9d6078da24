"""The tokens that follow a prompt which a prefill server has cut short.

MTP's module `i` caches, at each position, the token that is `i + 1` further on. Past a prompt's end
vLLM takes its own drafts for those, and the decode server would never rewrite them.
"""

from typing import Any

import torch
from torch import Tensor
from typing_extensions import override
from vllm.config import VllmConfig
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.core.sched.output import NewRequestData
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.spec_decode.multi_module_mtp.speculator import MultiModuleMTPSpeculator

from vllm_ascend.spec_decode.cut_prompts import CutPromptParams


class ReadsCutTokens(MultiModuleMTPSpeculator):
    """Treats such a prompt's last chunk as any earlier one."""

    def __init__(self, vllm_config: VllmConfig, device: torch.device) -> None:
        super().__init__(vllm_config, device)
        self._cut_tokens: dict[int, list[int]] = {}  # By slot.

    @override
    def add_request(self, req_index: int, new_req_data: NewRequestData) -> None:
        super().add_request(req_index, new_req_data)
        self._cut_tokens.pop(req_index, None)
        params = new_req_data.sampling_params
        if isinstance(params, CutPromptParams) and params.cut_token_ids:
            self._cut_tokens[req_index] = params.cut_token_ids

    @override
    def _prepare_inputs(
        self,
        target_hidden_states: Tensor,
        input_batch: InputBatch,
        num_tokens: int,
        max_query_len: int,
        num_sampled: Tensor,
        num_rejected: Tensor,
        last_sampled: Tensor,
        next_prefill_tokens: Tensor,
        *args: Any,
    ) -> None:
        if ending := self._cut_prompts_that_end_in(input_batch):
            tokens = [[row, slot, *self._cut_tokens.pop(slot)] for row, slot in ending]
            table = async_tensor_h2d(torch.tensor(tokens), self.device).T
            num_sampled = num_sampled.index_fill(0, table[0], 0)
            next_prefill_tokens = next_prefill_tokens.clone()  # It is the runner's.
            next_prefill_tokens[:, table[1]] = table[2:].to(next_prefill_tokens.dtype)
        super()._prepare_inputs(
            target_hidden_states,
            input_batch,
            num_tokens,
            max_query_len,
            num_sampled,
            num_rejected,
            last_sampled,
            next_prefill_tokens,
            *args,
        )

    def _cut_prompts_that_end_in(self, batch: InputBatch) -> list[tuple[int, int]]:
        """Each one's index in the batch, and its slot."""
        if not self._cut_tokens:
            return []
        computed = batch.num_computed_prefill_tokens_np + batch.num_scheduled_tokens
        (rows,) = (batch.is_prefilling_np & (computed >= batch.prefill_len_np)).nonzero()
        slots = batch.idx_mapping_np[rows]
        pairs = zip(rows.tolist(), slots.tolist(), strict=True)
        return [(row, slot) for row, slot in pairs if slot in self._cut_tokens]
