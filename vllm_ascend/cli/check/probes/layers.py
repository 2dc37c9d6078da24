"""Norms, activation, rotary embedding and hyper-connections, at published sizes."""

import torch
import torch.nn.functional as F
import torch_npu

from vllm_ascend.cli.check.probes.base import ROWS, Pairs, noise, npu, probe
from vllm_ascend.cli.check.probes.reference import EPS, normed, rotary_table, rotated
from vllm_ascend.kernels.layers import hyper_connections
from vllm_ascend.kernels.layers.norm_rotary import norm_rotate_context, split_norm_rotate
from vllm_ascend.ops import activation
from vllm_ascend.ops.rotary import rotary_embedding

HEAD = 128


def rotary_inputs(size: int = HEAD) -> tuple[torch.Tensor, torch.Tensor]:
    """Positions, and their table."""
    table = rotary_table(size).bfloat16()
    return torch.randint(len(table), (ROWS,)), table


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


@probe("Clamped SwiGLU", width=4096, limit=10)
@probe("SwiGLU", width=3072)
def gated_activation(width: int, limit: float | None = None) -> Pairs:
    x, bound = 8 * noise(ROWS, width), limit or torch.inf
    gate, up = x.float().chunk(2, dim=1)
    expected = F.silu(gate.clamp(max=bound)) * up.clamp(-bound, bound)
    yield activation.swiglu(npu(x), limit), expected


@probe("Rotary: kernel, interleaved", neox=False)
@probe("Rotary: kernel, halves", neox=True)
def rotary(neox: bool) -> Pairs:
    positions, table = rotary_inputs()
    query, key = noise(ROWS, 32, HEAD), noise(ROWS, 8, HEAD)
    results = rotary_embedding.impl_fn(*map(npu, (positions, query, key)), HEAD, npu(table), neox)
    for result, x in zip(results, (query, key), strict=True):
        yield result, rotated(x, table[positions], neox)


@probe("Rotary: kernel with the QKV split and norms")
def qkv_norm_rotary() -> Pairs:
    (positions, table), qkv, weights = rotary_inputs(), noise(ROWS, 48, HEAD), noise(2, HEAD)
    inputs = npu(positions), npu(qkv.flatten(1)), npu(weights[0]), npu(weights[1]), EPS, npu(table)
    results = split_norm_rotate(*inputs, 32, 8)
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
    for result, x, weight in ((query, qkv[:, :48:2], weights[0]), (key, qkv[:, 48:52], weights[1])):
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


@probe("Kernel: hyper-connections, with 20 Sinkhorn rounds")
def streams() -> Pairs:
    given = noise(ROWS, 4, 4096), torch.randn(24, ROWS), torch.rand(3) + 0.5, torch.randn(24)
    (before, mixes, scale, base), block = map(npu, given), noise(ROWS, 4096)
    collapsed, norms = hyper_connections.collapse(before, mixes, scale, base, EPS, EPS)
    hyper_connections.balance(mixes, scale, base, norms, EPS, 2.0, 20)
    x, scales = given[0].float(), given[2].repeat_interleave(torch.tensor([4, 4, 16]))
    logits = given[1].T * x.square().mean((1, 2))[:, None].rsqrt() * scales + given[3]
    gates, matrix = logits[:, :8, None].sigmoid(), logits[:, 8:].view(-1, 4, 4).exp()
    for dim in (2, 1) * 20:
        matrix /= matrix.sum(dim, keepdim=True)
    yield collapsed, (gates[:, :4] * x).sum(1)
    yield mixes[8:], matrix.flatten(1).T
    after = hyper_connections.expand(npu(block), before, mixes)
    yield after, 2 * gates[:, 4:] * block[:, None] + matrix.mT @ x


@probe("Matrix product")
def linear() -> Pairs:
    x, weight = noise(ROWS, 1024), noise(1536, 1024)
    yield F.linear(npu(x), npu(weight)), F.linear(x.float(), weight.float())
