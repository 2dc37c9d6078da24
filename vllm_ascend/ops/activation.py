"""SwiGLU."""

import torch
import torch_npu
from typing_extensions import override
from vllm.model_executor.layers.activation import SiluAndMul


@SiluAndMul.register_oot
class AscendSiluAndMul(SiluAndMul):
    @override
    def forward_oot(self, x: torch.Tensor) -> torch.Tensor:
        return torch_npu.npu_swiglu(x.contiguous())
