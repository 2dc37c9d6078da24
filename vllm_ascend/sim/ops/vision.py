"""The rotation of a vision tower's heads. Limits are from op-plugin's document."""

import torch
from torch import Tensor

from vllm_ascend.sim.ops.registry import FLOATS, launch, require, vendor_op


@vendor_op(
    "npu_rotary_mul(Tensor input, Tensor r1, Tensor r2, str rotary_mode='half',"
    " Tensor? rotate=None) -> Tensor"
)
def rotary_mul(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    require(x.dtype in FLOATS and x.dtype == cos.dtype == sin.dtype, "all floats have one dtype")
    require(x.dim() == 4 and x.numel(), "the input is (B, S, N, D), and not empty")
    batch, seq_len, num_heads, head_size = x.shape
    require(cos.shape == sin.shape == (1, seq_len, 1, head_size), "r1 and r2 are (1, S, 1, D)")
    require(batch < 1000 and num_heads < 1000, "B and N are below 1,000")
    require(head_size < 896 and head_size % 2 == 0, "D is even, and below 896")

    def compute(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        first, second = x.float().chunk(2, dim=-1)
        return (x.float() * cos + torch.cat([-second, first], dim=-1) * sin).to(x.dtype)

    return launch("rotary_mul", compute, x, cos, sin)
