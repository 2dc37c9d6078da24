"""Latent and sparse attention at published head counts, called by the plugin's own backends."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from typing_extensions import override
from vllm.utils.torch_utils import set_default_torch_dtype

from vllm_ascend.attention.backend import Step
from vllm_ascend.attention.latent import fused, int8, sparse
from vllm_ascend.attention.latent.inputs_kernel import store_and_rotate
from vllm_ascend.attention.latent.layer import Plane
from vllm_ascend.attention.latent.limits import INDEX_SIZE, LATENT_SIZE, ROPE_SIZE
from vllm_ascend.cli.check.probes import graphs
from vllm_ascend.cli.check.probes.attention import Buffers, Requests, host_lengths, one_step, places
from vllm_ascend.cli.check.probes.base import Pairs, captured, noise, npu, probe
from vllm_ascend.cli.check.probes.caches import allocate_planes
from vllm_ascend.cli.check.probes.reference import (
    EPS,
    end_rotated,
    good_picks,
    normed,
    rotary_table,
)
from vllm_ascend.device.chips import BLOCK_SIZE

SIZES = LATENT_SIZE, ROPE_SIZE, INDEX_SIZE
GLM = dict(qk_nope_head_dim=192, v_head_dim=256)


def planes_holding(contents: list[Tensor]) -> list[Tensor]:
    def make_planes() -> list[Plane]:
        planes = [Plane(str(index), content.shape[-1]) for index, content in enumerate(contents)]
        planes[0].dtype = contents[0].dtype
        return planes

    planes = allocate_planes(make_planes, len(contents[0]), contents[-1].dtype)
    return [plane.kv_cache.copy_(content) for plane, content in zip(planes, contents, strict=True)]


def quantized(latents: Tensor) -> tuple[Tensor, Tensor]:
    """The codes, and a scale for each 128 of them."""
    tiles = latents.float().unflatten(-1, (-1, 128))
    scales = tiles.abs().amax(-1) / 127
    return (tiles / scales[..., None]).nan_to_num().round().flatten(-2).to(torch.int8), scales


def packed(codes: Tensor, k_pe: Tensor, scales: Tensor) -> Tensor:
    return torch.cat([codes, k_pe.view(torch.int8), scales.view(torch.int8)], dim=-1)


def uneven_tiles(latents: Tensor) -> Tensor:
    """Gives each tile another size, so that one tile's scale does not fit the next."""
    return latents * torch.tensor([1, 0.125, 2, 0.5]).repeat_interleave(128).to(latents.dtype)


@dataclass(eq=False)
class LatentLayer:
    """One layer with a random cache. It is also the builder from which a graph takes lengths."""

    heads: int = 16
    qk_nope_head_dim: int = 128
    v_head_dim: int = 128
    dtype: torch.dtype = torch.bfloat16
    width: int = 4  # Blocks for each of 8 requests. Some are shared.
    token_budget: int = 512
    kind: type = fused.FusedLatentAttention
    causal: bool = True
    reach: tuple[int, int] | None = None

    def __post_init__(self) -> None:
        self.cache = [noise(4 * self.width, BLOCK_SIZE, size, dtype=self.dtype) for size in SIZES]
        self.block_table = torch.stack(
            [torch.randperm(4 * self.width)[: self.width] for _ in range(8)]
        )
        shape = self.heads, self.qk_nope_head_dim + self.v_head_dim, LATENT_SIZE
        self.weight = noise(*shape, dtype=self.dtype) * LATENT_SIZE**-0.5
        with set_default_torch_dtype(self.dtype):
            scale = (self.qk_nope_head_dim + ROPE_SIZE) ** -0.5
            self.impl = self.kind(self.heads, scale, self.qk_nope_head_dim, self.v_head_dim)
        self.impl.reach = self.reach
        self.buffers = Buffers(self.block_table)
        self._kv_b_weight = npu(self.weight.flatten(0, 1))
        self.planes = planes_holding(self.stored_cache())
        self.key_up = self.impl.key_up_of(npu(self.weight[:, : self.qk_nope_head_dim])).contiguous()
        self.value_up = npu(self.weight[:, self.qk_nope_head_dim :].mT.contiguous())

    def stored_cache(self) -> list[Tensor]:
        return self.cache if self.impl.is_sparse else self.cache[:2]

    def with_spare_heads(self, query: Tensor) -> Tensor:
        return F.pad(query, (0, 0, 0, self.impl.padded_heads - self.heads)).contiguous()

    def kv_b_proj(self, latents: Tensor) -> tuple[Tensor, None]:
        return F.linear(latents, self._kv_b_weight), None

    def queries(self, rows: int) -> Tensor:
        """Large, so that attention is sharp and one wrong key shows."""
        return 2 * noise(rows, self.heads, self.qk_nope_head_dim + ROPE_SIZE, dtype=self.dtype)

    def parts(self, query: Tensor) -> list[Tensor]:
        """As our kernel hands a query on."""
        return [self.with_spare_heads(part) for part in query.tensor_split([-ROPE_SIZE], dim=2)]

    def schedule(self: Any, requests: Requests) -> None:
        self.latest = fused.LatentMetadata(
            self,
            self.buffers.table,
            *host_lengths(requests, self.causal),
            token_budget=self.token_budget,
        )

    def attend(self: Any, query: Tensor) -> Tensor:
        return self.impl.attend(self, *self.parts(query), self.latest)

    def entries(self, request: int, length: int) -> list[Tensor]:
        return [
            plane[self.block_table[request]].flatten(0, 1)[:length].float() for plane in self.cache
        ]

    def reference(self, query: Tensor, requests: Requests, chosen: Tensor | None = None) -> Tensor:
        """The absorbed form's algebra in fp32, which needs no keys for each head."""
        key_up, value_up = self.weight.float().split(
            [self.qk_nope_head_dim, self.v_head_dim], dim=1
        )
        outputs = []
        start = 0
        for request, (rows, length) in enumerate(requests):
            latents, k_pe, _ = self.entries(request, length)
            own_query = query[start : start + rows].float()
            q_nope, q_pe = own_query.split([self.qk_nope_head_dim, ROPE_SIZE], dim=2)
            scores = torch.einsum("tnp,npl->tnl", q_nope, key_up) @ latents.T + q_pe @ k_pe.T
            ahead = torch.arange(length) - torch.arange(length - rows, length)[:, None]
            before, after = self.reach or (length, 0 if self.causal else length)
            seen = (-before <= ahead) & (ahead <= after)
            if chosen is not None:
                picks = chosen[start : start + rows, 0].long() % (length + 1)  # -1 is the last.
                seen &= torch.zeros(rows, length + 1).scatter(1, picks, 1)[:, :-1].bool()
            weights = (scores * self.impl.scale).masked_fill(~seen[:, None], -torch.inf).softmax(-1)
            outputs.append(torch.einsum("tnl,nvl->tnv", weights @ latents, value_up))
            start += rows
        return torch.cat(outputs)


@dataclass(eq=False)
class SparseLayer(LatentLayer):
    kind: type = sparse.SparseLatentAttention


@dataclass(eq=False)
class Int8SparseLayer(LatentLayer):
    kind: type = int8.Int8SparseAttention

    @override
    def stored_cache(self) -> list[Tensor]:
        """It leaves in `cache` the latents that the codes stand for."""
        latents, k_pe, index_keys = self.cache
        codes, scales = quantized(uneven_tiles(latents))
        self.cache[0] = (codes * scales.repeat_interleave(128, dim=-1)).to(self.dtype)
        return [packed(codes, k_pe, scales), index_keys]

    @override
    def parts(self, query: Tensor) -> list[Tensor]:
        query = self.with_spare_heads(query)
        return [query, query[..., -ROPE_SIZE:]]


VERIFIED = [(4, 4), (1, 129), (16, 300)]
BLOCKS = [(8, 8), (8, 131), (8, 500)]
CASES: dict[str, tuple[Requests, dict[str, Any]]] = {
    "1 to 16 rows for each request": (VERIFIED, {}),
    "decode alone, without a mask": ([(1, 1), (1, 128), (1, 512)], {}),
    "a draft's block, not causal": (BLOCKS, dict(heads=4, causal=False)),
    "a draft's window, not causal": (BLOCKS, dict(heads=4, reach=(5, 5))),
    "a draft's window, causal": (BLOCKS, dict(heads=4, reach=(199, 0))),
    "one head": (VERIFIED, dict(heads=1)),
    "128 heads": (VERIFIED, dict(heads=128)),
    "20 heads of 256": (VERIFIED, dict(heads=20, **GLM)),
    "prefills in pieces, fp16": ([(17, 17), (200, 400)], dict(heads=2, dtype=torch.float16)),
    "expanded, beside decodes": ([(1, 70), (192, 192), (200, 330)], dict(heads=5)),
    "expanded, in several calls": ([(200, 900)], dict(heads=4, width=8, token_budget=200)),
}
for case, (batch, sizes) in CASES.items():
    probe(f"Latent attention: {case}", LatentLayer, batch, **sizes)(one_step)
probe("Graph: updates of latent attention", LatentLayer, layers=1)(graphs.updates)
probe(
    "Graph: updates of latent attention, over many keys",
    LatentLayer,
    layers=1,
    steps=graphs.LONG_STEPS,
    heads=4,
    width=100,
)(graphs.updates)


LARGEST = dict(topk=2048, heads=128, width=24)
GLM_FP16 = dict(index_heads=32, dtype=torch.float16, **GLM)


@probe("Sparse attention, int8 cache: 2048 of 3000 keys, 128 heads", Int8SparseLayer, **LARGEST)
@probe("Sparse attention, int8 cache: 5 heads, fp16", Int8SparseLayer, heads=5, **GLM_FP16)
@probe("Sparse attention, int8 cache: padded batches in one graph", Int8SparseLayer)
@probe("Sparse attention: 2048 of 3000 keys, 128 heads", SparseLayer, **LARGEST)
@probe("Sparse attention: 32 indexer heads, fp16", SparseLayer, **GLM_FP16)
@probe("Sparse attention: padded batches in one graph", SparseLayer)
def sparse_attention(
    layer_class: type[LatentLayer], topk: int = 64, index_heads: int = 64, **shape: Any
) -> Pairs:
    """The official plugin runs its own builds of these operators for GLM, so this tries CANN's."""
    layer = layer_class(**shape)
    rows = 24
    query = layer.queries(rows)
    index_query = noise(rows, index_heads, INDEX_SIZE, dtype=layer.dtype)
    weights = noise(rows, index_heads, dtype=layer.dtype)
    q_nope, q_pe = layer.parts(npu(query))
    device_index_query = npu(index_query)
    device_weights = npu(weights)
    step = Step(layer.buffers.load([(3, 9)] * 8))

    def attend() -> tuple[Tensor, Tensor]:
        chosen = sparse.best_keys(
            device_index_query, device_weights, layer.planes[-1], sparse.Batch.of(step), topk
        )
        return chosen, layer.impl.attend(layer, q_nope, q_pe, step, chosen)

    graph, (chosen, result) = captured(attend)
    for requests in ([(4, layer.width * BLOCK_SIZE - 72), (1, 1), (17, topk + 9)], [(2, 130)]):
        layer.buffers.load(requests)
        graph.replay()
        for row, (request, position) in enumerate(places(requests)):
            keys = layer.entries(request, position + 1)[2]
            picks = chosen[row, 0].cpu()
            yield good_picks(index_query[row], weights[row], keys, picks[: len(keys)], topk)
        expected = layer.reference(query, requests, chosen.cpu())
        yield result[: len(expected)], expected
        yield result[len(expected) :], torch.zeros(result[len(expected) :].shape)


@probe("Kernel: latent attention's inputs, int8 cache", heads=20, nope_dim=192, is_int8=True)
@probe("Kernel: latent attention's inputs, 20 heads of 256", heads=20, nope_dim=192)
@probe("Kernel: latent attention's inputs")
def latent_inputs(heads: int = 128, nope_dim: int = 128, is_int8: bool = False) -> Pairs:
    slots = torch.tensor([5, -1, 255, 128, 0])
    positions = torch.tensor([3, 0, 99, 7, 50, 1])
    cos_sin_cache = rotary_table(ROPE_SIZE).bfloat16()
    weight = uneven_tiles(noise(LATENT_SIZE))
    query = noise(6, heads, nope_dim + ROPE_SIZE)
    qkv_lora = noise(6, 624)  # kv is a strided slice of this, after 48 values of q_c.
    index_key = noise(6, 128)
    cache = [noise(2, BLOCK_SIZE, size) for size in SIZES]
    if is_int8:
        qkv_lora[2, 48 : 48 + 128] = 0  # A tile of zeros has no largest value to scale by.
        codes, scales = quantized(cache[0])
        cache = [packed(codes, cache[1], scales), cache[2]]
    planes = planes_holding(cache)
    q_nope, q_pe = store_and_rotate(
        npu(positions),
        npu(cos_sin_cache),
        npu(query),
        kv=npu(qkv_lora)[:, 48:],
        weight=npu(weight),
        eps=EPS,
        slot_mapping=npu(slots),
        planes=planes,
        index_key=npu(index_key),
    )
    cos_sin = cos_sin_cache[positions]
    padded_query = F.pad(end_rotated(query, cos_sin), (0, 0, 0, q_nope.shape[1] - heads))
    yield q_nope, padded_query if is_int8 else padded_query[..., :nope_dim]
    yield q_pe, padded_query[..., nope_dim:]
    k_pe = end_rotated(qkv_lora[:, None, -ROPE_SIZE:], cos_sin)[:, 0]
    kv_c = normed(qkv_lora[:, 48:-ROPE_SIZE], weight)
    written = [kv_c.bfloat16(), k_pe.bfloat16(), index_key]
    if is_int8:
        codes, scales = quantized(kv_c)
        written = [packed(codes, written[1], scales), index_key]
    for plane, expected, rows in zip(planes, cache, written, strict=True):
        expected.flatten(0, 1)[slots[slots >= 0]] = rows[:5][slots >= 0]
        if plane.dtype == torch.int8:
            yield from _packed_pairs(plane.cpu(), expected)
        else:
            yield plane, expected


def _packed_pairs(rows: Tensor, expected: Tensor) -> Pairs:
    sizes = [LATENT_SIZE, 2 * ROPE_SIZE, 16]
    codes, k_pe, scales = rows.split(sizes, dim=-1)
    expected_codes, expected_k_pe, expected_scales = expected.split(sizes, dim=-1)
    yield k_pe.view(torch.bfloat16), expected_k_pe.view(torch.bfloat16)
    yield scales.view(torch.float32), expected_scales.view(torch.float32)
    # A near-tie may round either way. Rounding towards zero would move half of the codes.
    steps = (codes.int() - expected_codes.int()).abs()
    yield steps.max() <= 1, True
    yield steps.sum() <= 8, True
