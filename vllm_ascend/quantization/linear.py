"""Linear layers with int8 weights, whose inputs are scaled by row or by a calibrated constant."""

from typing import Any, NamedTuple

import torch
import torch_npu
from torch import Tensor
from typing_extensions import override
from vllm.distributed import tensor_model_parallel_all_reduce
from vllm.model_executor import parameter
from vllm.model_executor.layers import linear
from vllm.model_executor.layers.fusion.quant_activation import as_quantized_activation
from vllm.model_executor.utils import refill_derived

from vllm_ascend.quantization.operators import Quantizer, StaticQuantizer, lay_out, static_scales


class Scheme(NamedTuple):
    """Which tensors a checkpoint has for a layer."""

    static: bool = False
    offset: str | None = None  # The name of a static input's zero point.
    folded: bool = False  # ModelSlim's `deq_scale` and `quant_bias`, in place of `weight_scale`.
    by_channel: bool = True  # Otherwise each matrix has one `weight_scale`.


@linear.register_weight_loader_v2_supported_method
class Int8LinearMethod(linear.LinearMethodBase):
    def __init__(self, scheme: Scheme) -> None:
        self.scheme = scheme
        self.quantizer: Any = StaticQuantizer() if scheme.static else Quantizer()

    @override
    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        *args: Any,
        weight_loader: Any,
        **options: Any,
    ) -> None:
        def add(
            name: str, kind: type, *shape: int, dtype: Any = torch.float32, **dims: int
        ) -> None:
            data = torch.empty(shape, dtype=dtype)
            layer.register_parameter(name, kind(data=data, weight_loader=weight_loader, **dims))
            getattr(layer, name).dummy_weight_value = 1  # Random scales would not agree.

        scheme, rows, shards = self.scheme, sum(output_partition_sizes), len(output_partition_sizes)
        by_channel = parameter.ChannelQuantScaleParameter
        by_shard = parameter.PerTensorScaleParameter
        shape, dims = (rows, input_size_per_partition), {"output_dim": 0, "input_dim": 1}
        add("weight", parameter.ModelWeightParameter, *shape, dtype=torch.int8, **dims)
        if scheme.folded:
            add("deq_scale", by_channel, rows, output_dim=0)
            add("quant_bias", by_channel, rows, dtype=torch.int32, output_dim=0)
        elif scheme.by_channel:
            add("weight_scale", by_channel, rows, 1, output_dim=0)
        else:
            add("weight_scale", by_shard, shards)
        for name in filter(None, ("input_scale", scheme.offset) * scheme.static):
            add(name, by_shard, shards)

    @override
    def process_weights_after_loading(self, layer: Any) -> None:
        scales = (layer.deq_scale if self.scheme.folded else layer.weight_scale).data.flatten()
        if not self.scheme.by_channel:
            shards = zip(scales, layer.output_partition_sizes, strict=True)
            scales = torch.cat([scale.expand(rows) for scale, rows in shards])
        if self.scheme.static:
            scale, offset = self._input_range(layer)
            self.quantizer.set(scale, offset, layer.weight.shape[1], layer.params_dtype)
            scales = scales if self.scheme.folded else scales * scale
            refill_derived(layer, "int_bias", self._int_bias(layer, scales, offset.int()))
            scales = static_scales(scales, layer.params_dtype)
        refill_derived(layer, "scales", scales)
        lay_out(layer.weight)

    def _input_range(self, layer: Any) -> tuple[Tensor, Tensor]:
        scales, name = layer.input_scale.data, self.scheme.offset
        offsets = getattr(layer, name).data.round() if name else torch.zeros_like(scales)
        ranges = [] if scales.is_meta else torch.stack([scales, offsets], dim=1).tolist()
        if len(set(map(repr, ranges))) > 1:
            raise ValueError(
                f"The parts of {layer.prefix} read one input, but give it the scales and offsets "
                f"{ranges}. Calibrate them together, or quantise them dynamically."
            )
        return scales[:1], offsets[:1]

    def _int_bias(self, layer: Any, scales: Tensor, offset: Tensor) -> Tensor:
        """The bias in steps of `scales`, less what the input's offset adds to each product.

        Each rank removes its own share of that. ModelSlim's whole, taken on one rank, would leave
        large partial sums to cancel in 16 bits.
        """
        # In parts, since a sum first widens all that it adds.
        sums = [rows.sum(dim=1, dtype=torch.int32) for rows in layer.weight.data.chunk(8)]
        own = torch.cat(sums) * offset
        is_split = isinstance(layer, linear.RowParallelLinear) and layer.tp_size > 1
        bias = 0 if layer.bias is None else (layer.bias.data / scales).round().int()
        steps = 0 if layer.skip_bias_add else bias
        if self.scheme.folded:
            gathers = is_split and not own.is_meta
            whole = tensor_model_parallel_all_reduce(own.clone()) if gathers else own
            steps = steps - bias + layer.quant_bias.data + whole
        return -own if is_split and layer.tp_rank else steps - own

    @override
    def apply(self, layer: Any, x: Any, bias: Tensor | None = None) -> Tensor:
        quantizer, static = self.quantizer, self.scheme.static
        if (rows := as_quantized_activation(x, quantizer.key)) is None:
            known = getattr(x, "int8_forms", {})  # Where several layers read it: see fusion.py.
            if (rows := known.get(quantizer.key)) is None:
                rows = known[quantizer.key] = quantizer(x.reshape(-1, x.shape[-1]))
        result = torch_npu.npu_quant_matmul(
            rows.data,
            layer.weight,
            layer.scales,
            pertoken_scale=None if static else rows.scale,
            bias=layer.int_bias if static else bias,
            output_dtype=rows.orig_dtype,
        )
        return result if rows is x or x.ndim == 2 else result.view(*x.shape[:-1], -1)
