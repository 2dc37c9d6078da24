"""The quantisation schemes that are served.

The checks of a checkpoint, its loader and the choice of each layer's method all read this table.
A new format is one file in quantization/ and one row here.
"""

from dataclasses import dataclass
from typing import Final

import torch

FP8: Final = "fp8"
DEEPSEEK_V4: Final = "deepseek_v4_fp8"
MXFP8: Final = "mxfp8"
MODELOPT: Final = "modelopt"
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
# These two are converted as they load. Any layer but the experts then has no need of a method.
_FP8 = Scheme(
    weight_dtype=torch.float8_e4m3fn,
    tensors=("weight_scale",),
    strategies=("block", "channel", "tensor"),
    formats=("float-quantized", "naive-quantized"),
    moe_method="converted.ConvertedMoEMethod",
)
_FP4 = Scheme(
    weight_dtype=torch.uint8,
    tensors=("weight_scale",),
    strategies=("group", "tensor_group"),
    group_sizes=(32,),
    formats=("mxfp4-pack-quantized", "nvfp4-pack-quantized"),
    moe_method="converted.ConvertedMoEMethod",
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
    FP8: {"e4m3": _FP8},
    DEEPSEEK_V4: {"e4m3": _FP8},
    MXFP8: {"e4m3": _FP8},
    MODELOPT: {
        **dict.fromkeys(("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "MXFP8"), _FP8),
        **dict.fromkeys(("NVFP4", "W4A16_NVFP4"), _FP4),
    },
    COMPRESSED_TENSORS: {
        **dict.fromkeys(("FP8 W8A8", "FP8 W8A16"), _FP8),
        **dict.fromkeys(("FP4 W4A4", "FP4 W4A8", "FP4 W4A16"), _FP4),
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
