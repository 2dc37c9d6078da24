"""The indexer and sparse attention, paged and TND. Both read their lengths on the device.

Limits are from op-plugin's pages. What they do with empty requests and with rows of no request
is from their arch22 kernels: they walk the query offsets, and touch nothing else.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from vllm_ascend.sim.launch import Operator, scratch
from vllm_ascend.sim.ops.attention import CAUSAL, LIBRARY_WORKSPACE, attention_dtypes, cube_cores
from vllm_ascend.sim.ops.latent import HEAD_COUNTS, LATENT, ROPE, hidden_keys, paged
from vllm_ascend.sim.ops.registry import require, vendor_op

_REACH = "int pre_tokens=9223372036854775807, int next_tokens=9223372036854775807"
UNWRITTEN = 2**31 - 1
TILE = 128  # The codes of an int8 cache that share a scale.


def _check(
    floats: list[Tensor],
    cache: Tensor,
    block_table: Tensor | None,
    ends: Tensor | None,
    kv_lens: Tensor | None,
) -> None:
    require(len({t.dtype for t in floats}) == 1, "queries and keys have one dtype")
    require(floats[0].dtype in attention_dtypes(), "queries and keys are fp16 or bf16")
    inputs = [*floats, cache]
    require(
        all(t.is_contiguous() and t.numel() for t in inputs), "inputs are contiguous, not empty"
    )
    require(cache.dim() == 4 and cache.shape[2] == 1, "the cache is (blocks, block size, 1, D)")
    require(cache.shape[1] % 16 == 0 and cache.shape[1] <= 1024, "16 divides a block, up to 1024")
    lengths = block_table, ends, kv_lens
    require(all(t is not None and t.dtype == torch.int32 for t in lengths), "lengths are int32")
    assert block_table is not None and ends is not None and kv_lens is not None
    require(
        block_table.dim() == 2 and ends.shape == kv_lens.shape == block_table.shape[:1], "B agrees"
    )


def _requests(
    num_tokens: int, block_table: Tensor, ends: Tensor, kv_lens: Tensor
) -> Iterator[tuple[slice, Tensor, int]]:
    """The rows, blocks and KV length of each request that has a row."""
    start = 0
    for blocks, end, kv_len in zip(block_table, ends.tolist(), kv_lens.tolist(), strict=True):
        require(start <= end <= num_tokens and kv_len >= 0, "query offsets ascend, up to T")
        if start < end:
            yield slice(start, end), blocks, kv_len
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
    ends, kv_lens = actual_seq_lengths_query, actual_seq_lengths_key
    _check([query, key, weights], key, block_table, ends, kv_lens)
    require(query.dim() == 3 and query.shape[1] <= 64, "the query is (T, N, D), with N up to 64")
    require(query.shape[2] == key.shape[3] == 128, "the head size is 128")
    require(weights.shape == query.shape[:2], "the weights are (T, N)")
    require(1 <= sparse_count <= 2048, "sparse_count is 1 to 2048")

    def compute(
        output: Tensor,
        query: Tensor,
        key: Tensor,
        weights: Tensor,
        block_table: Tensor,
        ends: Tensor,
        kv_lens: Tensor,
        _workspace: Tensor,
    ) -> None:
        output.fill_(UNWRITTEN)
        for rows, blocks, kv_len in _requests(len(query), block_table, ends, kv_lens):
            logits = scores(query[rows], weights[rows], paged(key, blocks, kv_len))
            hidden = hidden_keys(*logits.shape)
            best = logits.masked_fill_(hidden, -torch.inf).topk(min(sparse_count, kv_len)).indices
            output[rows] = -1
            output[rows, 0, : best.shape[1]] = best.masked_fill(hidden.gather(1, best), -1).int()

    output = query.new_empty(len(query), 1, sparse_count, dtype=torch.int32)
    # Each cube core holds its scores and the best keys so far (lightning_indexer_tiling.cpp).
    workspace = scratch(LIBRARY_WORKSPACE + cube_cores() * (512 * 512 * 8 + 32 * 2048 * 4 + 2048))
    Operator("lightning_indexer", compute)(
        output, query, key, weights, block_table, ends, kv_lens, workspace
    )
    return output, query.new_empty(0)


def attend_to_selected(
    query: Tensor, keys: Tensor, selected: Tensor, scale: float, causal: bool = True
) -> Tensor:
    """Attention for one request. A row reads only as many entries as it has keys to see."""
    kv_len = len(keys)
    num_visible = torch.arange(kv_len - len(query), kv_len)[:, None] + 1
    if not causal:
        num_visible = torch.full_like(num_visible, kv_len)
    selected = selected[:, :kv_len]
    valid = (selected >= 0) & (torch.arange(selected.shape[1]) < num_visible)
    require((valid[:, 1:] <= valid[:, :-1]).all(), "a row's valid indices come first")
    require((selected[valid] < kv_len).all(), "indices are inside the request")
    valid &= selected < num_visible
    if kv_len:
        selected_keys = keys[selected.long().masked_fill(~valid, 0)]
    else:
        selected_keys = keys.new_zeros(*valid.shape, keys.shape[1])
    logits = (query.float() @ selected_keys.mT * scale).masked_fill_(~valid[:, None], -torch.inf)
    attn_output = logits.softmax(-1) @ selected_keys[..., :LATENT]
    return attn_output.masked_fill_(num_visible[..., None] <= 0, 0)


def _attention_workspace(tile_row_bytes: int) -> Tensor:
    """Each cube core's two tiles of 128 queries, and the keys that it gathers.

    See GetWorkspaceSize in either operator's tiling source. A call with too few queries to fill a
    tile takes less.
    """
    tiles = 2 * 128 * tile_row_bytes
    gathered_keys = 4 * 512 * (LATENT + ROPE) * 2 + 4096
    return scratch(LIBRARY_WORKSPACE + cube_cores() * (tiles + gathered_keys))


def _check_attention(
    query: Tensor, key: Tensor, value: Tensor, indices: Tensor, sparse_mode: int, mode: int
) -> None:
    require(sparse_mode in (0, CAUSAL), "sparse_mode is 0 or 3")
    require(mode == 2, "attention_mode is 2")
    require(key.data_ptr() == value.data_ptr() and key.shape == value.shape, "the value is the key")
    require(query.dim() == 3 and query.shape[1] in HEAD_COUNTS, "N is a power of two, up to 128")
    require(indices.dtype == torch.int32 and indices.is_contiguous(), "indices are dense int32")
    require(indices.dim() == 3 and indices.shape[:2] == (len(query), 1), "indices are (T, 1, K)")
    require(indices.numel(), "K is at least 1")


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
    # This limit is from sparse_flash_attention_tiling.cpp.
    require(not return_softmax_lse, "a paged cache gives no LSE")
    ends, kv_lens = actual_seq_lengths_query, actual_seq_lengths_kv
    _check([query, key, query_rope, key_rope], key, block_table, ends, kv_lens)
    indices = sparse_indices
    _check_attention(query, key, value, indices, sparse_mode, attention_mode)
    require(query.shape[2] == key.shape[3] == LATENT, "the head size is 512")
    for rope, nope in ((query_rope, query), (key_rope, key)):
        require(rope.shape == (*nope.shape[:-1], ROPE), "ropes are 64")

    def compute(
        output: Tensor,
        q_nope: Tensor,
        q_pe: Tensor,
        indices: Tensor,
        kv_c_cache: Tensor,
        k_pe_cache: Tensor,
        block_table: Tensor,
        ends: Tensor,
        kv_lens: Tensor,
        _workspace: Tensor,
    ) -> None:
        output.fill_(torch.nan)  # The operator does not write rows of no request.
        query = torch.cat([q_nope, q_pe], dim=-1)
        causal = sparse_mode == CAUSAL
        for rows, blocks, kv_len in _requests(len(query), block_table, ends, kv_lens):
            kv_c = paged(kv_c_cache, blocks, kv_len)
            k_pe = paged(k_pe_cache, blocks, kv_len)
            keys = torch.cat([kv_c, k_pe], dim=-1)
            output[rows] = attend_to_selected(
                query[rows], keys, indices[rows, 0], scale_value, causal
            )

    output = torch.empty_like(query)
    unused = query.new_empty(0, dtype=torch.float32)
    workspace = _attention_workspace(512 * (4 + 2 + 4) + 8)
    Operator("sparse_flash_attention", compute)(
        output, query, query_rope, indices, key, key_rope, block_table, ends, kv_lens, workspace
    )
    return output, unused, unused.clone()


def dequantize_keys(rows: Tensor, dtype: torch.dtype) -> Tensor:
    """Each row has its codes, its rotary key and its scales.

    The kernel scales the codes in fp32, and rounds them to the query's dtype before it attends
    (CopyOutMrgeResult in kv_quant_sparse_flash_attention_service_vector_mla.h).
    """
    scales_start = LATENT + ROPE * dtype.itemsize
    scales = rows[:, scales_start:].contiguous().view(torch.float32)
    kv_c = rows[:, :LATENT].float() * scales.repeat_interleave(TILE, dim=1)
    k_pe = rows[:, LATENT:scales_start].contiguous().view(dtype)
    return torch.cat([kv_c.to(dtype), k_pe], dim=1).float()


@vendor_op(
    "npu_kv_quant_sparse_flash_attention(Tensor query, Tensor key, Tensor value,"
    " Tensor sparse_indices, float scale_value, int key_quant_mode, int value_quant_mode, *,"
    " Tensor? key_dequant_scale=None, Tensor? value_dequant_scale=None, Tensor? block_table=None,"
    " Tensor? actual_seq_lengths_query=None, Tensor? actual_seq_lengths_kv=None,"
    ' int sparse_block_size=1, str layout_query="BSND", str layout_kv="BSND", int sparse_mode=3,'
    f" {_REACH}, int attention_mode=0, int quant_scale_repo_mode=1, int tile_size=128,"
    " int rope_head_dim=64, int? key_dtype=None, int? value_dtype=None) -> Tensor"
)
def int8_sparse_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sparse_indices: Tensor,
    scale_value: float,
    key_quant_mode: int,
    value_quant_mode: int,
    *,
    block_table: Tensor | None = None,
    actual_seq_lengths_query: Tensor | None = None,
    actual_seq_lengths_kv: Tensor | None = None,
    layout_query: str = "BSND",
    layout_kv: str = "BSND",
    sparse_mode: int = CAUSAL,
    attention_mode: int = 0,
    quant_scale_repo_mode: int = 1,
    tile_size: int = TILE,
    rope_head_dim: int = ROPE,
) -> Tensor:
    """Limits are from kv_quant_sparse_flash_attention_tiling.cpp, which sets none on K.

    Nor has the cache's size one: the kernel's offsets into it are 64-bit, and it falls back to
    single copies where the stride between two keys would not fit 32 bits (CopyInKv).
    """
    if (layout_query, layout_kv) != ("TND", "PA_BSND"):
        raise NotImplementedError("The software NPU's sparse attention is paged and TND only.")
    ends, kv_lens = actual_seq_lengths_query, actual_seq_lengths_kv
    _check([query], key, block_table, ends, kv_lens)
    _check_attention(query, key, value, sparse_indices, sparse_mode, attention_mode)
    require(key.dtype == value.dtype == torch.int8, "keys and values are int8")
    require(key_quant_mode == value_quant_mode == 2, "both quant modes are 2, by tile")
    require(quant_scale_repo_mode == 1, "the scales lie among the keys")
    require((tile_size, rope_head_dim) == (TILE, ROPE), "a tile is 128, and the rope 64")
    require(query.shape[2] == LATENT + ROPE, "a query's head is 576")
    # It is 656 for both dtypes that a card takes.
    row_bytes = LATENT + ROPE * query.itemsize + LATENT // TILE * 4
    require(key.shape[3] == row_bytes, f"a key is {row_bytes} bytes")

    def compute(
        output: Tensor,
        query: Tensor,
        indices: Tensor,
        cache: Tensor,
        block_table: Tensor,
        ends: Tensor,
        kv_lens: Tensor,
        _workspace: Tensor,
    ) -> None:
        output.fill_(torch.nan)  # Under TND it does not write rows of no request.
        causal = sparse_mode == CAUSAL
        for rows, blocks, kv_len in _requests(len(query), block_table, ends, kv_lens):
            keys = dequantize_keys(paged(cache, blocks, kv_len).to(torch.int8), query.dtype)
            output[rows] = attend_to_selected(
                query[rows], keys, indices[rows, 0], scale_value, causal
            )

    output = query.new_empty(*query.shape[:2], LATENT)
    workspace = _attention_workspace(512 * (4 + 2) + 2 * (LATENT + ROPE) * 4 + 4)
    Operator("kv_quant_sparse_flash_attention", compute)(
        output, query, sparse_indices, key, block_table, ends, kv_lens, workspace
    )
    return output
