"""Rows into int8, alone or as the end of a norm or of SwiGLU, and weights into their layout."""

from typing import Any

import torch
import torch_npu
from torch import Tensor
from vllm.model_executor.layers.fusion.quant_activation import QuantizedActivation
from vllm.model_executor.utils import refill_derived

NZ = 29  # ACL_FORMAT_FRACTAL_NZ


def fills_tiles(weight: Tensor) -> bool:
    return weight.shape[-2] % 16 == 0 and weight.shape[-1] % 32 == 0


def lay_out(weight: Tensor) -> None:
    """Turns (N, K) into (K, N), in the cube units' tiles.

    It takes two steps, so that only one extra copy is held at a time.
    """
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

    # It stands where vLLM has a QuantKey, which cannot tell two calibrated ranges apart.
    key: Any = "dynamic"
    swiglu_options: dict[str, int | Tensor] = {"quant_mode": 1}

    def __call__(self, x: Tensor) -> QuantizedActivation:
        x_q, scales = torch_npu.npu_dynamic_quant(x)
        return self._result(x_q, scales, x.dtype)

    def add_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float
    ) -> tuple[QuantizedActivation, Tensor]:
        x_q, _, residual, scales, _ = torch_npu.npu_add_rms_norm_dynamic_quant(
            x, residual, weight, beta=bias, epsilon=epsilon
        )
        return self._result(x_q, scales, x.dtype), residual

    def swiglu(self, x: Tensor) -> QuantizedActivation:
        if x.shape[-1] % 64:  # The limit is from ops-nn's page for aclnnDequantSwigluQuantV2.
            return self(torch_npu.npu_swiglu(x))
        x_q, scales = torch_npu.npu_dequant_swiglu_quant(
            x, activate_left=True, **self.swiglu_options
        )
        return self._result(x_q, scales, x.dtype)

    def _result(
        self, x_q: Tensor, scales: Tensor | None, dtype: torch.dtype
    ) -> QuantizedActivation:
        return QuantizedActivation(
            data=x_q, scale=scales, orig_dtype=dtype, orig_shape=x_q.shape, quant_key=self.key
        )


class StaticQuantizer(Quantizer):
    """`round(x / scale + offset)`. Each operator wants the two numbers in a form of its own."""

    factors: Tensor
    offsets: Tensor
    norm_scales: Tensor
    norm_offsets: Tensor
    scale: Tensor
    offset: Tensor

    def set(self, scale: Tensor, offset: Tensor, width: int, dtype: torch.dtype) -> None:
        """Both are fp32 of one element. A reload writes into what a graph may have captured."""
        is_fp16 = dtype == torch.float16
        forms = {
            "factors": (1 / scale).to(dtype).repeat(width),
            "offsets": offset.to(dtype).repeat(width),
            "norm_scales": scale.to(torch.float32 if is_fp16 else dtype).repeat(width),
            "norm_offsets": offset.to(torch.int32 if is_fp16 else dtype).repeat(width),
            "scale": scale.clone(),
            "offset": offset.clone(),
        }
        for name, form in forms.items():
            refill_derived(self, name, form)
        self.swiglu_options = {"quant_scale": self.scale, "quant_offset": self.offset}
        self.key = None if scale.is_meta else repr(torch.cat([scale, offset]).tolist())

    def __call__(self, x: Tensor) -> QuantizedActivation:
        x_q = torch_npu.npu_quantize(
            x, self.factors, self.offsets, torch.qint8, axis=-1, div_mode=False
        )
        return self._result(x_q, None, x.dtype)

    def add_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float
    ) -> tuple[QuantizedActivation, Tensor]:
        x_q, _, residual = torch_npu.npu_add_rms_norm_quant(
            x, residual, weight, self.norm_scales, self.norm_offsets, bias, epsilon=epsilon
        )
        return self._result(x_q, None, x.dtype), residual
