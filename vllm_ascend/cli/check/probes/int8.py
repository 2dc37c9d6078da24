"""W8A8's operators, at the widths of Qwen3-32B."""

import torch
import torch_npu
from torch import Tensor
from vllm.model_executor.layers.fusion.quant_activation import QuantizedActivation

from vllm_ascend.cli.check.probes.base import ROWS, Pairs, noise, npu, probe
from vllm_ascend.cli.check.probes.reference import EPS, normed, swiglu
from vllm_ascend.quantization import operators

HIDDEN = 5120
INTERMEDIATE = 25600
# The range of a static input.
SCALE = 1 / 16
OFFSET = -9


def codes(*shape: int) -> Tensor:
    return torch.randint(-127, 128, shape, dtype=torch.int8)


def laid_out(weight: Tensor) -> Tensor:
    on_device = npu(weight)
    operators.lay_out(on_device)
    return on_device


@probe("W8A8: static quantisers, fp16", static=True, dtype=torch.float16)
@probe("W8A8: static quantisers", static=True)
@probe("W8A8: dynamic quantisers, fp16", static=False, dtype=torch.float16)
@probe("W8A8: dynamic quantisers", static=False)
def quantizers(static: bool, dtype: torch.dtype = torch.bfloat16) -> Pairs:
    quantizer = operators.StaticQuantizer() if static else operators.Quantizer()
    if isinstance(quantizer, operators.StaticQuantizer):
        quantizer.set(npu([SCALE]), npu([OFFSET], torch.float32), HIDDEN, dtype)

    def compared(rows: QuantizedActivation, expected: Tensor) -> tuple[Tensor, Tensor]:
        """The result is given in bf16, whose tolerance is a little over one step."""
        if static:
            expected = expected.clamp((-128 - OFFSET) * SCALE, (127 - OFFSET) * SCALE)
        steps = rows.data.cpu().float()
        values = (steps - OFFSET) * SCALE if static else steps * rows.scale.cpu()[:, None]
        return values.bfloat16(), expected.float()

    x, residual = noise(2, ROWS, HIDDEN, dtype=dtype)
    weight, bias = noise(2, HIDDEN, dtype=dtype)
    yield compared(quantizer(npu(x)), x)
    for shift in (None, bias):
        on_device = None if shift is None else npu(shift)
        rows, total = quantizer.add_norm(npu(x), npu(residual), npu(weight), on_device, EPS)
        yield compared(rows, normed(x + residual, weight) + (0 if shift is None else shift))
        yield total, x + residual
    gate_up = noise(ROWS, 2 * INTERMEDIATE, dtype=dtype)
    yield compared(quantizer.swiglu(npu(gate_up)), swiglu(gate_up))


@probe("W8A8: weights in the NZ layout")
def layout() -> Pairs:
    for weight in (codes(1536, 2048), codes(4, 1536, 2048)):
        yield torch.tensor(torch_npu.get_npu_format(laid_out(weight))), operators.NZ


@probe("W8A8: static product, fp16", static=True, dtype=torch.float16)
@probe("W8A8: static product", static=True)
@probe("W8A8: dynamic product, fp16", static=False, dtype=torch.float16)
@probe("W8A8: dynamic product, plain layout", static=False, width=1000)
@probe("W8A8: dynamic product", static=False)
def product(static: bool, dtype: torch.dtype = torch.bfloat16, width: int = 1280) -> Pairs:
    x = codes(ROWS, HIDDEN)
    weight = codes(width, HIDDEN)
    scales = (1 + torch.rand(width)) / 4e5
    sums = x.float() @ weight.float().T
    if static:
        bias = 4000 * codes(width).int()
        options = {"bias": npu(bias)}
        expected = (sums + bias) * scales
        scales = operators.static_scales(scales, dtype)
    else:
        bias = noise(width, dtype=dtype)
        row_scales = 1 + torch.rand(ROWS)
        options = {"bias": npu(bias), "pertoken_scale": npu(row_scales)}
        expected = sums * scales * row_scales[:, None] + bias
    output = torch_npu.npu_quant_matmul(
        npu(x), laid_out(weight), npu(scales), output_dtype=dtype, **options
    )
    yield output, expected
