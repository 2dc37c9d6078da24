"""RMS norm, alone and fused with the residual add."""

import torch_npu
from torch import Tensor
from vllm import ir


def _fits_operator(x: Tensor, weight: Tensor | None, variance_size: int | None) -> bool:
    has_matching_weight = weight is not None and weight.dtype == x.dtype
    return has_matching_weight and variance_size is None and x.dim() > 1 and x.numel() > 0


def _supports_norm(
    x: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None
) -> bool:
    return _fits_operator(x, weight, variance_size)


@ir.ops.rms_norm.register_impl("ascend", supports_args=_supports_norm)
def rms_norm(
    x: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None
) -> Tensor:
    return torch_npu.npu_rms_norm(x, weight, epsilon)[0]


def _supports_add_norm(
    x: Tensor,
    x_residual: Tensor,
    weight: Tensor | None,
    epsilon: float,
    variance_size: int | None = None,
) -> bool:
    return _fits_operator(x, weight, variance_size) and x_residual.dtype == x.dtype


@ir.ops.fused_add_rms_norm.register_impl("ascend", supports_args=_supports_add_norm)
def fused_add_rms_norm(
    x: Tensor,
    x_residual: Tensor,
    weight: Tensor | None,
    epsilon: float,
    variance_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    normed, _, residual = torch_npu.npu_add_rms_norm(x, x_residual, weight, epsilon)
    return normed, residual
