"""SwiGLU."""

import torch
import torch_npu
from vllm.model_executor.layers.activation import SiluAndMul


@SiluAndMul.register_oot
class AscendSiluAndMul(SiluAndMul):
    def forward_oot(self, x: torch.Tensor) -> torch.Tensor:
        return torch_npu.npu_swiglu(x.contiguous())
