"""RMS norm, alone and fused with the residual add."""

import torch_npu
from torch import Tensor
from vllm import ir


def _is_plain(x: Tensor, weight: Tensor | None, variance_size: int | None) -> bool:
    plain = weight is not None and weight.dtype == x.dtype and variance_size is None
    return plain and x.dim() > 1 and x.numel() > 0


def _supports_norm(
    x: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None
) -> bool:
    return _is_plain(x, weight, variance_size)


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
    return _is_plain(x, weight, variance_size) and x_residual.dtype == x.dtype


@ir.ops.fused_add_rms_norm.register_impl("ascend", supports_args=_supports_add_norm)
def fused_add_rms_norm(
    x: Tensor,
    x_residual: Tensor,
    weight: Tensor | None,
    epsilon: float,
    variance_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    normed, _, total = torch_npu.npu_add_rms_norm(x, x_residual, weight, epsilon)
    return normed, total
