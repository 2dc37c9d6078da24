"""Norms and activations. Limits are from op-plugin's pages for each."""

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_ascend.sim.ops.registry import FLOATS, launch, require, vendor_op


def _rms_norm(x: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    x_fp32 = x.float()
    dims = tuple(range(-gamma.dim(), 0))
    rstd = (x_fp32.square().mean(dims, keepdim=True) + epsilon).rsqrt()
    return (x_fp32 * rstd * gamma).to(x.dtype), rstd


def _norm_shapes(x: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    rstd = x.new_empty(x.shape[: -gamma.dim()] + (1,) * gamma.dim(), dtype=torch.float32)
    return x.new_empty(x.shape), rstd


def _check_norm(x: Tensor, gamma: Tensor) -> None:
    require(x.dtype in FLOATS and 2 <= x.dim() <= 8, "the input is float, with 2 to 8 dimensions")
    require(gamma.shape == x.shape[-gamma.dim() :], "gamma has the input's last dimensions")


@vendor_op("npu_rms_norm(Tensor input, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor)")
def rms_norm(input: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor]:
    _check_norm(input, gamma)
    require(gamma.dtype in (input.dtype, torch.float32), "gamma has the input's dtype or fp32")
    return launch("rms_norm", _rms_norm, input, gamma, epsilon, shapes=_norm_shapes)


@vendor_op(
    "npu_add_rms_norm(Tensor x1, Tensor x2, Tensor gamma, float epsilon=1e-06)"
    " -> (Tensor, Tensor, Tensor)"
)
def add_rms_norm(
    x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float = 1e-6
) -> tuple[Tensor, Tensor, Tensor]:
    _check_norm(x1, gamma)
    require(x1.shape == x2.shape and x1.numel(), "x1 and x2 have one shape, and are not empty")
    require(x1.dtype == x2.dtype == gamma.dtype, "x1, x2 and gamma have one dtype")

    def shapes(x1: Tensor, x2: Tensor, gamma: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        normed, rstd = _norm_shapes(x1, gamma, epsilon)
        return normed, rstd, x1.new_empty(x1.shape)

    def compute(x1: Tensor, x2: Tensor, gamma: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        residual = x1 + x2
        normed, rstd = _rms_norm(residual, gamma, epsilon)
        return normed, rstd, residual

    return launch("add_rms_norm", compute, x1, x2, gamma, shapes=shapes)


@vendor_op("npu_swiglu(Tensor input, int dim=-1) -> Tensor")
def swiglu(input: Tensor, dim: int = -1) -> Tensor:
    require(input.dtype in FLOATS and input.numel(), "the input is float and not empty")
    require(input.is_contiguous(), "the input is contiguous")
    require(input.shape[dim] % 2 == 0, "the split dimension is even")

    def compute(x: Tensor) -> Tensor:
        gate, up = x.float().chunk(2, dim)
        return (F.silu(gate) * up).to(x.dtype)

    return launch("swiglu", compute, input, shapes=lambda x: x.new_empty(x.chunk(2, dim)[0].shape))


@vendor_op(
    "npu_clipped_swiglu(Tensor x, *, Tensor? group_index=None, int dim=-1, float alpha=1.702,"
    " float limit=7.0, float bias=1.0, bool interleaved=True) -> Tensor"
)
def clipped_swiglu(
    x: Tensor,
    *,
    alpha: float = 1.702,
    limit: float = 7.0,
    bias: float = 1.0,
    interleaved: bool = True,
) -> Tensor:
    require(x.dtype in FLOATS and x.dim() > 1 and x.numel(), "x is float, at least 2-D, not empty")
    require(x.is_contiguous() and x.shape[-1] % 2 == 0, "x is contiguous, and its rows are even")

    def compute(x: Tensor) -> Tensor:
        gate, up = (x[..., ::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
        gate = gate.float().clamp(max=limit)
        up = up.float().clamp(-limit, limit)
        return (gate * (alpha * gate).sigmoid() * (up + bias)).to(x.dtype)

    return launch(
        "clipped_swiglu", compute, x, shapes=lambda x: x.new_empty(x.chunk(2, -1)[0].shape)
    )
