"""W4A16: experts with int4 weights, scaled in groups of inputs, and float inputs.

compressed-tensors packs eight input channels into an int32, the first one lowest, and adds 8 to
each. The grouped product reads eight output channels from an int32, in two's complement.
"""

from typing import Any

import torch
import torch_npu
from torch import Tensor
from typing_extensions import override
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.utils.math_utils import cdiv
from vllm.utils.mem_constants import MiB_bytes

from vllm_ascend.checkpoints.schemes import Scheme
from vllm_ascend.ops.activation import activate
from vllm_ascend.ops.moe.experts import GROUPING
from vllm_ascend.quantization.experts import Parameters, QuantisedMoEMethod
from vllm_ascend.quantization.nibbles import LOW_HALVES, SIGN_BITS, moved_down, moved_up

VALUES_IN_A_WORD = 8


class W4A16MoEMethod(QuantisedMoEMethod):
    def __init__(self, moe: FusedMoEConfig, scheme: Scheme) -> None:
        super().__init__(moe, scheme)
        (self.group_size,) = scheme.group_sizes

    @override
    def create_weights(
        self,
        layer: RoutedExperts,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Any,
    ) -> None:
        width, group_size = intermediate_size_per_partition, self.group_size
        self.check_widths(f"W4A16 in groups of {group_size}", hidden_size, width, group_size)
        parameters: Parameters = {
            "w13_weight_packed": ((2 * width, hidden_size // VALUES_IN_A_WORD), torch.int32),
            "w13_weight_scale": ((2 * width, hidden_size // group_size), params_dtype),
            "w2_weight_packed": ((hidden_size, width // VALUES_IN_A_WORD), torch.int32),
            "w2_weight_scale": ((hidden_size, width // group_size), params_dtype),
        }
        self.add_parameters(layer, num_experts, parameters, extra_weight_attrs["weight_loader"])

    @override
    def process_weights_after_loading(self, layer: RoutedExperts) -> None:
        super().process_weights_after_loading(layer)
        convert(layer.w13_weight_packed, layer.w13_weight_scale)
        convert(layer.w2_weight_packed, layer.w2_weight_scale)

    @staticmethod
    def compute(
        layer: RoutedExperts, rows: Tensor, scales: Tensor, group_list: Tensor, dtype: torch.dtype
    ) -> Tensor:
        rows = _grouped_matmul(rows, layer.w13_weight_packed, layer.w13_weight_scale, group_list)
        rows = activate(layer, rows, group_list)
        return _grouped_matmul(rows, layer.w2_weight_packed, layer.w2_weight_scale, group_list)

    @override
    def workspace_bytes(self, layer: RoutedExperts) -> int:
        weights = layer.w13_weight_packed, layer.w2_weight_packed
        return max(_workspace_bytes(weight, layer.params_dtype) for weight in weights)


def convert(weight: Tensor, scale: Tensor) -> None:
    """Changes a saved weight into (E, K, N / 8), in its own memory, and its scale to (E, G, N).

    This is the form that the official plugin passes. For Kimi's shapes CANN also has a decode
    kernel that takes the saved form (a16w4_msd in grouped_matmul_tiling.cpp), but with that form a
    larger batch expands all of a rank's experts. Only a card can show which is faster.
    """
    num_experts, _, num_words = weight.shape
    saved = weight.data
    weight.data = saved.view(num_experts, num_words * VALUES_IN_A_WORD, -1)
    if not weight.is_meta:
        for before, after in zip(saved.chunk(8), weight.data.chunk(8), strict=True):
            after.copy_(_transposed(before))
    scale.data = scale.data.mT.contiguous()


def _transposed(words: Tensor) -> Tensor:
    """Transposes each two by two block of values, and then the bytes. Nothing is unpacked."""
    even_outputs, odd_outputs = words[:, 0::2] ^ SIGN_BITS, words[:, 1::2] ^ SIGN_BITS
    even_inputs = (even_outputs & LOW_HALVES) | moved_up(odd_outputs)
    odd_inputs = moved_down(even_outputs) | (odd_outputs & ~LOW_HALVES)
    pairs = [inputs.view(torch.int8).mT for inputs in (even_inputs, odd_inputs)]
    return torch.stack(pairs, dim=2).flatten(1, 2).view(torch.int32)


def _grouped_matmul(rows: Tensor, weight: Tensor, scale: Tensor, group_list: Tensor) -> Tensor:
    # CheckGroupedMatmulAntiQuant lets stacked int4 weights go without `antiquant_offset`. Zeros
    # there would take a ninth more memory.
    return torch_npu.npu_grouped_matmul(
        [rows], [weight], antiquant_scale=[scale], group_list=group_list, **GROUPING
    )[0]


def _workspace_bytes(weight: Tensor, dtype: torch.dtype) -> int:
    """The operator expands weights to 16 bits: every expert's, or two if they are large enough.

    This is DivideUbAndSetWorkspaceAntiquant in grouped_matmul_tiling.cpp, for 24 cube cores and
    few rows. More rows never take more.
    """
    num_experts, input_size, num_words = weight.shape
    output_size = num_words * VALUES_IN_A_WORD
    min_blocks = 5 if dtype == torch.bfloat16 else 9
    fills_the_cores = cdiv(output_size, 256) >= min_blocks
    is_deep = input_size * 256 * 24 >= 5 * MiB_bytes
    num_expanded = 2 if fills_the_cores and is_deep else num_experts
    return 16 * MiB_bytes + num_expanded * input_size * output_size * dtype.itemsize
