"""W4A8: experts with int4 weights, scaled by channel, and int8 inputs.

ModelSlim packs two output channels into a byte, the even one low, in two's complement. Once a
matrix is transposed, that is the order which the grouped product reads.
"""

from typing import Any

import torch
import torch_npu
from torch import Tensor
from typing_extensions import override
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.utils import refill_derived
from vllm.utils.mem_constants import MiB_bytes

from vllm_ascend.ops.activation import has_plain_swiglu
from vllm_ascend.ops.moe.experts import GROUPING
from vllm_ascend.quantization.experts import Parameters, QuantisedMoEMethod, activate_and_quantise
from vllm_ascend.quantization.nibbles import high_times_16, low_plus_8
from vllm_ascend.quantization.operators import lay_out

# These are from A8W4Tiling, in ops-transformer's grouped_matmul_tiling.cpp.
INPUT_UNIT = 64
MAX_INPUT_SIZE = 18_432
WORKSPACE_BYTES = 112 * MiB_bytes  # With 24 cube cores, whatever the shapes.


class W4A8MoEMethod(QuantisedMoEMethod):
    takes_int8_rows = True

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
        width = intermediate_size_per_partition
        self.check_widths("W4A8", hidden_size, width, INPUT_UNIT)
        if max(hidden_size, width) > MAX_INPUT_SIZE:
            raise ValueError(
                f"The model's experts are {hidden_size} by {width} on a rank, and W4A8 on Ascend "
                f"takes at most {MAX_INPUT_SIZE}. Use a W8A8 checkpoint, or an unquantised one."
            )
        parameters: Parameters = {
            "w13_weight": ((width, hidden_size), torch.int8),
            "w13_weight_scale": ((2 * width, 1), torch.float32),
            "w2_weight": ((hidden_size // 2, width), torch.int8),
            "w2_weight_scale": ((hidden_size, 1), torch.float32),
        }
        self.add_parameters(layer, num_experts, parameters, extra_weight_attrs["weight_loader"])

    @override
    def process_weights_after_loading(self, layer: RoutedExperts) -> None:
        super().process_weights_after_loading(layer)
        for name in ("w13", "w2"):
            weight, scale = getattr(layer, f"{name}_weight"), getattr(layer, f"{name}_weight_scale")
            refill_derived(layer, f"{name}_correction", convert(weight, scale))

    @staticmethod
    def compute(
        layer: RoutedExperts, rows: Tensor, scales: Tensor, group_list: Tensor, dtype: torch.dtype
    ) -> Tensor:
        gate_up = _grouped_matmul(layer, "w13", rows, scales, group_list, dtype)
        # Rows are a step's largest tensors, so each goes as soon as it is spent. The caller still
        # holds the first ones, which the operator has overwritten.
        rows.data = rows.new_empty(0)
        rows, scales = activate_and_quantise(layer, gate_up, group_list)
        del gate_up
        return _grouped_matmul(layer, "w2", rows, scales, group_list, dtype)

    @override
    def expert_width(self, layer: RoutedExperts) -> int:
        hidden_size, intermediate_size = layer.hidden_size, layer.intermediate_size_per_partition
        # Two int8 values take the room of one.
        first_product = hidden_size // 2 + 2 * intermediate_size
        activation = 2 * intermediate_size + intermediate_size // 2
        if not has_plain_swiglu(layer):
            activation += intermediate_size
        second_product = intermediate_size // 2 + hidden_size
        return max(first_product, activation, second_product)

    @override
    def workspace_bytes(self, layer: RoutedExperts) -> int:
        return WORKSPACE_BYTES


def convert(weight: Tensor, scale: Tensor) -> Tensor:
    """Changes a saved weight and its scale into the operator's forms, and returns its `bias`.

    The operator takes 8 from every input, to split it into two int4 halves, and needs to be told
    what that costs each channel. The checkpoint's `scale_bias` says so too, but only for up to 16
    ranks.
    """
    scales = scale.data.squeeze(-1)
    correction = 8 * _channel_sums(weight.data) * scales
    lay_out(weight)
    # It takes fp32's bits in an int64, and reads the middle axis as a number of groups.
    scale.data = scales.view(torch.int32).long().unsqueeze(1)
    return correction


def _channel_sums(weight: Tensor) -> Tensor:
    """The sum of each output channel's int4 values, as (E, N)."""
    sums = []
    for pairs in weight.flatten(0, 1).chunk(8):  # A sum first widens all that it adds.
        low = low_plus_8(pairs).sum(dim=1, dtype=torch.int32) - 8 * pairs.shape[1]
        high = high_times_16(pairs).sum(dim=1, dtype=torch.int32) // 16
        sums.append(torch.stack([low, high], dim=1))
    return torch.cat(sums).view(len(weight), -1)


def _grouped_matmul(
    layer: RoutedExperts,
    name: str,
    rows: Tensor,
    row_scales: Tensor,
    group_list: Tensor,
    dtype: torch.dtype,
) -> Tensor:
    """The operator overwrites `rows`."""
    return torch_npu.npu_grouped_matmul(
        [rows],
        [getattr(layer, f"{name}_weight").view(torch.int32)],  # torch_npu's way to say int4.
        bias=[getattr(layer, f"{name}_correction")],
        scale=[getattr(layer, f"{name}_weight_scale")],
        per_token_scale=[row_scales],
        group_list=group_list,
        output_dtype=dtype,
        **GROUPING,
    )[0]
