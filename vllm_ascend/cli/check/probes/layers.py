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
    """Positions, and the cosines and sines that they index."""
    cos_sin_cache = rotary_table(size).bfloat16()
    return torch.randint(len(cos_sin_cache), (ROWS,)), cos_sin_cache


@probe("RMS norm")
def rms_norm() -> Pairs:
    x = noise(ROWS, 4096)
    weight = noise(4096)
    yield torch_npu.npu_rms_norm(npu(x), npu(weight), EPS)[0], normed(x, weight)
    heads = npu(x)[:, :1024].view(ROWS, -1, HEAD)  # Strided, as a slice of QKV is.
    expected = normed(x[:, :1024].view(heads.shape), weight[:HEAD])
    yield torch_npu.npu_rms_norm(heads, npu(weight[:HEAD]), EPS)[0], expected


@probe("RMS norm with the residual add")
def add_rms_norm() -> Pairs:
    x, residual = noise(2, ROWS, 4096)
    weight = noise(4096)
    result, _, total = torch_npu.npu_add_rms_norm(npu(x), npu(residual), npu(weight), EPS)
    yield result, normed(x + residual, weight)
    yield total, x + residual


@probe("Clamped SwiGLU, scaled and shifted", width=3072, limit=7, alpha=1.702, beta=1)
@probe("Clamped SwiGLU", width=4096, limit=10)
@probe("SwiGLU", width=3072)
def gated_activation(
    width: int, limit: float | None = None, alpha: float = 1, beta: float = 0
) -> Pairs:
    x = 8 * noise(ROWS, width)
    bound = limit or torch.inf
    gate, up = x.float().chunk(2, dim=1)
    expected = F.silu(alpha * gate.clamp(max=bound)) / alpha * (up.clamp(-bound, bound) + beta)
    yield activation.swiglu(npu(x), limit, alpha, beta), expected


@probe("Rotary: kernel, interleaved", neox=False)
@probe("Rotary: kernel, halves", neox=True)
def rotary(neox: bool) -> Pairs:
    positions, cos_sin_cache = rotary_inputs()
    query, key = noise(ROWS, 32, HEAD), noise(ROWS, 8, HEAD)
    results = rotary_embedding.impl_fn(
        npu(positions), npu(query), npu(key), HEAD, npu(cos_sin_cache), neox
    )
    for result, x in zip(results, (query, key), strict=True):
        yield result, rotated(x, cos_sin_cache[positions], neox)


@probe("Rotary: kernel with the QKV split and norms")
def qkv_norm_rotary() -> Pairs:
    positions, cos_sin_cache = rotary_inputs()
    qkv = noise(ROWS, 48, HEAD)
    q_weight, k_weight = noise(2, HEAD)
    results = split_norm_rotate(
        npu(positions),
        npu(qkv.flatten(1)),
        npu(q_weight),
        npu(k_weight),
        EPS,
        npu(cos_sin_cache),
        32,
        8,
    )
    query, key, value = qkv.split([32, 8, 8], dim=1)
    yield results[0], rotated(normed(query, q_weight), cos_sin_cache[positions]).flatten(1)
    yield results[1], rotated(normed(key, k_weight), cos_sin_cache[positions]).flatten(1)
    yield results[2], value.flatten(1)


@probe("Rotary: kernel for gated attention, with partial M-RoPE")
def gated_qkv_norm_rotary() -> Pairs:
    _, cos_sin_cache = rotary_inputs(64)
    qkv = noise(ROWS, 56, 256)
    q_weight, k_weight = noise(2, 256)
    positions = torch.randint(len(cos_sin_cache), (3, ROWS))
    axes = torch.arange(32) % 3
    query, key, value, gate = split_norm_rotate(
        npu(positions),
        npu(qkv.flatten(1)),
        npu(q_weight),
        npu(k_weight),
        EPS,
        npu(cos_sin_cache),
        24,
        4,
        npu(axes.float()),
        zero_centred=True,
        gated=True,
    )
    angles = cos_sin_cache[positions[axes.repeat(2)].T, torch.arange(64)]
    for result, x, weight in ((query, qkv[:, :48:2], q_weight), (key, qkv[:, 48:52], k_weight)):
        turning, rest = normed(x, 1 + weight.float()).split([64, 192], dim=-1)
        yield result, torch.cat([rotated(turning, angles), rest], dim=-1).flatten(1)
    yield value, qkv[:, 52:].flatten(1)
    yield gate, qkv[:, 1:48:2].float().sigmoid().flatten(1)


@probe("Rotary: kernel for a draft's context")
def context_norm_rotary() -> Pairs:
    positions, cos_sin_cache = rotary_inputs()
    kv = noise(ROWS, 5, 2, 8, HEAD)
    weights = noise(5, HEAD)
    keys, values = norm_rotate_context(
        npu(positions), npu(kv), npu(weights), EPS, npu(cos_sin_cache)
    )
    for layer, weight in enumerate(weights):
        yield keys[layer], rotated(normed(kv[:, layer, 0], weight), cos_sin_cache[positions])
    yield values, kv[:, :, 1].transpose(0, 1)


@probe("Kernel: hyper-connections, with 20 Sinkhorn rounds")
def streams() -> Pairs:
    residual = noise(ROWS, 4, 4096)
    host_mixes = torch.randn(24, ROWS)
    host_scale = torch.rand(3) + 0.5
    host_base = torch.randn(24)
    block = noise(ROWS, 4096)
    before, mixes, scale, base = map(npu, (residual, host_mixes, host_scale, host_base))
    collapsed, norms = hyper_connections.collapse(before, mixes, scale, base, EPS, EPS)
    hyper_connections.balance(mixes, scale, base, norms, EPS, 2.0, 20)
    x = residual.float()
    scales = host_scale.repeat_interleave(torch.tensor([4, 4, 16]))
    logits = host_mixes.T * x.square().mean((1, 2))[:, None].rsqrt() * scales + host_base
    gates = logits[:, :8, None].sigmoid()
    matrix = logits[:, 8:].view(-1, 4, 4).exp()
    for dim in (2, 1) * 20:
        matrix /= matrix.sum(dim, keepdim=True)
    yield collapsed, (gates[:, :4] * x).sum(1)
    yield mixes[8:], matrix.flatten(1).T
    after = hyper_connections.expand(npu(block), before, mixes)
    yield after, 2 * gates[:, 4:] * block[:, None] + matrix.mT @ x


@probe("Matrix product")
def linear() -> Pairs:
    x = noise(ROWS, 1024)
    weight = noise(1536, 1024)
    yield F.linear(npu(x), npu(weight)), F.linear(x.float(), weight.float())
