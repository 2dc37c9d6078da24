"""Quantisation to int8, and products of int8 matrices. Limits are from op-plugin's pages."""

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_ascend.sim.layout import NZ, layout_of, mark_tiled
from vllm_ascend.sim.ops.registry import FLOATS, launch, require, vendor_op

HALVES = (torch.float16, torch.bfloat16)
# An operator's schema carries a dtype as the number of its ScalarType.
SCALAR_TYPES = {5: torch.float16, 12: torch.qint8, 15: torch.bfloat16}


def _rounded(x: Tensor) -> Tensor:
    return x.nan_to_num().round().clamp(-128, 127).to(torch.int8)


def quantize_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    scales = x.float().abs().amax(-1) / 127
    return _rounded(x.float() / scales[..., None]), scales


def swiglu_of(x: Tensor) -> Tensor:
    gate, up = x.float().chunk(2, -1)
    return F.silu(gate) * up


def product(rows: Tensor, matrix: Tensor) -> Tensor:
    """The cube units' sums in int32. fp64 holds them exactly, and is quicker for many rows."""
    if len(rows) <= 4:
        return torch._int_mm(rows.contiguous(), matrix)
    return (rows.double() @ matrix.double()).int()


def scale_in_bits(scale: Tensor) -> Tensor:
    """An int64 scale holds an fp32, of which 19 bits count (ops-nn's TransQuantParamV2)."""
    return (scale.int() & ~0x1FFF).view(torch.float32)


def _fills_its_storage(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()


def check_weight(weight: Tensor) -> None:
    require(weight.dtype == torch.int8, "the weight is int8")
    require(max(weight.shape[-2:]) < 65536, "K and N are below 65536")
    if layout_of(weight) == NZ:
        require(_fills_its_storage(weight), "an NZ weight is no view")
        require(min(weight.shape[-2:]) > 1, "neither K nor N of an NZ weight is 1")


def has(tensor: Tensor | None, shape: tuple[int, ...], *dtypes: torch.dtype) -> bool:
    return tensor is not None and tensor.shape == shape and tensor.dtype in dtypes


@vendor_op(
    "npu_format_cast(Tensor input, int acl_format, *, int? customize_dtype=None,"
    " int? input_dtype=None) -> Tensor"
)
def format_cast(self: Tensor, acl_format: int) -> Tensor:
    require(acl_format == NZ and self.dtype == torch.int8, "int8 is cast to NZ")
    # torch_npu's FormatCastKernelNpu.cpp gives a view to a legacy operator, which may not cast it.
    require(
        _fills_its_storage(self) and self.dim() >= 2,
        "the input is a matrix or several, and no view",
    )
    result = launch("format_cast", torch.clone, self)
    return mark_tiled(result) if torch.npu.config.allow_internal_format else result


@vendor_op("get_npu_format(Tensor input) -> int")
def get_format(self: Tensor) -> int:
    return layout_of(self)


@vendor_op(
    "npu_dynamic_quant(Tensor input, *, Tensor? smooth_scales=None, Tensor? group_index=None,"
    ' int? dst_type=None, str quant_mode="pertoken", float dst_type_max=0.0) -> (Tensor, Tensor)'
)
def dynamic_quant(input: Tensor) -> tuple[Tensor, Tensor]:
    require(input.dtype in HALVES and input.dim() > 1, "the input is rows of fp16 or bf16")
    return launch("dynamic_quant", quantize_rows, input)


@vendor_op(
    "npu_quantize(Tensor input, Tensor scales, Tensor? zero_points, int dtype, int axis=1,"
    " bool div_mode=True) -> Tensor"
)
def quantize(
    self: Tensor, scales: Tensor, zero_points: Tensor, dtype: int, axis: int, div_mode: bool = True
) -> Tensor:
    if div_mode or axis != -1:
        raise NotImplementedError("The software NPU's npu_quantize multiplies, on the last axis.")
    require(self.dtype in FLOATS and SCALAR_TYPES.get(dtype) == torch.qint8, "float to qint8")
    require(scales.shape in ((1,), self.shape[-1:]), "there is one scale, or one for each column")
    require(scales.dtype == self.dtype, "scales have the input's dtype")
    require(has(zero_points, scales.shape, scales.dtype), "zero points are like the scales")

    def compute(x: Tensor, scales: Tensor, zero_points: Tensor) -> Tensor:
        return _rounded(x.float() * scales + zero_points)

    return launch("quantize", compute, self, scales, zero_points)


def _check_add_norm(x1: Tensor, x2: Tensor, gamma: Tensor, beta: Tensor | None) -> None:
    require(x1.dtype in HALVES and x1.dim() > 1 and x1.numel(), "x1 is rows of fp16 or bf16")
    require(has(x2, x1.shape, x1.dtype), "x2 is like x1")
    for vector in (gamma,) if beta is None else (gamma, beta):
        require(has(vector, x1.shape[-1:], x1.dtype), "gamma and beta are like a row of x1")


def _normed(x: Tensor, gamma: Tensor, beta: Tensor | None, epsilon: float) -> Tensor:
    x_fp32 = x.float()
    result = x_fp32 * (x_fp32.square().mean(-1, keepdim=True) + epsilon).rsqrt() * gamma
    return result if beta is None else result + beta


@vendor_op(
    "npu_add_rms_norm_dynamic_quant(Tensor x1, Tensor x2, Tensor gamma, *,"
    " Tensor? smooth_scale1=None, Tensor? smooth_scale2=None, Tensor? beta=None,"
    " float epsilon=1e-6, bool[2]? output_mask=None, int? y_dtype=None)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor)"
)
def add_rms_norm_dynamic_quant(
    x1: Tensor, x2: Tensor, gamma: Tensor, *, beta: Tensor | None = None, epsilon: float = 1e-6
) -> tuple[Tensor, ...]:
    _check_add_norm(x1, x2, gamma, beta)

    def compute(x1: Tensor, x2: Tensor, gamma: Tensor, beta: Tensor | None) -> tuple[Tensor, ...]:
        residual = x1 + x2
        quantized, scales = quantize_rows(_normed(residual, gamma, beta, epsilon))
        unwritten = quantized.new_full((), 127)
        unwritten_scales = scales.new_full((), torch.nan)
        return quantized, unwritten, residual, scales, unwritten_scales

    return launch("add_rms_norm_dynamic_quant", compute, x1, x2, gamma, beta)


@vendor_op(
    "npu_add_rms_norm_quant(Tensor x1, Tensor x2, Tensor gamma, Tensor scales1,"
    " Tensor? zero_points1, Tensor? beta=None, Tensor? scales2=None, Tensor? zero_points2=None, *,"
    " int axis=-1, float epsilon=1e-06, bool div_mode=True, int? dst_type=None)"
    " -> (Tensor, Tensor, Tensor)"
)
def add_rms_norm_quant(
    x1: Tensor,
    x2: Tensor,
    gamma: Tensor,
    scales1: Tensor,
    zero_points1: Tensor,
    beta: Tensor | None = None,
    *,
    epsilon: float = 1e-6,
) -> tuple[Tensor, ...]:
    _check_add_norm(x1, x2, gamma, beta)
    if x1.dtype == torch.float16:
        scale_dtype, zero_point_dtype = torch.float32, torch.int32
    else:
        scale_dtype = zero_point_dtype = x1.dtype
    rule = "scales and zero points are like gamma: bf16 with bf16, and fp32 and int32 with fp16"
    require(has(scales1, gamma.shape, scale_dtype), rule)
    require(has(zero_points1, gamma.shape, zero_point_dtype), rule)

    def compute(
        x1: Tensor,
        x2: Tensor,
        gamma: Tensor,
        scales: Tensor,
        zero_points: Tensor,
        beta: Tensor | None,
    ) -> tuple[Tensor, ...]:
        residual = x1 + x2
        quantized = _rounded(_normed(residual, gamma, beta, epsilon) / scales + zero_points)
        unwritten = torch.full_like(quantized, 127)
        return quantized, unwritten, residual

    return launch("add_rms_norm_quant", compute, x1, x2, gamma, scales1, zero_points1, beta)


@vendor_op(
    "npu_dequant_swiglu_quant(Tensor x, *, Tensor? weight_scale=None,"
    " Tensor? activation_scale=None, Tensor? bias=None, Tensor? quant_scale=None,"
    " Tensor? quant_offset=None, Tensor? group_index=None, bool activate_left=False,"
    " int quant_mode=0, int? dst_type=None, int? round_mode=None, int? activate_dim=None,"
    " int swiglu_mode=0, float clamp_limit=7.0, float glu_alpha=1.702, float glu_bias=1.0)"
    " -> (Tensor, Tensor)"
)
def dequant_swiglu_quant(
    x: Tensor,
    *,
    quant_scale: Tensor | None = None,
    quant_offset: Tensor | None = None,
    activate_left: bool = False,
    quant_mode: int = 0,
) -> tuple[Tensor, Tensor]:
    require(x.dtype in HALVES and x.dim() == 2, "x is a matrix of fp16 or bf16")
    # This limit is from ops-nn's page for the operator's V2.
    require(x.shape[1] % 64 == 0, "x's width is a multiple of 64")
    require(quant_mode in (0, 1), "quant_mode is 0 or 1")
    for vector in (quant_scale, quant_offset):
        if quant_mode == 0:
            require(has(vector, (1,), torch.float32), "a static scale and offset in fp32")
        elif vector is not None:
            raise NotImplementedError("The software NPU's dynamic SwiGLU does not smooth.")

    def compute(x: Tensor, scale: Tensor, offset: Tensor) -> tuple[Tensor, Tensor]:
        activated = swiglu_of(x if activate_left else x.roll(x.shape[1] // 2, 1))
        if quant_mode:
            return quantize_rows(activated)
        # The page multiplies. The kernel divides (dequant_swiglu_quant_static_base.hpp).
        return _rounded(activated / scale + offset), activated.new_full((len(x),), torch.nan)

    return launch("dequant_swiglu_quant", compute, x, quant_scale, quant_offset)


@vendor_op(
    "npu_quant_matmul(Tensor x1, Tensor x2, Tensor scale, *, Tensor? offset=None,"
    " Tensor? pertoken_scale=None, Tensor? bias=None, int? output_dtype=None, int? x1_dtype=None,"
    " int? x2_dtype=None, int? pertoken_scale_dtype=None, int? scale_dtype=None,"
    " int[]? group_sizes=None, Tensor? y_scale=None) -> Tensor"
)
def quant_matmul(
    x1: Tensor,
    x2: Tensor,
    scale: Tensor,
    *,
    pertoken_scale: Tensor | None = None,
    bias: Tensor | None = None,
    output_dtype: int = 1,
) -> Tensor:
    check_weight(x2)
    require(x1.dtype == torch.int8 and x1.numel(), "x1 is int8 and not empty")
    require(x1.dim() == x2.dim() == 2 and x1.shape[1] == len(x2), "x1 is (M, K), and x2 (K, N)")
    dtype = SCALAR_TYPES.get(output_dtype)
    require(dtype in HALVES, "the output is fp16 or bf16")
    # The dtypes are from ops-nn's table for aclnnQuantMatmulWeightNz. torch_npu would convert an
    # fp32 scale to int64 with one more operator in every call.
    scale_dtypes: tuple[torch.dtype, ...]
    bias_dtypes: tuple[torch.dtype, ...]
    if dtype == torch.bfloat16:
        scale_dtypes = (torch.float32, dtype)
        bias_dtypes = (torch.int32, torch.float32, dtype)
    elif pertoken_scale is not None:
        scale_dtypes = (torch.float32,)
        bias_dtypes = (torch.int32, torch.float32, dtype)
    else:
        scale_dtypes = (torch.int64,)
        bias_dtypes = (torch.int32,)
    require(has(scale, x2.shape[1:], *scale_dtypes), f"scale is (N,), of {scale_dtypes}")
    if bias is not None:
        require(has(bias, x2.shape[1:], *bias_dtypes), f"bias is (N,), of {bias_dtypes}")
    if pertoken_scale is not None:
        require(has(pertoken_scale, x1.shape[:1], torch.float32), "pertoken_scale is (M,), of fp32")

    def shapes(x: Tensor, weight: Tensor, *_: Tensor | None) -> Tensor:
        return x.new_empty(len(x), weight.shape[1], dtype=dtype)

    def compute(
        x: Tensor, weight: Tensor, scale: Tensor, pertoken_scale: Tensor | None, bias: Tensor | None
    ) -> Tensor:
        if scale.dtype == torch.int64:
            scale = scale_in_bits(scale)
        sums = product(x, weight)
        if bias is not None and bias.dtype == torch.int32:
            sums = sums + bias
        result = sums.float() * scale
        if pertoken_scale is not None:
            result = result * pertoken_scale[:, None]
        if bias is not None and bias.dtype != torch.int32:
            result = result + bias
        return result.to(dtype)

    return launch("quant_matmul", compute, x1, x2, scale, pertoken_scale, bias, shapes=shapes)
