"""Long prefills on keys and values expanded from the cache, a bounded number at a time."""

import itertools
from dataclasses import dataclass, field

import torch
import torch_npu
from torch import Tensor
from vllm.utils.math_utils import cdiv

from vllm_ascend.attention.backend import CAUSAL
from vllm_ascend.attention.latent.base import LatentWeights
from vllm_ascend.attention.latent.limits import LATENT_SIZE, ROPE_SIZE
from vllm_ascend.device.chips import BLOCK_SIZE

HEAD_SIZE = 128  # The only qk_nope_head_dim and v_head_dim that the operator documents.
# Expanding a key costs 512 x 256 products a head, and saves each row 768: even at 171 rows.
MIN_ROWS = 192
KEYS_PER_ROW = 2  # A call expands at most this many keys for each row of the token budget.


def serves(qk_nope_head_dim: int, v_head_dim: int, dtype: torch.dtype) -> bool:
    """The wheel's documents give this form no fp16, and the official plugin avoids it."""
    return qk_nope_head_dim == v_head_dim == HEAD_SIZE and dtype != torch.float16


def row_width(num_heads: int) -> int:
    qk_head_dim = HEAD_SIZE + ROPE_SIZE
    per_key = num_heads * (3 * HEAD_SIZE + qk_head_dim) + LATENT_SIZE + ROPE_SIZE
    per_query = num_heads * (3 * qk_head_dim + 6 * HEAD_SIZE)  # Merging is in fp32.
    return KEYS_PER_ROW * per_key + per_query


@dataclass
class Group:
    """Neighbours whose keys fit one call, or one request with its `earlier` keys in several."""

    rows: slice
    query_ends: list[int]
    key_ends: list[int]
    slots: Tensor
    earlier: list[Tensor] = field(default_factory=list)


def group(starts: list[int], kv_lens: list[int], block_table: Tensor, budget: int) -> list[Group]:
    """Shares the requests out among calls. `starts` has each one's first row, and then the end."""
    if not kv_lens:
        return []
    max_keys = KEYS_PER_ROW * budget
    offsets = torch.arange(BLOCK_SIZE, dtype=block_table.dtype, device=block_table.device)
    blocks = block_table[:, : cdiv(max(kv_lens), BLOCK_SIZE), None]
    slots = offsets.add(blocks, alpha=BLOCK_SIZE).flatten(1)
    groups = []
    first = 0
    while first < len(kv_lens):
        totals = list(itertools.accumulate(kv_lens[first:]))
        key_ends = [total for total in totals if total <= max_keys] or [max_keys]
        last = first + len(key_ends)
        num_earlier = max(kv_lens[first] - max_keys, 0)
        groups.append(
            Group(
                rows=slice(starts[first], starts[last]),
                query_ends=[end - starts[first] for end in starts[first + 1 : last + 1]],
                key_ends=key_ends,
                slots=torch.cat(
                    [slots[index, num_earlier : kv_lens[index]] for index in range(first, last)]
                ),
                earlier=[
                    slots[first, start : min(start + max_keys, num_earlier)]
                    for start in range(0, num_earlier, max_keys)
                ],
            )
        )
        first = last
    return groups


def attend(layer: LatentWeights, query: Tensor, group: Group, scale: float, mask: Tensor) -> Tensor:
    num_heads = query.shape[1]

    def attend_to(slots: Tensor, key_ends: list[int], **masking: object) -> tuple[Tensor, Tensor]:
        kv_c, k_pe = (plane.flatten(0, 1).index_select(0, slots) for plane in layer.planes)
        k_nope, value = layer.kv_b_proj(kv_c)[0].unflatten(1, (num_heads, -1)).chunk(2, dim=-1)
        return torch_npu.npu_fused_infer_attention_score_v2(
            query,
            torch.cat([k_nope, k_pe[:, None].expand(-1, num_heads, -1)], dim=-1),
            value.contiguous(),
            actual_seq_qlen=group.query_ends,
            actual_seq_kvlen=key_ends,
            num_query_heads=num_heads,
            num_key_value_heads=num_heads,
            softmax_scale=scale,
            input_layout="TND",
            return_softmax_lse=bool(group.earlier),
            **masking,
        )

    output, lse = attend_to(group.slots, group.key_ends, sparse_mode=CAUSAL, atten_mask=mask)
    for slots in group.earlier:
        chunk_output, chunk_lse = attend_to(slots, [len(slots)])
        output = output.float().lerp_(chunk_output.float(), (chunk_lse - lse).sigmoid())
        lse = torch.logaddexp(lse, chunk_lse)
    return output.to(query.dtype)
