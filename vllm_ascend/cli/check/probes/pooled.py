"""Attention by pooled keys, at the sizes of Qwen3.8-Flash-Next and GLM-5.3-Flash."""

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayout

from vllm_ascend.attention.pooled import pages
from vllm_ascend.attention.pooled.backend import PooledBackend
from vllm_ascend.attention.pooled.int8 import attend_to_int8_groups
from vllm_ascend.attention.pooled.kernels.int8_rows import store_int8_rows
from vllm_ascend.attention.pooled.kernels.lists import lay_out
from vllm_ascend.attention.pooled.kernels.pooling import MeanPooling, SoftmaxPooling, pool_groups
from vllm_ascend.attention.pooled.kernels.rows import store_rows
from vllm_ascend.attention.pooled.layer import attend_to_groups, select_groups, zero_keys_for
from vllm_ascend.cli.check.probes.attention import Buffers, Requests, places
from vllm_ascend.cli.check.probes.base import Pairs, captured, noise, npu, probe
from vllm_ascend.cli.check.probes.caches import allocate_pages
from vllm_ascend.cli.check.probes.latent import packed, planes_holding, quantized
from vllm_ascend.cli.check.probes.reference import EPS, good_picks, normed, rotated
from vllm_ascend.device.chips import BLOCK_SIZE

ROWS = 32
PAGES_OF_A_REQUEST = 24
TOP_K = 512
SCALE = 256**-0.5
# Some rows have no whole group yet, and some more than the top-k. Groups span steps and rows span
# pages, and the longest request has more rows than the ring.
STEPS = ([(4, 3002), (1, 1), (2, 4), (21, 262)], [(7, 130)])


class _HostCache:
    """The parts of each page, as views of one tensor."""

    def __init__(self, table: Tensor, num_kv_heads: int, dtype: torch.dtype) -> None:
        self.table = table
        self.values = noise(1 + table.numel(), pages.page_rows(num_kv_heads) * 512, dtype=dtype)
        sizes = [BLOCK_SIZE * num_kv_heads * 512, pages.GROUPS * 128, pages.RING_SIZE * 256]
        latents, keys, ring = self.values.split(sizes, dim=1)
        self.latents = latents.unflatten(1, (BLOCK_SIZE, num_kv_heads, 512))
        self.keys = keys.unflatten(1, (pages.GROUPS, 128))
        self.ring = ring.unflatten(1, (pages.RING_SIZE, 256))

    def write(
        self, step: Requests, latents: Tensor, states: Tensor, weight: Tensor, by_mean: bool
    ) -> Tensor:
        """Returns the slots."""
        slots = torch.full([ROWS], -1)
        ring = self.ring.clone()  # Row by row, it never loses a state that is needed.
        for row, (request, position) in enumerate(places(step)):
            page, place = self.table[request, position // BLOCK_SIZE], position % BLOCK_SIZE
            slots[row] = page * BLOCK_SIZE + place
            self.latents[page, place] = latents[row].view(-1, 512)
            in_ring = place % pages.RING_SIZE
            ring[page, in_ring] = states[row]
            if step[request][1] - position <= pages.RING_SIZE:
                self.ring[page, in_ring] = states[row]
            if place % 4 == 3:
                group = ring[page, in_ring - 3 : in_ring + 1].float()
                self.keys[page, place // 4] = _pooled(group, weight, by_mean)
        return slots


def _pooled(group: Tensor, weight: Tensor, by_mean: bool) -> Tensor:
    keys, others = group.chunk(2, dim=1)
    if not by_mean:
        return (keys * (others + weight).softmax(dim=0)).sum(0)
    start, end = normed(keys.mean(0), 1 + weight.float()).chunk(2)
    angles = others[0].view(2, -1)[:, :32].flatten()
    return torch.cat([rotated(start, angles), end])


def _on_the_int8_grid(latents: Tensor) -> Tensor:
    """The nearest values that the int8 cache holds."""
    codes, scales = quantized(latents)
    return (codes * scales.repeat_interleave(128, dim=-1)).to(latents.dtype)


@probe("Pooled keys: a softmax, int8 cache", 1, 32, by_mean=False, is_int8=True)
@probe("Pooled keys: a softmax, 32 index heads, fp16", 1, 32, by_mean=False, dtype=torch.float16)
@probe("Pooled keys: a mean, 4 index heads, 2 KV heads", 2, 4, by_mean=True)
def attention(
    num_kv_heads: int,
    index_heads: int,
    by_mean: bool,
    dtype: torch.dtype = torch.bfloat16,
    is_int8: bool = False,
) -> Pairs:
    """In one graph. No vendor page promises pages of 144 or 272 rows, or so few index heads.

    Nor does one show lists of 2,051 keys. The int8 operator's tiling limits them only on A5.
    """
    table = 1 + torch.randperm(4 * PAGES_OF_A_REQUEST).view(4, -1).int()
    host = _HostCache(table, num_kv_heads, dtype)
    latents = noise(ROWS, num_kv_heads * 512, dtype=dtype)
    if is_int8:
        latents = _on_the_int8_grid(latents)
        host.latents.copy_(_on_the_int8_grid(host.latents))
        codes, scales = quantized(host.latents[:, :, 0])
        zeros = latents.new_zeros(*codes.shape[:2], 64)
        contents = host.values[:, BLOCK_SIZE * 512 :]
        int8_rows, cache = planes_holding(
            [packed(codes, zeros, scales), contents.unflatten(1, (BLOCK_SIZE, -1))]
        )
    else:
        spec = AttentionSpec(
            block_size=BLOCK_SIZE, num_kv_heads=num_kv_heads, head_size=256, dtype=dtype
        )
        contents = host.values
        cache = allocate_pages(
            PooledBackend.customize_spec(spec), len(contents), KVCacheLayout.LBHNC
        )
        cache.copy_(contents.view(cache.shape))
    query = 3 * noise(ROWS, num_kv_heads * 4, 512, dtype=dtype)
    states = noise(ROWS, 256, dtype=dtype)
    index_query = noise(ROWS, index_heads, 128, dtype=dtype)
    index_weights = noise(ROWS, index_heads, dtype=dtype)
    weight = noise(128, dtype=dtype) if by_mean else torch.randn(4, 128)
    pooling = MeanPooling(npu(weight), EPS, 64) if by_mean else SoftmaxPooling(npu(weight))

    batch, slots = Buffers(table), npu([-1] * ROWS)
    phase_block_table = npu(table.repeat(4, 1) * 0)
    own_query, own_latents, own_states = npu(query), npu(latents), npu(states)
    scoring = npu(index_query), npu(index_weights)
    zero_query = own_query.new_zeros(ROWS * num_kv_heads, 4, 64)
    zero_keys = zero_keys_for(cache, num_kv_heads)

    def attend() -> tuple[Tensor, Tensor]:
        layout = lay_out(
            batch.starts,
            batch.lengths,
            batch.table,
            phase_block_table,
            ROWS,
            num_kv_heads,
            shares_pages=not is_int8,
        )
        pool_groups(layout, slots, own_states, cache, pooling)
        phase_query, phase_weights = store_rows(
            layout, slots, own_latents, own_states, cache, *scoring
        )
        assert phase_query is not None and phase_weights is not None
        lists = select_groups(phase_query, phase_weights, cache, layout, TOP_K)
        if is_int8:
            store_int8_rows(layout, slots, own_latents, int8_rows)
            wide_query = F.pad(own_query, (0, 64))
            return attend_to_int8_groups(wide_query, int8_rows, layout, lists, SCALE), lists
        result = attend_to_groups(own_query, zero_query, cache, zero_keys, layout, lists, SCALE)
        return result, lists

    batch.load(STEPS[1])
    graph, (result, lists) = captured(attend)
    for step in STEPS:
        batch.load(step)
        slots.copy_(host.write(step, latents, states, weight, by_mean))
        graph.replay()
        listed = lists.cpu().view(ROWS, num_kv_heads, -1)[:, 0].long()
        for row, (request, position) in enumerate(places(step)):
            rows = listed[row][listed[row] >= 0]
            page_rows = BLOCK_SIZE if is_int8 else pages.page_rows(num_kv_heads)
            tokens = rows // page_rows * BLOCK_SIZE + rows % page_rows // num_kv_heads
            num_groups = (position + 1) // 4
            picks = (tokens // 4).unique()
            picks = picks[picks < num_groups]
            if num_groups:
                keys = host.keys[table[request]].flatten(0, 1)[:num_groups]
                yield good_picks(index_query[row], index_weights[row], keys, picks, TOP_K)
            members = (picks[:, None] * 4 + torch.arange(4)).flatten()
            tokens = torch.cat([members, torch.arange(num_groups * 4, position + 1)])
            seen = host.latents[table[request]].flatten(0, 1)[tokens].float().transpose(0, 1)
            logits = query[row].float().view(num_kv_heads, 4, 512) @ seen.mT * SCALE
            yield result[row], (logits.softmax(dim=-1) @ seen).flatten(0, 1)
    yield cache.flatten(1), contents
