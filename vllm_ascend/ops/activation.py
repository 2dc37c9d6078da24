"""Gated activations: SwiGLU and SiTU."""

import torch_npu
from torch import Tensor
from typing_extensions import override
from vllm.model_executor.layers.activation import SiluAndMul, SiluAndMulWithClamp, SituAndMul
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.activation import MoEActivation

from vllm_ascend.kernels.layers.situ import situ


def swiglu(x: Tensor, limit: float | None = None, alpha: float = 1.0, beta: float = 0.0) -> Tensor:
    if limit is None:
        return torch_npu.npu_swiglu(x)
    return torch_npu.npu_clipped_swiglu(x, alpha=alpha, limit=limit, bias=beta, interleaved=False)


def has_plain_swiglu(experts: RoutedExperts) -> bool:
    """The operators that fuse the activation with something else take no other."""
    return experts.activation is MoEActivation.SILU and experts.swiglu_limit is None


def activate(experts: RoutedExperts, gate_up: Tensor, group_list: Tensor) -> Tensor:
    if experts.activation is MoEActivation.SITU:
        config = experts.moe_config
        return situ(
            gate_up,
            beta=config.activation_situ_beta or 1.0,
            linear_beta=config.activation_situ_linear_beta,
            num_used_rows=group_list.sum(),  # On N ranks, only about 1/N of them.
        )
    if experts.activation is MoEActivation.SWIGLUOAI_UNINTERLEAVE:
        alpha, beta = experts.swiglu_alpha or 1.0, experts.swiglu_beta or 0.0
        return swiglu(gate_up, experts.swiglu_limit, alpha, beta)
    return swiglu(gate_up, experts.swiglu_limit)


@SituAndMul.register_oot
class AscendSituAndMul(SituAndMul):
    @override
    def forward_oot(self, x: Tensor) -> Tensor:
        return situ(x, self.beta, self.linear_beta)


@SiluAndMulWithClamp.register_oot
class AscendSiluAndMulWithClamp(SiluAndMulWithClamp):
    @override
    def forward_oot(self, x: Tensor) -> Tensor:
        return swiglu(x.contiguous(), self.swiglu_limit, self.alpha, self.beta)


@SiluAndMul.register_oot
class AscendSiluAndMul(SiluAndMul):
    @override
    def forward_oot(self, x: Tensor) -> Tensor:
        return torch_npu.npu_swiglu(x.contiguous())
