"""Long prefills on keys and values expanded from the cache, a bounded number at a time."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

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


Run = tuple[int, range]  # A request, and the positions of some of its keys.


class Keys(Protocol):
    """The keys of one call."""

    def __len__(self) -> int: ...

    def read(self, plane: Tensor) -> Tensor: ...


@dataclass
class LocalKeys:
    slots: Tensor

    def __len__(self) -> int:
        return len(self.slots)

    def read(self, plane: Tensor) -> Tensor:
        return plane.flatten(0, 1).index_select(0, self.slots)


def locate(block_table: Tensor, runs: list[Run]) -> LocalKeys:
    """The runs are of neighbouring requests."""
    first_request = runs[0][0]
    first_block = min(positions.start for _, positions in runs) // BLOCK_SIZE
    end_block = cdiv(max(positions.stop for _, positions in runs), BLOCK_SIZE)
    blocks = block_table[first_request : first_request + len(runs), first_block:end_block, None]
    offsets = torch.arange(BLOCK_SIZE, dtype=block_table.dtype, device=block_table.device)
    slots = offsets.add(blocks, alpha=BLOCK_SIZE).flatten(1)
    skipped = first_block * BLOCK_SIZE
    parts = [
        slots[index, positions.start - skipped : positions.stop - skipped]
        for index, (_, positions) in enumerate(runs)
    ]
    return LocalKeys(torch.cat(parts) if len(parts) > 1 else parts[0])


@dataclass
class Group:
    """Neighbours whose keys fit one call, or one request with its `earlier` keys in several."""

    rows: slice
    query_ends: list[int]
    key_ends: list[int]
    keys: Keys
    earlier: list[Keys]


def group(
    starts: list[int], kv_lens: list[int], budget: int, locate: Callable[[list[Run]], Keys]
) -> list[Group]:
    """Shares the requests out among calls. `starts` has each one's first row, and then the end."""
    max_keys = KEYS_PER_ROW * budget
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
                keys=locate(
                    [(index, range(num_earlier, kv_lens[index])) for index in range(first, last)]
                ),
                earlier=[
                    locate([(first, range(start, min(start + max_keys, num_earlier)))])
                    for start in range(0, num_earlier, max_keys)
                ],
            )
        )
        first = last
    return groups


def attend(layer: LatentWeights, query: Tensor, group: Group, scale: float, mask: Tensor) -> Tensor:
    num_heads = query.shape[1]

    def attend_to(keys: Keys, key_ends: list[int], **masking: object) -> tuple[Tensor, Tensor]:
        kv_c, k_pe = map(keys.read, layer.planes)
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

    output, lse = attend_to(group.keys, group.key_ends, sparse_mode=CAUSAL, atten_mask=mask)
    for keys in group.earlier:
        chunk_output, chunk_lse = attend_to(keys, [len(keys)])
        output = output.float().lerp_(chunk_output.float(), (chunk_lse - lse).sigmoid())
        lse = torch.logaddexp(lse, chunk_lse)
    return output.to(query.dtype)
