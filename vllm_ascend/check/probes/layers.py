"""Norms, activation, rotary embedding and experts, at Qwen3's head size."""

import torch
import torch.nn.functional as F
import torch_npu

from vllm_ascend.check.probes.base import Pairs, noise, npu, probe
from vllm_ascend.kernels.layers.context_norm_rotary import norm_rotate_context
from vllm_ascend.kernels.layers.qkv_norm_rotary import split_norm_rotate
from vllm_ascend.ops.moe.experts import number_locally, run_experts
from vllm_ascend.ops.moe.routing import route

EPS, HEAD = 1e-6, 128
ROWS = 67  # More than the vector cores, and no multiple of them.


def normed(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return F.rms_norm(x.float(), x.shape[-1:], eps=EPS) * weight


def swiglu(x: torch.Tensor) -> torch.Tensor:
    gate, up = x.float().chunk(2, dim=-1)
    return F.silu(gate) * up


def rotary_inputs(size: int = HEAD) -> tuple[torch.Tensor, torch.Tensor]:
    """Positions, and a table of cosines then sines."""
    angles = 6 * torch.rand(500, size // 2)
    return torch.randint(500, (ROWS,)), torch.cat([angles.cos(), angles.sin()], 1).bfloat16()


def rotated(x: torch.Tensor, table_rows: torch.Tensor, neox: bool = True) -> torch.Tensor:
    """Each pair is a complex number. `x` is (rows, heads, head size)."""
    cos_sin = torch.complex(*table_rows[:, None].float().chunk(2, dim=-1))
    pairs = x.float().chunk(2, dim=-1) if neox else (x[..., ::2].float(), x[..., 1::2].float())
    turned = torch.view_as_real(torch.complex(*pairs) * cos_sin)
    return (turned.mT if neox else turned).flatten(-2)


@probe("RMS norm")
def rms_norm() -> Pairs:
    x, weight = noise(ROWS, 4096), noise(4096)
    yield torch_npu.npu_rms_norm(npu(x), npu(weight), EPS)[0], normed(x, weight)
    heads = npu(x)[:, :1024].view(ROWS, -1, HEAD)  # Strided, as a slice of QKV is.
    expected = normed(x[:, :1024].view(heads.shape), weight[:HEAD])
    yield torch_npu.npu_rms_norm(heads, npu(weight[:HEAD]), EPS)[0], expected


@probe("RMS norm with the residual add")
def add_rms_norm() -> Pairs:
    (x, residual), weight = noise(2, ROWS, 4096), noise(4096)
    result, _, total = torch_npu.npu_add_rms_norm(npu(x), npu(residual), npu(weight), EPS)
    yield result, normed(x + residual, weight)
    yield total, x + residual


@probe("SwiGLU")
def activation() -> Pairs:
    x = noise(ROWS, 3072)
    yield torch_npu.npu_swiglu(npu(x)), swiglu(x)


@probe("Rotary: npu_mrope, interleaved", neox=False, size=384)
@probe("Rotary: npu_mrope, halves", neox=True, size=384)  # Too wide for the kernel.
@probe("Rotary: kernel, interleaved", neox=False)
@probe("Rotary: kernel, halves", neox=True)
def rotary(neox: bool, size: int = HEAD) -> Pairs:
    from vllm_ascend.ops.rotary import rotary_embedding

    positions, table = rotary_inputs(size)
    query, key = noise(ROWS, 32, size), noise(ROWS, 8, size)
    results = rotary_embedding.impl_fn(*map(npu, (positions, query, key)), size, npu(table), neox)
    for result, x in zip(results, (query, key), strict=True):
        yield result, rotated(x, table[positions], neox)


@probe("Rotary: kernel with the QKV split and norms")
def qkv_norm_rotary() -> Pairs:
    (positions, table), qkv, weights = rotary_inputs(), noise(ROWS, 48, HEAD), noise(2, HEAD)
    results = split_norm_rotate(
        npu(positions),
        npu(qkv.flatten(1)),
        npu(weights[0]),
        npu(weights[1]),
        EPS,
        npu(table),
        32,
        8,
    )
    *turning, value = qkv.split([32, 8, 8], dim=1)
    for result, x, weight in zip(results, turning, weights, strict=False):
        yield result, rotated(normed(x, weight), table[positions]).flatten(1)
    yield results[2], value.flatten(1)


@probe("Rotary: kernel for gated attention, with partial M-RoPE")
def gated_qkv_norm_rotary() -> Pairs:
    (_, table), qkv, weights = rotary_inputs(64), noise(ROWS, 56, 256), noise(2, 256)
    positions, axes = torch.randint(len(table), (3, ROWS)), torch.arange(32) % 3
    inputs = npu(positions), npu(qkv.flatten(1)), npu(weights[0]), npu(weights[1]), EPS, npu(table)
    query, key, value, gate = split_norm_rotate(
        *inputs, 24, 4, npu(axes.float()), zero_centred=True, gated=True
    )
    angles = table[positions[axes.repeat(2)].T, torch.arange(64)]
    for result, x, weight in zip(
        (query, key), (qkv[:, :48:2], qkv[:, 48:52]), weights, strict=True
    ):
        turning, rest = normed(x, 1 + weight.float()).split([64, 192], dim=-1)
        yield result, torch.cat([rotated(turning, angles), rest], dim=-1).flatten(1)
    yield value, qkv[:, 52:].flatten(1)
    yield gate, qkv[:, 1:48:2].float().sigmoid().flatten(1)


@probe("Rotary: kernel for a draft's context")
def context_norm_rotary() -> Pairs:
    (positions, table), kv, weights = rotary_inputs(), noise(ROWS, 5, 2, 8, HEAD), noise(5, HEAD)
    keys, values = norm_rotate_context(npu(positions), npu(kv), npu(weights), EPS, npu(table))
    for layer, weight in enumerate(weights):
        yield keys[layer], rotated(normed(kv[:, layer, 0], weight), table[positions])
    yield values, kv[:, :, 1].transpose(0, 1)


class Experts:
    """Eight experts, of which this rank holds the first `local`."""

    def __init__(self, local: int, renormalize: bool = True) -> None:
        self.gate_up, self.down = noise(local, 256, 256) / 16, noise(local, 256, 128) / 16
        self.renormalize = renormalize
        expert_map = npu([*range(local), *[-1] * (8 - local)], torch.int32)
        local_ids = number_locally(expert_map, local) if local < 8 else None
        self.on_device = (npu(self.gate_up).mT, npu(self.down).mT, local_ids)

    @staticmethod
    def inputs(padded: int = 5) -> tuple[torch.Tensor, ...]:
        """Rows, router logits without ties, and which rows are padding. Expert 1 gets no row."""
        logits = torch.rand(ROWS, 8).argsort(dim=1).bfloat16()
        logits[:, 1] = -1
        return noise(ROWS, 256), logits, torch.arange(ROWS) >= ROWS - padded

    def run(self, x: torch.Tensor, logits: torch.Tensor, padding: torch.Tensor) -> torch.Tensor:
        return run_experts(x, route(logits, 2, self.renormalize, padding), *self.on_device)

    def reference(
        self, x: torch.Tensor, logits: torch.Tensor, padding: torch.Tensor
    ) -> torch.Tensor:
        weights, ids = logits.float().softmax(dim=1).topk(2)
        weights = weights / weights.sum(dim=1, keepdim=True) if self.renormalize else weights
        shares = torch.zeros(logits.shape).scatter(1, ids, weights)[:, : len(self.down)]
        outputs = swiglu(x.float() @ self.gate_up.float().mT) @ self.down.float().mT
        return (shares.T[..., None] * outputs).sum(dim=0) * ~padding[:, None]


@probe("Experts: only padding, as on an idle rank", local=8, padded=ROWS)
@probe("Experts: half of them on another rank", local=4, renormalize=False)
@probe("Experts: routing and grouped matmul", local=8)
def experts(local: int, renormalize: bool = True, padded: int = 5) -> Pairs:
    layer, inputs = Experts(local, renormalize), Experts.inputs(padded)
    yield layer.run(*map(npu, inputs)), layer.reference(*inputs)


@probe("Matrix product")
def linear() -> Pairs:
    x, weight = noise(ROWS, 1024), noise(1536, 1024)
    yield F.linear(npu(x), npu(weight)), F.linear(x.float(), weight.float())
