"""The indexer and sparse attention, paged and TND. Both read their lengths on the device.

Limits are from op-plugin's pages. What they do with empty requests and with rows of no request
is from their arch22 kernels: they walk the query offsets, and touch nothing else.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from vllm_ascend.sim.launch import Operator, scratch
from vllm_ascend.sim.ops.attention import CAUSAL, LIBRARY_WORKSPACE, attention_dtypes, cube_cores
from vllm_ascend.sim.ops.latent import HEAD_COUNTS, LATENT, ROPE, hidden_keys, paged
from vllm_ascend.sim.ops.registry import require, vendor_op

_REACH = "int pre_tokens=9223372036854775807, int next_tokens=9223372036854775807"
UNWRITTEN = 2**31 - 1


def _check(floats: list[Tensor], cache: Tensor, table: Any, ends: Any, kv_lens: Any) -> None:
    require({t.dtype for t in floats} == {cache.dtype}, "queries and keys have one dtype")
    require(cache.dtype in attention_dtypes(), "queries and keys are fp16 or bf16")
    require(
        all(t.is_contiguous() and t.numel() for t in floats), "inputs are contiguous, not empty"
    )
    require(cache.dim() == 4 and cache.shape[2] == 1, "the cache is (blocks, block size, 1, D)")
    require(cache.shape[1] % 16 == 0 and cache.shape[1] <= 1024, "16 divides a block, up to 1024")
    lengths = table, ends, kv_lens
    require(all(t is not None and t.dtype == torch.int32 for t in lengths), "lengths are int32")
    require(table.dim() == 2 and ends.shape == kv_lens.shape == table.shape[:1], "B agrees")


def _requests(rows: int, table: Tensor, ends: Tensor, kv_lens: Tensor) -> Iterator[Any]:
    start = 0
    for blocks, end, length in zip(table, ends.tolist(), kv_lens.tolist(), strict=True):
        require(start <= end <= rows and length >= 0, "query offsets ascend, up to T")
        if start < end:
            yield slice(start, end), blocks, length
        start = end


def scores(query: Tensor, weights: Tensor, keys: Tensor) -> Tensor:
    return (weights.float()[:, None] @ (query.float() @ keys.T).relu())[:, 0]


@vendor_op(
    "npu_lightning_indexer(Tensor query, Tensor key, Tensor weights, *,"
    " Tensor? actual_seq_lengths_query=None, Tensor? actual_seq_lengths_key=None,"
    ' Tensor? block_table=None, str layout_query="BSND", str layout_key="BSND",'
    f" int sparse_count=2048, int sparse_mode=3, {_REACH}, bool return_value=False)"
    " -> (Tensor, Tensor)"
)
def lightning_indexer(
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    *,
    actual_seq_lengths_query: Tensor | None = None,
    actual_seq_lengths_key: Tensor | None = None,
    block_table: Tensor | None = None,
    layout_query: str = "BSND",
    layout_key: str = "BSND",
    sparse_count: int = 2048,
    sparse_mode: int = CAUSAL,
) -> tuple[Tensor, Tensor]:
    if (layout_query, layout_key, sparse_mode) != ("TND", "PA_BSND", CAUSAL):
        raise NotImplementedError("The software NPU's indexer is causal, paged and TND only.")
    lengths = block_table, actual_seq_lengths_query, actual_seq_lengths_key
    _check([query, key, weights], key, *lengths)
    require(query.dim() == 3 and query.shape[1] <= 64, "the query is (T, N, D), with N up to 64")
    require(query.shape[2] == key.shape[3] == 128, "the head size is 128")
    require(weights.shape == query.shape[:2], "the weights are (T, N)")
    require(1 <= sparse_count <= 2048, "sparse_count is 1 to 2048")

    def compute(output: Tensor, query: Tensor, key: Tensor, weights: Tensor, *rest: Tensor) -> None:
        output.fill_(UNWRITTEN)
        for rows, blocks, length in _requests(len(query), *rest[:3]):
            scored = scores(query[rows], weights[rows], paged(key, blocks, length))
            hidden = hidden_keys(*scored.shape)
            best = scored.masked_fill_(hidden, -torch.inf).topk(min(sparse_count, length)).indices
            output[rows] = -1
            output[rows, 0, : best.shape[1]] = best.masked_fill(hidden.gather(1, best), -1).int()

    output = query.new_empty(len(query), 1, sparse_count, dtype=torch.int32)
    # lightning_indexer_tiling.cpp: each cube core's scores, and its lists of the best keys so far.
    workspace = scratch(LIBRARY_WORKSPACE + cube_cores() * (512 * 512 * 8 + 32 * 2048 * 4 + 2048))
    Operator("lightning_indexer", compute)(output, query, key, weights, *lengths, workspace)
    return output, query.new_empty(0)


def mix_selected(
    query: Tensor, keys: Tensor, selected: Tensor, scale: float, causal: bool = True
) -> Tensor:
    """One request. A row reads only as many entries as it has keys to see."""
    seen = torch.arange(len(keys) - len(query), len(keys))[:, None] + 1
    seen, selected = seen if causal else torch.full_like(seen, len(keys)), selected[:, : len(keys)]
    valid = (selected >= 0) & (torch.arange(selected.shape[1]) < seen)
    require((valid[:, 1:] <= valid[:, :-1]).all(), "a row's valid indices come first")
    require((selected[valid] < len(keys)).all(), "indices are inside the request")
    valid &= selected < seen
    picked = (
        keys[selected.long() * valid] if len(keys) else keys.new_zeros(*valid.shape, keys.shape[1])
    )
    scored = (query.float() @ picked.mT * scale).masked_fill_(~valid[:, None], -torch.inf)
    mixed = scored.softmax(-1) @ picked[..., :LATENT]
    return mixed.masked_fill_(seen[..., None] <= 0, 0)


def _attention_workspace_bytes() -> int:
    """Each cube core's two tiles, and the keys that it gathers.

    See sparse_flash_attention_tiling.cpp. A call with too few queries to fill a tile takes less.
    """
    tiles = 2 * 128 * (512 * (4 + 2 + 4) + 8)
    gathered_keys = 4 * 512 * (LATENT + ROPE) * 2 + 4096
    return LIBRARY_WORKSPACE + cube_cores() * (tiles + gathered_keys)


@vendor_op(
    "npu_sparse_flash_attention(Tensor query, Tensor key, Tensor? value, Tensor sparse_indices,"
    " float scale_value, *, Tensor? block_table=None, Tensor? actual_seq_lengths_query=None,"
    " Tensor? actual_seq_lengths_kv=None, Tensor? query_rope=None, Tensor? key_rope=None,"
    ' int sparse_block_size=1, str layout_query="BSND", str layout_kv="BSND", int sparse_mode=3,'
    f" {_REACH}, int attention_mode=0, bool return_softmax_lse=False, Tensor? sinks=None)"
    " -> (Tensor, Tensor, Tensor)"
)
def sparse_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sparse_indices: Tensor,
    scale_value: float,
    *,
    query_rope: Tensor,
    key_rope: Tensor,
    block_table: Tensor | None = None,
    actual_seq_lengths_query: Tensor | None = None,
    actual_seq_lengths_kv: Tensor | None = None,
    layout_query: str = "BSND",
    layout_kv: str = "BSND",
    sparse_mode: int = CAUSAL,
    attention_mode: int = 0,
    return_softmax_lse: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    if (layout_query, layout_kv) != ("TND", "PA_BSND"):
        raise NotImplementedError("The software NPU's sparse attention is paged and TND only.")
    require(sparse_mode in (0, CAUSAL), "sparse_mode is 0 or 3")
    # sparse_flash_attention_tiling.cpp.
    require(not return_softmax_lse, "a paged cache gives no LSE")
    lengths = block_table, actual_seq_lengths_query, actual_seq_lengths_kv
    _check([query, key, query_rope, key_rope], key, *lengths)
    require(attention_mode == 2, "attention_mode is 2")
    require(key.data_ptr() == value.data_ptr() and key.shape == value.shape, "the value is the key")
    require(query.dim() == 3 and query.shape[1] in HEAD_COUNTS, "N is a power of two, up to 128")
    require(query.shape[2] == key.shape[3] == LATENT, "the head size is 512")
    for rope, whole in ((query_rope, query), (key_rope, key)):
        require(rope.shape == (*whole.shape[:-1], ROPE), "ropes are 64")
    indices = sparse_indices
    require(indices.dtype == torch.int32 and indices.is_contiguous(), "indices are dense int32")
    require(indices.dim() == 3 and indices.shape[:2] == (len(query), 1), "indices are (T, 1, K)")

    def compute(
        output: Tensor, query: Tensor, rope: Tensor, indices: Tensor, *rest: Tensor
    ) -> None:
        output.fill_(torch.nan)  # Unwritten.
        query = torch.cat([query, rope], dim=-1)
        for rows, blocks, length in _requests(len(query), *rest[2:5]):
            keys = torch.cat([paged(cache, blocks, length) for cache in rest[:2]], dim=-1)
            chosen, causal = indices[rows, 0], sparse_mode == CAUSAL
            output[rows] = mix_selected(query[rows], keys, chosen, scale_value, causal)

    output, unused = torch.empty_like(query), query.new_empty(0, dtype=torch.float32)
    workspace = scratch(_attention_workspace_bytes())
    Operator("sparse_flash_attention", compute)(
        output, query, query_rope, indices, key, key_rope, *lengths, workspace
    )
    return output, unused, unused.clone()
