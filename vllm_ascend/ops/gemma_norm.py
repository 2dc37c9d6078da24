"""Gemma's RMS norm, which multiplies by 1 + weight. The hybrids use it."""

from typing import Any

import torch
from typing_extensions import override
from vllm import ir
from vllm.model_executor.layers.layernorm import GemmaRMSNorm


@GemmaRMSNorm.register_oot
class AscendGemmaNorm(GemmaRMSNorm):
    """The vendor's fused norms want the factor in the input's dtype, not in fp32 as vLLM has it."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.gamma = torch.ones_like(self.weight)

    def process_weights_after_loading(self) -> None:
        # A reload must write into the tensor that graphs have captured.
        torch.add(self.weight.data, 1, out=self.gamma)

    @override
    def forward_oot(
        self, x: torch.Tensor, residual: torch.Tensor | None = None
    ) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
        if residual is None:
            return ir.ops.rms_norm(x, self.gamma, self.variance_epsilon)
        return ir.ops.fused_add_rms_norm(x, residual, self.gamma, self.variance_epsilon)
