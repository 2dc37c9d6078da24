"""Hyper-connections. Importing this registers them in place of vLLM's.

vLLM's layers hand two mixes from one operator to the next, unread. Here both are one tensor.
"""

from typing import Any

import torch
from torch import Tensor
from typing_extensions import override
from vllm.model_executor.layers import mhc

from vllm_ascend.kernels.layers.hyper_connections import balance, collapse, expand


def enter(
    residual: Tensor,
    fn: Tensor,
    hc_scale: Tensor,
    hc_base: Tensor,
    rms_eps: float,
    hc_pre_eps: float,
    hc_sinkhorn_eps: float,
    hc_post_mult_value: float,
    sinkhorn_repeat: int,
    wide: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    mixes = fn @ (residual.float() if wide is None else wide).flatten(1).T
    block, norms = collapse(residual, mixes, hc_scale, hc_base, rms_eps, hc_pre_eps)
    balance(mixes, hc_scale, hc_base, norms, hc_sinkhorn_eps, hc_post_mult_value, sinkhorn_repeat)
    return mixes, mixes, block


@mhc.MHCPreOp.register_oot
class AscendPre(mhc.MHCPreOp):
    forward = staticmethod(enter)


@mhc.MHCPostOp.register_oot
class AscendPost(mhc.MHCPostOp):
    @override
    def forward(self, block: Tensor, streams: Tensor, mixes: Tensor, _: Tensor) -> Tensor:
        return expand(block, streams, mixes)


@mhc.MHCFusedPostPreOp.register_oot
class AscendPostPre(mhc.MHCFusedPostPreOp):
    @override
    def forward(self, block: Tensor, streams: Tensor, mixes: Tensor, _: Tensor, *rest: Any) -> Any:
        wide = torch.empty_like(streams, dtype=torch.float32)
        streams = expand(block, streams, mixes, wide)
        return streams, *enter(streams, *rest, wide=wide)  # type: ignore[misc]


@mhc.HCHeadOp.register_oot
class AscendHead(mhc.HCHeadOp):
    @override
    def forward(self, streams: Tensor, fn: Tensor, *rest: Any) -> Tensor:
        return collapse(streams.contiguous(), fn @ streams.flatten(1).float().T, *rest)[0]
