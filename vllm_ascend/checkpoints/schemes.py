"""The quantisation schemes that are served.

The checks of a checkpoint, its loader and the choice of each layer's method all read this table.
A new format is one file in quantization/ and one row here.
"""

from dataclasses import dataclass

import torch

MODELSLIM = "ascend"
COMPRESSED_TENSORS = "compressed-tensors"


@dataclass(frozen=True, kw_only=True)
class Scheme:
    """How a checkpoint holds one matrix, and what computes with it."""

    weight_dtype: torch.dtype
    # The tensors that the methods read, besides `weight` and `bias`.
    tensors: tuple[str, ...]
    # What one of the weight's scales may cover. A layer's own scheme has only one of these.
    strategies: tuple[str, ...] = ("channel",)
    # How many inputs a scale may cover under the strategy "group". A layer's own scheme has one.
    group_sizes: tuple[int, ...] = ()
    # How many output channels share an element of the weight.
    outputs_per_element: int = 1
    # The `version` of ModelSlim's description, if its older ones hold the weight in another way.
    version: str | None = None
    # The values of compressed-tensors' `format` that hold the weight in this way.
    formats: tuple[str, ...] = ()
    # Classes in quantization/, as "file.Class". They are named, since only a worker imports them.
    # Without one, that kind of layer is refused.
    linear_method: str | None = None
    moe_method: str | None = None

    @property
    def is_static(self) -> bool:
        """Whether the input's range was calibrated, and is not measured for each row."""
        return "input_scale" in self.tensors


_W8A8_DYNAMIC = Scheme(
    weight_dtype=torch.int8,
    tensors=("weight_scale",),
    linear_method="w8a8.Int8LinearMethod",
    moe_method="w8a8.Int8MoEMethod",
)

# By the tool that wrote the checkpoint, and then by that tool's name for the scheme.
SCHEMES = {
    MODELSLIM: {
        "W8A8": Scheme(
            weight_dtype=torch.int8,
            tensors=("input_scale", "input_offset", "deq_scale", "quant_bias"),
            linear_method="w8a8.Int8LinearMethod",
        ),
        "W8A8_DYNAMIC": _W8A8_DYNAMIC,
        # This has both sets of tensors. Scaling by row is more accurate, and costs no operator.
        "W8A8_MIX": _W8A8_DYNAMIC,
        "W4A8_DYNAMIC": Scheme(
            weight_dtype=torch.int8,
            tensors=("weight_scale",),
            outputs_per_element=2,
            version="1.0.0",
            moe_method="w4a8.W4A8MoEMethod",
        ),
    },
    COMPRESSED_TENSORS: {
        # A layer with static inputs adds their scale and zero point to these tensors.
        "W8A8": Scheme(
            weight_dtype=torch.int8,
            tensors=("weight_scale",),
            strategies=("channel", "tensor"),
            formats=("int-quantized", "naive-quantized"),
            linear_method="w8a8.Int8LinearMethod",
            moe_method="w8a8.Int8MoEMethod",
        ),
        "W4A16": Scheme(
            weight_dtype=torch.int32,
            tensors=("weight_scale",),
            strategies=("group",),
            group_sizes=(32, 64, 128),
            formats=("pack-quantized",),
            moe_method="w4a16.W4A16MoEMethod",
        ),
    },
}
