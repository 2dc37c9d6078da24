"""Long prefills on keys and values expanded from the cache, a bounded number at a time."""

import itertools
from dataclasses import dataclass, field
from typing import Any

import torch
import torch_npu
from torch import Tensor
from vllm.utils.math_utils import cdiv

from vllm_ascend.attention.backend import CAUSAL
from vllm_ascend.attention.latent.limits import LATENT_SIZE, ROPE_SIZE
from vllm_ascend.device.chips import BLOCK_SIZE

HEAD_SIZE = 128  # Of a key's plain part, and of a value: the operator documents no other.
# Expanding a key costs 512 x 256 products a head, and saves each row 768: even at 171 rows.
MIN_ROWS = 192
KEYS_PER_ROW = 2  # A call expands at most this many keys for each row of the token budget.


def serves(plain_size: int, value_size: int, dtype: torch.dtype) -> bool:
    """The wheel's documents give this form no fp16, and the official plugin avoids it."""
    return plain_size == value_size == HEAD_SIZE and dtype != torch.float16


def row_width(heads: int) -> int:
    key = HEAD_SIZE + ROPE_SIZE
    keys = heads * (3 * HEAD_SIZE + key) + LATENT_SIZE + ROPE_SIZE
    return KEYS_PER_ROW * keys + heads * (3 * key + 6 * HEAD_SIZE)  # Merging is in fp32.


@dataclass
class Group:
    """Neighbours whose keys fit one call, or one request with its `earlier` keys in several."""

    rows: slice
    query_ends: list[int]
    key_ends: list[int]
    slots: Tensor
    earlier: list[Tensor] = field(default_factory=list)


def group(starts: list[int], kv_lens: list[int], table: Tensor, budget: int) -> list[Group]:
    if not kv_lens:
        return []
    most, groups, first = KEYS_PER_ROW * budget, [], 0
    offsets = torch.arange(BLOCK_SIZE, dtype=table.dtype, device=table.device)
    blocks = table[:, : cdiv(max(kv_lens), BLOCK_SIZE), None]
    slots = offsets.add(blocks, alpha=BLOCK_SIZE).flatten(1)
    while first < len(kv_lens):
        totals = list(itertools.accumulate(kv_lens[first:]))
        key_ends = [total for total in totals if total <= most] or [most]
        last, cut = first + len(key_ends), max(kv_lens[first] - most, 0)
        groups.append(
            Group(
                slice(starts[first], starts[last]),
                [end - starts[first] for end in starts[first + 1 : last + 1]],
                key_ends,
                torch.cat([slots[index, cut : kv_lens[index]] for index in range(first, last)]),
                [slots[first, at : min(at + most, cut)] for at in range(0, cut, most)],
            )
        )
        first = last
    return groups


def attend(layer: Any, query: Tensor, group: Group, scale: float, mask: Tensor) -> Tensor:
    heads = query.shape[1]

    def over(slots: Tensor, key_ends: list[int], **masking: Any) -> Any:
        latents, ropes = (plane.flatten(0, 1).index_select(0, slots) for plane in layer.planes)
        plain, values = layer.kv_b_proj(latents)[0].unflatten(1, (heads, -1)).chunk(2, dim=-1)
        return torch_npu.npu_fused_infer_attention_score_v2(
            query,
            torch.cat([plain, ropes[:, None].expand(-1, heads, -1)], dim=-1),
            values.contiguous(),
            actual_seq_qlen=group.query_ends,
            actual_seq_kvlen=key_ends,
            num_query_heads=heads,
            num_key_value_heads=heads,
            softmax_scale=scale,
            input_layout="TND",
            return_softmax_lse=bool(group.earlier),
            **masking,
        )

    output, lse = over(group.slots, group.key_ends, sparse_mode=CAUSAL, atten_mask=mask)
    for slots in group.earlier:
        part, part_lse = over(slots, [len(slots)])
        output = output.float().lerp_(part.float(), (part_lse - lse).sigmoid())
        lse = torch.logaddexp(lse, part_lse)
    return output.to(query.dtype)
