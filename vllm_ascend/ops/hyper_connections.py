"""Hyper-connections. Importing this registers them in place of vLLM's.

vLLM's layers hand `post_layer_mix` and `comb_res_mix` from one operator to the next, and never
read them. Here both are one tensor.
"""

from typing import Any

import torch
from torch import Tensor
from typing_extensions import override
from vllm import ir
from vllm.model_executor.layers import mhc

from vllm_ascend.kernels.layers.hyper_connections import balance, collapse, expand


def mhc_pre(
    residual: Tensor,
    fn: Tensor,
    hc_scale: Tensor,
    hc_base: Tensor,
    rms_eps: float,
    hc_pre_eps: float,
    hc_sinkhorn_eps: float,
    hc_post_mult_value: float,
    sinkhorn_repeat: int,
    residual_fp32: Tensor | None = None,
    norm_weight: Tensor | None = None,
    norm_eps: float = 0.0,
    **tiling: int,  # It tunes the kernels of other devices.
) -> tuple[Tensor, Tensor, Tensor]:
    if residual_fp32 is None:
        mixes = fn @ residual.float().flatten(1).T
    else:
        mixes = fn @ residual_fp32.flatten(1).T
    layer_input, norms = collapse(residual, mixes, hc_scale, hc_base, rms_eps, hc_pre_eps)
    balance(mixes, hc_scale, hc_base, norms, hc_sinkhorn_eps, hc_post_mult_value, sinkhorn_repeat)
    if norm_weight is not None:
        layer_input = ir.ops.rms_norm(layer_input, norm_weight, norm_eps)
    return mixes, mixes, layer_input


@mhc.MHCPreOp.register_oot
class AscendPre(mhc.MHCPreOp):
    forward = staticmethod(mhc_pre)


@mhc.MHCPostOp.register_oot
class AscendPost(mhc.MHCPostOp):
    @override
    def forward(
        self, x: Tensor, residual: Tensor, post_layer_mix: Tensor, comb_res_mix: Tensor
    ) -> Tensor:
        return expand(x, residual, post_layer_mix)


@mhc.MHCFusedPostPreOp.register_oot
class AscendPostPre(mhc.MHCFusedPostPreOp):
    @override
    def forward(
        self,
        x: Tensor,
        residual: Tensor,
        post_layer_mix: Tensor,
        comb_res_mix: Tensor,
        *args: Any,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        residual_fp32 = torch.empty_like(residual, dtype=torch.float32)
        residual = expand(x, residual, post_layer_mix, residual_fp32)
        return residual, *mhc_pre(residual, *args, residual_fp32=residual_fp32, **kwargs)  # type: ignore[misc]


@mhc.HCHeadOp.register_oot
class AscendHead(mhc.HCHeadOp):
    @override
    def forward(self, hidden_states: Tensor, hc_fn: Tensor, *args: Any) -> Tensor:
        return collapse(
            hidden_states.contiguous(), hc_fn @ hidden_states.flatten(1).float().T, *args
        )[0]
