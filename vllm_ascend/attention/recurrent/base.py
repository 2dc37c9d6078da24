"""What the gated delta layer and KDA share: their limits, and how they find a step's states."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.gdn.base import GatedDeltaNetAttention
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

from vllm_ascend.attention.kind import AscendLayer
from vllm_ascend.attention.recurrent.backend import LONG, RecurrentBackend, RecurrentMetadata
from vllm_ascend.attention.recurrent.kernels.convolution import TAPS
from vllm_ascend.attention.recurrent.kernels.steps import fill_steps, new_steps

HEAD_SIZES = (16, 32, 64, 128)


def lay_out_taps(weight: Tensor) -> None:
    """Gives an unloaded convolution's weight strides that put each tap's channels side by side."""
    weight.data = weight.new_empty(weight.shape[::-1]).permute(2, 1, 0)


class RecurrentLayer(AscendLayer, GatedDeltaNetAttention):
    head_k_dim: int
    head_v_dim: int
    conv_kernel_size: int
    max_num_seqs: int

    def features(self) -> Iterator[str]:
        if self.head_k_dim != self.head_v_dim or self.head_k_dim not in HEAD_SIZES:
            yield f"delta heads of {self.head_k_dim} by {self.head_v_dim}"
        if self.conv_kernel_size != TAPS:
            yield f"a convolution of width {self.conv_kernel_size}"
        if is_conv_state_dim_first():
            yield "VLLM_SSM_CONV_STATE_LAYOUT=DS"

    @override
    def get_attn_backend(self) -> type[RecurrentBackend]:
        return RecurrentBackend

    def _step(self, rows: Tensor) -> tuple[RecurrentMetadata, list[Tensor]]:
        """The metadata, and the caches of the convolution's inputs and of the states."""
        metadata_by_layer: Any = get_forward_context().attn_metadata
        if metadata_by_layer is None:
            return self._dummy_step(rows)
        return metadata_by_layer[self.prefix], list(self.kv_cache)

    def _dummy_step(self, inputs: Tensor) -> tuple[RecurrentMetadata, list[Tensor]]:
        """While memory is profiled there is no cache. Many long prefills take the most."""
        rows = len(inputs)
        num_reqs = min(max(rows // LONG, 1), self.max_num_seqs)
        long_starts = tuple(index * rows // num_reqs for index in range(num_reqs + 1))
        starts = torch.tensor(long_starts, dtype=torch.int32).to(inputs.device)
        steps = new_steps(num_reqs, inputs.device)
        zeros = starts.new_zeros(num_reqs, 1)
        fill_steps(
            steps,
            starts,
            seq_lens=zeros,
            cu_num_logits=starts,
            num_accepted_tokens=zeros,
            num_state_slots=1,
            block_size=1,
            max_num_blocks=1,
        )
        metadata = RecurrentMetadata(
            steps,
            block_table=zeros,
            max_query_len=rows,
            long_requests=slice(0, num_reqs),
            long_starts=long_starts,
        )
        pages = zip(self.get_state_shape(), self.get_state_dtype(), strict=True)
        null_block = [inputs.new_zeros(1, *shape, dtype=dtype) for shape, dtype in pages]
        return metadata, null_block
