"""Rows into int8, alone or as the end of a norm or of SwiGLU, and weights into their layout."""

from typing import Any

import torch
import torch_npu
from torch import Tensor
from vllm.model_executor.layers.fusion.quant_activation import QuantizedActivation
from vllm.model_executor.utils import refill_derived

NZ = 29  # ACL_FORMAT_FRACTAL_NZ


def fills_tiles(weight: Tensor) -> bool:
    return weight.shape[-2] % 16 == weight.shape[-1] % 32 == 0


def lay_out(weight: Tensor) -> None:
    """From (N, K) to (K, N), in the cube units' tiles. Two steps, so that one copy is extra."""
    weight.data = weight.data.mT.contiguous()
    if fills_tiles(weight) and not weight.is_meta:
        # Without this the cast only warns, and keeps the plain layout (FormatCastKernelNpu.cpp).
        torch.npu.config.allow_internal_format = True
        weight.data = torch_npu.npu_format_cast(weight.data, NZ)


def static_scales(scales: Tensor, dtype: torch.dtype) -> Tensor:
    """For fp16 a product without row scales takes fp32's bits, in an int64."""
    return scales.view(torch.int32).long() if dtype == torch.float16 else scales


class Quantizer:
    """Gives each row a scale of its own. Two quantizers with one `key` give the same result."""

    key: Any = "dynamic"

    def __call__(self, x: Tensor) -> QuantizedActivation:
        codes, scales = torch_npu.npu_dynamic_quant(x)
        return self._result(codes, scales, x)

    def add_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float
    ) -> tuple[QuantizedActivation, Tensor]:
        codes, _, total, scales, _ = torch_npu.npu_add_rms_norm_dynamic_quant(
            x, residual, weight, beta=bias, epsilon=epsilon
        )
        return self._result(codes, scales, x), total

    def swiglu(self, x: Tensor) -> QuantizedActivation:
        if x.shape[-1] % 64:  # ops-nn's page for aclnnDequantSwigluQuantV2.
            return self(torch_npu.npu_swiglu(x))
        mode = self._swiglu_mode()
        codes, scales = torch_npu.npu_dequant_swiglu_quant(x, activate_left=True, **mode)
        return self._result(codes, scales, x)

    def _swiglu_mode(self) -> dict[str, Any]:
        return {"quant_mode": 1}

    def _result(self, codes: Tensor, scales: Tensor | None, x: Tensor) -> QuantizedActivation:
        return QuantizedActivation(codes, scales, x.dtype, codes.shape, self.key)


class StaticQuantizer(Quantizer):
    """`round(x / scale + offset)`. Each operator wants the two numbers in a form of its own."""

    def set(self, scale: Tensor, offset: Tensor, width: int, dtype: torch.dtype) -> None:
        """Both are fp32 of one element. A reload writes into what a graph may have captured."""
        wide = dtype == torch.float16
        forms = {
            "factors": (1 / scale).to(dtype).repeat(width),
            "offsets": offset.to(dtype).repeat(width),
            "norm_scales": scale.to(torch.float32 if wide else dtype).repeat(width),
            "norm_offsets": offset.to(torch.int32 if wide else dtype).repeat(width),
            "scale": scale.clone(),
            "offset": offset.clone(),
        }
        for name, form in forms.items():
            refill_derived(self, name, form)
        self.key = None if scale.is_meta else repr(torch.cat([scale, offset]).tolist())

    def __call__(self: Any, x: Tensor) -> QuantizedActivation:
        codes = torch_npu.npu_quantize(x, self.factors, self.offsets, torch.qint8, -1, False)
        return self._result(codes, None, x)

    def add_norm(
        self: Any, x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float
    ) -> tuple[QuantizedActivation, Tensor]:
        codes, _, total = torch_npu.npu_add_rms_norm_quant(
            x, residual, weight, self.norm_scales, self.norm_offsets, bias, epsilon=epsilon
        )
        return self._result(codes, None, x), total

    def _swiglu_mode(self: Any) -> dict[str, Any]:
        return {"quant_scale": self.scale, "quant_offset": self.offset}
