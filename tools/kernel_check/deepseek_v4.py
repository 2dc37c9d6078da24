"""DeepSeek-V4-Flash's launches, at its published sizes."""

from typing import NamedTuple

import torch
from torch import bfloat16, float16, float32, int32, int64
from vllm.models.deepseek_v4.common.ops import fused_mtp_input_rmsnorm as mtp

from tools.kernel_check.step import EPS, MODEL_LEN, REQUESTS, TOKENS, tensor
from vllm_ascend.attention.deepseek_v4.kernels import keys, pooling, rows
from vllm_ascend.kernels.layers import hyper_connections
from vllm_ascend.kernels.layers.sqrtsoftplus_routing import route_by_sqrtsoftplus

HIDDEN_SIZE = 4096
HC_MULT = 4
EXPERTS = 256
EXPERTS_PER_TOKEN = 6
WINDOW = 128
HEAD_DIM = 512
ROPE_DIM = 64
Q_LORA_RANK = 1024
INDEX_HEADS = 64
INDEX_DIM = 128
INDEX_TOP_K = 512
PAGES = 4096


class Compressor(NamedTuple):
    head_dim: int
    width: int  # A token's values. It has as many gates.


# By the layer's compression ratio. A sparse layer's second compressor is its indexer's.
COMPRESSORS = {
    1: [],
    4: [Compressor(HEAD_DIM, width=2 * HEAD_DIM), Compressor(INDEX_DIM, width=2 * INDEX_DIM)],
    128: [Compressor(HEAD_DIM, width=HEAD_DIM)],
}


def launch_all() -> None:
    for compress_ratio in COMPRESSORS:
        for num_heads in (64, 16, 8):
            _attention(bfloat16, num_heads, compress_ratio)
        _attention(float16, num_heads=8, compress_ratio=compress_ratio)
    for dtype in (bfloat16, float16):
        _hyper_connections(dtype)
        _mtp(dtype)
        _routing(dtype)


def _paged(dtype: torch.dtype, width: int) -> rows.Paged:
    return rows.Paged(
        cache=tensor(dtype, PAGES, rows.PAGE_VALUES.value // width, width),
        slot_mapping=tensor(int64, TOKENS),
        block_table=tensor(int32, REQUESTS, MODEL_LEN // 4),  # The smallest pages hold four tokens.
    )


def _attention(dtype: torch.dtype, num_heads: int, compress_ratio: int) -> None:
    compressors = COMPRESSORS[compress_ratio]
    has_indexer = len(compressors) == 2
    positions = tensor(int64, TOKENS)
    cos_sin_cache = tensor(float32, MODEL_LEN, ROPE_DIM)
    query = tensor(dtype, TOKENS, num_heads, HEAD_DIM)
    window = _paged(dtype, HEAD_DIM)
    states = [_paged(dtype, 2 * compressor.width) for compressor in compressors]
    entries = [_paged(dtype, compressor.head_dim) for compressor in compressors]
    layout = keys.lay_out(
        query_start_loc=tensor(int32, REQUESTS + 1),
        seq_lens=tensor(int32, REQUESTS),
        block_tables=[paged.block_table for paged in (window, *entries)],
        num_tokens=TOKENS,
        max_seq_len=MODEL_LEN,
        sliding_window=WINDOW,
        compress_ratio=compress_ratio,
    )
    new_keys = rows.Keys(
        positions=positions,
        cos_sin_cache=cos_sin_cache,
        kv=tensor(dtype, TOKENS, Q_LORA_RANK + HEAD_DIM)[:, Q_LORA_RANK:],
        norm_weight=tensor(dtype, HEAD_DIM),
        eps=EPS,
        swa_cache=window.cache,
        slot_mapping=window.slot_mapping,
    )
    score_width = sum(2 * compressor.width for compressor in compressors)
    if has_indexer:
        score_width += INDEX_HEADS
    rows.prepare_rows(
        new_keys,
        layout,
        query,
        attn_sink=tensor(float32, num_heads),
        states=states,
        kv_score=tensor(dtype, TOKENS, score_width) if compressors else None,
        index_query=tensor(dtype, TOKENS, INDEX_HEADS, INDEX_DIM) if has_indexer else None,
    )
    for compressor, own_states, own_entries in zip(compressors, states, entries, strict=True):
        pooling.pool(
            positions,
            cos_sin_cache,
            layout,
            ape=tensor(float32, compress_ratio, compressor.width),
            norm_weight=tensor(dtype, compressor.head_dim),
            eps=EPS,
            states=own_states,
            entries=own_entries,
        )
    topk_indices = tensor(int32, TOKENS, 1, INDEX_TOP_K) if has_indexer else None
    keys.list_keys(layout, topk_indices)
    rows.inverse_rotate(positions, cos_sin_cache, layout, attn_output=query)
    if not compressors:  # DSpark's layers are of this kind.
        rows.store_keys(new_keys)
        keys.list_keys(layout, draft_block_size=7)


def _hyper_connections(dtype: torch.dtype) -> None:
    num_mixes = (2 + HC_MULT) * HC_MULT
    residual = tensor(dtype, TOKENS, HC_MULT, HIDDEN_SIZE)
    mixes = tensor(float32, num_mixes, TOKENS)
    hc_scale = tensor(float32, 3)
    hc_base = tensor(float32, num_mixes)
    x, inv_rms = hyper_connections.collapse(
        residual, mixes, hc_scale, hc_base, rms_eps=EPS, hc_eps=EPS
    )
    hyper_connections.balance(
        mixes, hc_scale, hc_base, inv_rms, hc_eps=EPS, post_mult=2.0, sinkhorn_iters=20
    )
    hyper_connections.expand(x, residual, mixes)
    hyper_connections.expand(x, residual, mixes, output_fp32=residual.float())


def _mtp(dtype: torch.dtype) -> None:
    hidden_states = tensor(dtype, TOKENS, HIDDEN_SIZE)
    weight = tensor(dtype, HIDDEN_SIZE)
    mtp._FUSED_MTP_INPUT_RMSNORM_KERNEL(
        inputs_embeds=hidden_states,
        positions=tensor(int64, TOKENS),
        previous_hidden_states=tensor(dtype, TOKENS, HC_MULT, HIDDEN_SIZE),
        enorm_weight=weight,
        hnorm_weight=weight,
        eps=EPS,
        hc_mult=HC_MULT,
    )
    mtp._MTP_SHARED_HEAD_RMSNORM_KERNEL(hidden_states, weight, EPS)


def _routing(dtype: torch.dtype) -> None:
    for is_padding in (None, tensor(torch.bool, TOKENS)):
        for by_hash in (False, True):
            route_by_sqrtsoftplus(
                logits=tensor(dtype, TOKENS, EXPERTS),
                top_k=EXPERTS_PER_TOKEN,
                routed_scaling_factor=1.5,
                bias=None if by_hash else tensor(float32, EXPERTS),
                hash_ids=tensor(int32, TOKENS, EXPERTS_PER_TOKEN) if by_hash else None,
                is_padding=is_padding,
            )
