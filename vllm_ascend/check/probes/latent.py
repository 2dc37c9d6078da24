"""Latent and sparse attention at published head counts, called by the plugin's own backends."""

import itertools
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from vllm.utils.torch_utils import set_default_torch_dtype

from vllm_ascend.attention.latent import fused, sparse
from vllm_ascend.attention.latent.limits import INDEX_SIZE, LATENT_SIZE, ROPE_SIZE
from vllm_ascend.check.probes import graphs
from vllm_ascend.check.probes.attention import Requests
from vllm_ascend.check.probes.base import Pairs, noise, npu, probe
from vllm_ascend.device.chips import BLOCK_SIZE
from vllm_ascend.kernels.layers.latent_inputs import store_and_rotate

VERIFIED = [(4, 4), (1, 129), (16, 300)]
GLM = dict(plain_size=192, value_size=256)


@dataclass(eq=False)
class LatentLayer:
    """One layer with a random cache. It is also the builder from which a graph takes lengths."""

    heads: int = 16
    plain_size: int = 128
    value_size: int = 128
    dtype: torch.dtype = torch.bfloat16
    width: int = 4  # Blocks for each of 8 requests. Some are shared.
    token_budget: int = 512
    kind: type = fused.FusedLatentAttention

    def __post_init__(self) -> None:
        sizes = LATENT_SIZE, ROPE_SIZE, INDEX_SIZE
        self.cache = [noise(4 * self.width, BLOCK_SIZE, size, dtype=self.dtype) for size in sizes]
        self.table = torch.stack([torch.randperm(4 * self.width)[: self.width] for _ in range(8)])
        shape = self.heads, self.plain_size + self.value_size, LATENT_SIZE
        self.weight = noise(*shape, dtype=self.dtype) * LATENT_SIZE**-0.5
        with set_default_torch_dtype(self.dtype):
            self.impl = self.kind(
                num_heads=self.heads,
                scale=(self.plain_size + ROPE_SIZE) ** -0.5,
                qk_nope_head_dim=self.plain_size,
                v_head_dim=self.value_size,
            )
        self.device_table, self._joint = npu(self.table.int()), npu(self.weight.flatten(0, 1))
        self.planes = [*map(npu, self.cache[: 2 + self.impl.is_sparse])]
        self.key_up = npu(self._padded(self.weight[:, : self.plain_size], dim=0))
        self.value_up = npu(self.weight[:, self.plain_size :].mT.contiguous())

    def _padded(self, tensor: torch.Tensor, dim: int) -> torch.Tensor:
        spare = self.impl.padded_heads - self.heads
        return F.pad(tensor, (0, 0) * (2 - dim) + (0, spare)).contiguous()

    def kv_b_proj(self, latents: torch.Tensor) -> tuple[torch.Tensor, None]:
        return F.linear(latents, self._joint), None

    def queries(self, rows: int) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """On the host, and as our kernel hands them on. Large, so that a wrong key shows."""
        query = 2 * noise(rows, self.heads, self.plain_size + ROPE_SIZE, dtype=self.dtype)
        parts = query.split([self.plain_size, ROPE_SIZE], dim=2)
        return query, [npu(self._padded(part, dim=1)) for part in parts]

    def schedule(self, requests: Requests) -> fused.LatentMetadata:
        ends = list(itertools.accumulate(rows for rows, _ in requests))
        lengths = ends, [length for _, length in requests]
        self.latest = fused.LatentMetadata(
            *(self, self.device_table, lambda: lengths, True, ends[-1] == len(ends)),  # type: ignore[arg-type]
            token_budget=self.token_budget,
        )
        return self.latest

    def entries(self, request: int, length: int) -> list[torch.Tensor]:
        return [plane[self.table[request]].flatten(0, 1)[:length].float() for plane in self.cache]

    def reference(
        self, query: torch.Tensor, requests: Requests, chosen: torch.Tensor | None = None
    ) -> torch.Tensor:
        """The absorbed form's algebra in fp32, which needs no keys for each head."""
        key_up, value_up = self.weight.float().split([self.plain_size, self.value_size], dim=1)
        outputs, start = [], 0
        for request, (rows, length) in enumerate(requests):
            latents, ropes, _ = self.entries(request, length)
            plain, rope = query[start : start + rows].float().split([self.plain_size, ROPE_SIZE], 2)
            scores = torch.einsum("tnp,npl->tnl", plain, key_up) @ latents.T + rope @ ropes.T
            seen = torch.arange(length) <= torch.arange(length - rows, length)[:, None]
            if chosen is not None:
                picks = chosen[start : start + rows, 0].long() % (length + 1)  # -1 is the last.
                seen &= torch.zeros(rows, length + 1).scatter(1, picks, 1)[:, :-1].bool()
            weights = (scores * self.impl.scale).masked_fill(~seen[:, None], -torch.inf).softmax(-1)
            outputs.append(torch.einsum("tnl,nvl->tnv", weights @ latents, value_up))
            start += rows
        return torch.cat(outputs)


@probe(
    "Latent attention: expanded, in several calls",
    requests=[(200, 900)],
    heads=4,
    width=8,
    token_budget=200,
)
@probe(
    "Latent attention: expanded, beside decodes",
    requests=[(1, 70), (192, 192), (200, 330)],
    heads=5,
)
@probe(
    "Latent attention: prefills in pieces, fp16",
    requests=[(17, 17), (200, 400)],
    heads=2,
    dtype=torch.float16,
)
@probe("Latent attention: 20 heads of 256", heads=20, **GLM)
@probe("Latent attention: 128 heads", heads=128)
@probe("Latent attention: one head", heads=1)
@probe("Latent attention: decode alone, without a mask", requests=[(1, 1), (1, 128), (1, 512)])
@probe("Latent attention: 1 to 16 rows for each request")
def latent_attention(requests: Requests = VERIFIED, **shape: object) -> Pairs:
    layer = LatentLayer(**shape)  # type: ignore[arg-type]
    query, parts = layer.queries(sum(rows for rows, _ in requests))
    yield (
        layer.impl.attend(layer, *parts, layer.schedule(requests)),
        layer.reference(query, requests),
    )


@probe("Graph: updates of latent attention")
def latent_updates() -> Pairs:
    layer = LatentLayer()
    query, parts = layer.queries(16)
    metadata = layer.schedule(graphs.CAPTURED)
    graph, result = graphs.captured(lambda: layer.impl.attend(layer, *parts, metadata))
    for requests in graphs.STEPS:
        layer.schedule(requests)
        graph.replay()
        yield result[: len(expected := layer.reference(query, requests))], expected
        yield result.isfinite(), torch.ones(result.shape, dtype=torch.bool)  # The fillers too.


@probe("Sparse attention: 2048 of 3000 keys, 128 heads", count=2048, heads=128, width=24)
@probe("Sparse attention: 32 indexer heads, fp16", index_heads=32, dtype=torch.float16, **GLM)
@probe("Sparse attention: padded batches in one graph")
def sparse_attention(count: int = 64, index_heads: int = 64, **shape: object) -> Pairs:
    """The official plugin runs its own build of the attention operator, so only this tries it."""
    layer, rows = LatentLayer(kind=sparse.SparseLatentAttention, **shape), 24  # type: ignore[arg-type]
    query, parts = layer.queries(rows)
    scoring = (
        noise(rows, index_heads, INDEX_SIZE, dtype=layer.dtype),
        noise(rows, index_heads, dtype=layer.dtype),
    )
    starts, lengths, on_device = (
        npu(range(0, 25, 3), torch.int32),
        npu([9] * 8, torch.int32),
        [*map(npu, scoring)],
    )
    metadata = sparse.SparseMetadata(starts, lengths, layer.device_table)

    def step() -> tuple[torch.Tensor, torch.Tensor]:
        chosen = sparse.select_keys(on_device[0], on_device[1], layer.planes[2], metadata, count)
        return chosen, layer.impl.attend(layer, *parts, metadata, chosen)

    graph, (chosen, result) = graphs.captured(step)
    longest = layer.width * BLOCK_SIZE - 72
    for requests in ([(4, longest), (1, 1), (17, count + 9)], [(2, 130)]):
        ends = list(itertools.accumulate(rows for rows, _ in requests))
        starts.copy_(torch.tensor([0, *ends, *ends[-1:] * (8 - len(ends))]))
        lengths[: len(ends)].copy_(torch.tensor([length for _, length in requests]))
        graph.replay()
        yield _chose_the_best(layer, *scoring, requests, chosen), [True] * ends[-1]
        yield result[: ends[-1]], layer.reference(query, requests, chosen.cpu())
        yield result[ends[-1] :], torch.zeros(result[ends[-1] :].shape)


def _chose_the_best(
    layer: LatentLayer,
    query: torch.Tensor,
    weights: torch.Tensor,
    requests: Requests,
    chosen: torch.Tensor,
) -> torch.Tensor:
    """For each row. Rounding may swap keys whose scores are within 1% of the largest."""
    verdicts: list[bool] = []
    for request, (rows, length) in enumerate(requests):
        keys = layer.entries(request, length)[2]
        for seen in range(length - rows + 1, length + 1):
            row = len(verdicts)
            scores = weights[row].float() @ (query[row].float() @ keys[:seen].T).relu()
            best = scores.topk(min(seen, chosen.shape[2])).values
            picks = set(chosen[row, 0, : len(best)].tolist()) & set(range(seen))
            least = best[-1] - 0.01 * scores.abs().max()
            verdicts.append(len(picks) == len(best) and bool(scores[list(picks)].min() >= least))
    return torch.tensor(verdicts)


@probe("Kernel: latent attention's inputs, 20 heads of 256", heads=20, plain=192)
@probe("Kernel: latent attention's inputs")
def latent_inputs(heads: int = 128, plain: int = 128) -> Pairs:
    slots, positions = torch.tensor([5, -1, 255, 128, 0]), torch.tensor([3, 0, 99, 7, 50, 1])
    angles, weight = torch.rand(100, ROPE_SIZE // 2) * 6, noise(LATENT_SIZE)
    table = torch.cat([angles.cos(), angles.sin()], dim=1).bfloat16()
    query, joint, index_key = (
        noise(6, heads, plain + ROPE_SIZE),
        noise(6, 48 + 576),
        noise(6, INDEX_SIZE),
    )
    cache = [noise(2, BLOCK_SIZE, size) for size in (LATENT_SIZE, ROPE_SIZE, INDEX_SIZE)]
    planes, inputs = (
        [*map(npu, cache)],
        (npu(positions), npu(table), npu(query), npu(joint)[:, 48:]),
    )
    parts = store_and_rotate(*inputs, npu(weight), 1e-6, npu(slots), planes, npu(index_key))

    def rotated(x: torch.Tensor) -> torch.Tensor:
        turn = torch.complex(*table[positions, None].float().chunk(2, dim=2))
        pairs = torch.view_as_complex(x.float().unflatten(2, (-1, 2)).contiguous())
        return torch.view_as_real(pairs * turn).flatten(2)

    for part, expected in zip(
        parts, (query[..., :plain], rotated(query[..., plain:])), strict=True
    ):
        yield part, F.pad(expected, (0, 0, 0, part.shape[1] - heads))
    latent = F.rms_norm(joint[:, 48:-ROPE_SIZE].float(), [LATENT_SIZE], weight.float(), 1e-6)
    written = latent, rotated(joint[:, None, -ROPE_SIZE:])[:, 0], index_key
    for plane, expected, rows in zip(planes, cache, written, strict=True):
        expected.flatten(0, 1)[slots[slots >= 0]] = rows[:5][slots >= 0].bfloat16()
        yield plane, expected
