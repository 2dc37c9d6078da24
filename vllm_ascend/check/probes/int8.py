"""W8A8's operators, at the widths of Qwen3-32B and of Qwen3-30B-A3B's experts."""

import torch
import torch_npu

from vllm_ascend.check.probes.base import Pairs, noise, npu, probe
from vllm_ascend.check.probes.layers import EPS, ROWS, Experts, normed, swiglu
from vllm_ascend.ops.moe.routing import route
from vllm_ascend.quantization import experts, operators

HIDDEN, INTERMEDIATE = 5120, 25600
SCALE, OFFSET = 1 / 16, -9


def codes(*shape: int) -> torch.Tensor:
    return torch.randint(-127, 128, shape, dtype=torch.int8)


def laid_out(weight: torch.Tensor) -> torch.Tensor:
    operators.lay_out(on_device := npu(weight))
    return on_device


@probe("W8A8: static quantisers, fp16", static=True, dtype=torch.float16)
@probe("W8A8: static quantisers", static=True)
@probe("W8A8: dynamic quantisers, fp16", static=False, dtype=torch.float16)
@probe("W8A8: dynamic quantisers", static=False)
def quantizers(static: bool, dtype: torch.dtype = torch.bfloat16) -> Pairs:
    quantizer = operators.StaticQuantizer() if static else operators.Quantizer()
    if isinstance(quantizer, operators.StaticQuantizer):
        quantizer.set(npu([SCALE]), npu([OFFSET], torch.float32), HIDDEN, dtype)

    def compared(rows: torch.Tensor, expected: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """In bf16, whose tolerance is a little over one step."""
        if static:
            expected = expected.clamp((-128 - OFFSET) * SCALE, (127 - OFFSET) * SCALE)
        steps = rows.data.cpu().float()
        values = (steps - OFFSET) * SCALE if static else steps * rows.scale.cpu()[:, None]
        return values.bfloat16(), expected.float()

    (x, residual), (weight, bias) = (
        noise(2, ROWS, HIDDEN, dtype=dtype),
        noise(2, HIDDEN, dtype=dtype),
    )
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
    x, weight, scales = codes(ROWS, HIDDEN), codes(width, HIDDEN), (1 + torch.rand(width)) / 4e5
    sums = x.float() @ weight.float().T
    if static:
        bias = 4000 * codes(width).int()
        options, expected = {"bias": npu(bias)}, (sums + bias) * scales
        scales = operators.static_scales(scales, dtype)
    else:
        bias, by_row = noise(width, dtype=dtype), 1 + torch.rand(ROWS)
        options = {"bias": npu(bias), "pertoken_scale": npu(by_row)}
        expected = sums * scales * by_row[:, None] + bias
    inputs = npu(x), laid_out(weight), npu(scales)
    yield torch_npu.npu_quant_matmul(*inputs, output_dtype=dtype, **options), expected


@probe("W8A8 experts: too wide to fuse", local=8, hidden=128, width=5184)
@probe("W8A8 experts: only padding", local=8, hidden=256, width=128, padded=ROWS)
@probe("W8A8 experts: half of them on another rank, fp16", local=4, dtype=torch.float16)
@probe("W8A8 experts", local=8)
def int8_experts(
    local: int,
    hidden: int = 2048,
    width: int = 768,
    padded: int = 5,
    dtype: torch.dtype = torch.bfloat16,
) -> Pairs:
    def matrices(rows: int, columns: int, first: bool) -> tuple[experts.Matrices, torch.Tensor]:
        weight, scales = codes(local, rows, columns), (1 + torch.rand(local, rows)) / 100
        scales, on_device = scales * columns**-0.5, laid_out(weight)
        scales = scales.to(experts.scale_dtype(dtype, first and experts.is_fused(on_device)))
        return experts.Matrices(on_device, npu(scales)), weight * scales.float()[..., None]

    def rounded(rows: torch.Tensor) -> torch.Tensor:
        step = rows.float().abs().amax(dim=-1, keepdim=True) / 127
        return (rows / step).round() * step

    (gate_up, first), (down, second) = (
        matrices(2 * width, hidden, True),
        matrices(hidden, width, False),
    )
    x, (_, logits, padding) = noise(ROWS, hidden, dtype=dtype), Experts.inputs(padded)
    routes, local_ids = route(npu(logits), 2, True, npu(padding)), Experts(local).on_device[-1]
    result = experts.run_int8_experts(npu(x), routes, gate_up, down, local_ids)
    best, ids = logits.float().topk(2)
    shares = torch.zeros(logits.shape).scatter(1, ids, best.softmax(dim=1))[:, :local]
    outputs = rounded(swiglu(rounded(x) @ first.mT)) @ second.mT
    # In bf16, whose tolerance covers values that round to the next step between the products.
    yield result.bfloat16(), (shares.T[..., None] * outputs).sum(dim=0) * ~padding[:, None]
