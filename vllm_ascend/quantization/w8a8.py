"""W8A8: linear layers and experts with int8 weights and int8 inputs."""

from collections.abc import Callable
from typing import Any

import torch
import torch_npu
from torch import Tensor
from typing_extensions import override
from vllm.distributed import tensor_model_parallel_all_reduce
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fusion.quant_activation import (
    QuantizedActivation,
    as_quantized_activation,
)
from vllm.model_executor.layers.linear import (
    LinearBase,
    LinearMethodBase,
    RowParallelLinear,
    register_weight_loader_v2_supported_method,
)
from vllm.model_executor.parameter import (
    ChannelQuantScaleParameter,
    ModelWeightParameter,
    PerTensorScaleParameter,
)
from vllm.model_executor.utils import refill_derived

from vllm_ascend.checkpoints.schemes import Scheme
from vllm_ascend.ops.activation import has_plain_swiglu
from vllm_ascend.ops.moe.experts import GROUPING
from vllm_ascend.quantization.experts import Parameters, QuantisedMoEMethod, activate_and_quantise
from vllm_ascend.quantization.operators import (
    Quantizer,
    StaticQuantizer,
    fills_tiles,
    lay_out,
    static_scales,
)

# What ModelSlim and compressed-tensors call the zero point of a static input.
OFFSET_NAMES = ("input_offset", "input_zero_point")
WIDEST_FUSED = 10240  # From op-plugin's page for npu_grouped_matmul_swiglu_quant_v2.


@register_weight_loader_v2_supported_method
class Int8LinearMethod(LinearMethodBase):
    """Its inputs are scaled by row, or by a calibrated constant if the scheme is static."""

    def __init__(self, scheme: Scheme) -> None:
        self.is_static = scheme.is_static
        self.offset_name = next((name for name in OFFSET_NAMES if name in scheme.tensors), None)
        # ModelSlim folds a static input's scale into `deq_scale`, and its offset into `quant_bias`.
        self.is_folded = "deq_scale" in scheme.tensors
        self.by_channel = "channel" in scheme.strategies
        self.quantizer = StaticQuantizer() if scheme.is_static else Quantizer()

    @override
    def create_weights(
        self,
        layer: LinearBase,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Any,
    ) -> None:
        def add(
            name: str,
            parameter_class: Callable[..., torch.nn.Parameter],
            shape: tuple[int, ...],
            dtype: torch.dtype = torch.float32,
            **dims: int,
        ) -> None:
            parameter = parameter_class(
                data=torch.empty(shape, dtype=dtype),
                weight_loader=extra_weight_attrs["weight_loader"],
                **dims,
            )
            parameter.dummy_weight_value = 1  # The shards' random scales would not agree.
            layer.register_parameter(name, parameter)

        num_channels = sum(output_partition_sizes)
        num_shards = len(output_partition_sizes)
        weight_shape = num_channels, input_size_per_partition
        add("weight", ModelWeightParameter, weight_shape, torch.int8, output_dim=0, input_dim=1)
        if self.is_folded:
            add("deq_scale", ChannelQuantScaleParameter, (num_channels,), output_dim=0)
            add(
                "quant_bias", ChannelQuantScaleParameter, (num_channels,), torch.int32, output_dim=0
            )
        elif self.by_channel:
            add("weight_scale", ChannelQuantScaleParameter, (num_channels, 1), output_dim=0)
        else:
            add("weight_scale", PerTensorScaleParameter, (num_shards,))
        if self.is_static:
            add("input_scale", PerTensorScaleParameter, (num_shards,))
        if self.offset_name is not None:
            add(self.offset_name, PerTensorScaleParameter, (num_shards,))

    @override
    def process_weights_after_loading(self, layer: LinearBase) -> None:
        scales = (layer.deq_scale if self.is_folded else layer.weight_scale).data.flatten()
        if not self.by_channel:
            shards = zip(scales, layer.output_partition_sizes, strict=True)
            scales = torch.cat([scale.expand(num_channels) for scale, num_channels in shards])
        if isinstance(self.quantizer, StaticQuantizer):
            input_scale, input_offset = self._input_range(layer)
            self.quantizer.set(input_scale, input_offset, layer.weight.shape[1], layer.params_dtype)
            if not self.is_folded:
                scales = scales * input_scale
            refill_derived(layer, "int_bias", self._int_bias(layer, scales, input_offset.int()))
            scales = static_scales(scales, layer.params_dtype)
        refill_derived(layer, "scales", scales)
        lay_out(layer.weight)

    def _input_range(self, layer: LinearBase) -> tuple[Tensor, Tensor]:
        scales = layer.input_scale.data
        if self.offset_name is None:
            offsets = torch.zeros_like(scales)
        else:
            offsets = getattr(layer, self.offset_name).data.round()
        ranges = [] if scales.is_meta else torch.stack([scales, offsets], dim=1).tolist()
        if len(set(map(repr, ranges))) > 1:
            raise ValueError(
                f"The parts of {layer.prefix} read one input, but give it the scales and offsets "
                f"{ranges}. Calibrate them together, or quantise them dynamically."
            )
        return scales[:1], offsets[:1]

    def _int_bias(self, layer: LinearBase, scales: Tensor, input_offset: Tensor) -> Tensor:
        """The bias in steps of `scales`, less what the input's offset adds to each product.

        Each rank removes its own share of that. Taking ModelSlim's whole correction on one rank
        would leave large partial sums to cancel in 16 bits.
        """
        # The weight is summed in parts, since a sum first widens all that it adds.
        sums = [rows.sum(dim=1, dtype=torch.int32) for rows in layer.weight.data.chunk(8)]
        own_share = torch.cat(sums) * input_offset
        is_split = isinstance(layer, RowParallelLinear) and layer.tp_size > 1
        bias = 0 if layer.bias is None else (layer.bias.data / scales).round().int()
        steps = 0 if layer.skip_bias_add else bias
        if self.is_folded:
            all_shares = own_share
            if is_split and not own_share.is_meta:
                all_shares = tensor_model_parallel_all_reduce(own_share.clone())
            steps = steps - bias + layer.quant_bias.data + all_shares
        if is_split and layer.tp_rank > 0:
            return -own_share
        return steps - own_share

    @override
    def apply(
        self, layer: LinearBase, x: Tensor | QuantizedActivation, bias: Tensor | None = None
    ) -> Tensor:
        rows = as_quantized_activation(x, self.quantizer.key)  # fusion.py may have quantised it.
        if rows is None:
            assert isinstance(x, Tensor)
            rows = self.quantizer(x.reshape(-1, x.shape[-1]))
        output = torch_npu.npu_quant_matmul(
            rows.data,
            layer.weight,
            layer.scales,
            pertoken_scale=None if self.is_static else rows.scale,
            bias=layer.int_bias if self.is_static else bias,
            output_dtype=rows.orig_dtype,
        )
        if isinstance(x, QuantizedActivation) or x.ndim == 2:
            return output
        return output.view(*x.shape[:-1], -1)


def fuses_swiglu(w13_weight: Tensor, is_plain_swiglu: bool) -> bool:
    """Whether one operator does the experts' first product, SwiGLU and the next quantisation."""
    return is_plain_swiglu and fills_tiles(w13_weight) and w13_weight.shape[-1] <= WIDEST_FUSED


def scale_dtype(dtype: torch.dtype, fused: bool) -> torch.dtype:
    """A grouped product gives bf16 only from bf16 scales."""
    return dtype if dtype == torch.bfloat16 and not fused else torch.float32


def _grouped_matmul(
    rows: Tensor,
    row_scales: Tensor,
    weight: Tensor,
    weight_scales: Tensor,
    group_list: Tensor,
    dtype: torch.dtype,
) -> Tensor:
    """The weight is (E, K, N), and its scales are (E, N)."""
    return torch_npu.npu_grouped_matmul(
        [rows],
        [weight],
        group_list=group_list,
        scale=[weight_scales],
        per_token_scale=[row_scales],
        output_dtype=dtype,
        **GROUPING,
    )[0]


class Int8MoEMethod(QuantisedMoEMethod):
    """Its inputs are always scaled by row."""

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
        by_channel = self.strategy == "channel"
        gate_up_size = 2 * intermediate_size_per_partition
        parameters: Parameters = {
            "w13_weight": ((gate_up_size, hidden_size), torch.int8),
            "w13_weight_scale": ((gate_up_size, 1) if by_channel else (2,), torch.float32),
            "w2_weight": ((hidden_size, intermediate_size_per_partition), torch.int8),
            "w2_weight_scale": ((hidden_size, 1) if by_channel else (), torch.float32),
        }
        self.add_parameters(layer, num_experts, parameters, extra_weight_attrs["weight_loader"])

    @override
    def process_weights_after_loading(self, layer: RoutedExperts) -> None:
        super().process_weights_after_loading(layer)
        for name in ("w13", "w2"):
            weight = getattr(layer, f"{name}_weight")
            lay_out(weight)
            # The operator wants a scale for each channel, even if the checkpoint has fewer.
            saved = getattr(layer, f"{name}_weight_scale").data.view(len(weight), -1, 1)
            scales = saved.expand(-1, -1, weight.shape[-1] // saved.shape[1]).flatten(1)
            fused = name == "w13" and fuses_swiglu(weight, has_plain_swiglu(layer))
            dtype = scale_dtype(layer.params_dtype, fused)
            refill_derived(layer, f"{name}_scales", scales.to(dtype).contiguous())

    @staticmethod
    def compute(
        layer: RoutedExperts, rows: Tensor, scales: Tensor, group_list: Tensor, dtype: torch.dtype
    ) -> Tensor:
        w13 = layer.w13_weight
        if fuses_swiglu(w13, has_plain_swiglu(layer)):
            rows, scales = torch_npu.npu_grouped_matmul_swiglu_quant_v2(
                rows, [w13], [layer.w13_scales], scales, group_list, group_list_type=1
            )
        else:
            gate_up = _grouped_matmul(rows, scales, w13, layer.w13_scales, group_list, dtype)
            rows, scales = activate_and_quantise(layer, gate_up, group_list)
        return _grouped_matmul(rows, scales, layer.w2_weight, layer.w2_scales, group_list, dtype)

    @override
    def expert_width(self, layer: RoutedExperts) -> int:
        hidden_size, intermediate_size = layer.hidden_size, layer.intermediate_size_per_partition
        gate_up_size = 2 * intermediate_size
        inputs = (hidden_size + intermediate_size) // 2  # Two int8 values take the room of one.
        if fuses_swiglu(layer.w13_weight, has_plain_swiglu(layer)):
            # Gate and up wait in an int32 workspace, according to
            # grouped_matmul_swiglu_quant_v2_fusion_tiling.cpp.
            return inputs + max(2 * gate_up_size, hidden_size)
        return inputs + gate_up_size + max(intermediate_size, hidden_size)
