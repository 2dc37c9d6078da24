"""SwiGLU."""

import torch_npu
from torch import Tensor
from typing_extensions import override
from vllm.model_executor.layers.activation import SiluAndMul, SiluAndMulWithClamp


def swiglu(x: Tensor, limit: float | None = None, alpha: float = 1.0, beta: float = 0.0) -> Tensor:
    if limit is None:
        return torch_npu.npu_swiglu(x)
    return torch_npu.npu_clipped_swiglu(x, alpha=alpha, limit=limit, bias=beta, interleaved=False)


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
