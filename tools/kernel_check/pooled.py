"""The launches of attention by pooled keys, at Qwen3.8-Flash-Next's and GLM-5.3-Flash's sizes."""

import torch
from torch import bfloat16, float16, float32, int8, int32, int64

from tools.kernel_check.hybrids import MAX_BLOCKS, PAGES
from tools.kernel_check.step import BLOCK_SIZE, EPS, REQUESTS, TOKENS, tensor
from vllm_ascend.attention.pooled.kernels.int8_rows import store_int8_rows
from vllm_ascend.attention.pooled.kernels.lists import lay_out, list_groups
from vllm_ascend.attention.pooled.kernels.pooling import MeanPooling, SoftmaxPooling, pool_groups
from vllm_ascend.attention.pooled.kernels.rows import store_rows

TOP_K = 512


def launch_all() -> None:
    for num_kv_heads, dtype in [(2, bfloat16), (1, float16)]:
        mean = MeanPooling(tensor(dtype, 128), EPS, rotary_dim=64)
        _layer(num_kv_heads, dtype, mean, index_heads=4, has_weights=False)
    softmax = SoftmaxPooling(tensor(float32, 4, 128))
    _layer(1, bfloat16, softmax, index_heads=32, has_weights=True)
    _layer(1, bfloat16, softmax, index_heads=32, has_weights=True, is_int8=True)


def _layer(
    num_kv_heads: int,
    dtype: torch.dtype,
    pooling: MeanPooling | SoftmaxPooling,
    index_heads: int,
    has_weights: bool,
    is_int8: bool = False,
) -> None:
    layout = lay_out(
        query_start_loc=tensor(int32, REQUESTS + 1),
        seq_lens=tensor(int32, REQUESTS),
        block_table=tensor(int32, REQUESTS, MAX_BLOCKS),
        phase_block_table=tensor(int32, 4 * REQUESTS, MAX_BLOCKS),
        num_tokens=TOKENS,
        num_kv_heads=num_kv_heads,
        shares_pages=not is_int8,
    )
    cache = tensor(dtype, PAGES, 1, BLOCK_SIZE, layout.heads_before_keys * 512 + 64)
    slot_mapping, states = tensor(int64, TOKENS), tensor(dtype, TOKENS, 256)
    pool_groups(layout, slot_mapping, states, cache, pooling)
    latents = tensor(dtype, TOKENS, num_kv_heads * 512)
    if is_int8:
        store_int8_rows(layout, slot_mapping, latents, tensor(int8, PAGES, BLOCK_SIZE, 656))
    rows = layout, slot_mapping, latents, states, cache
    weights = tensor(dtype, TOKENS, index_heads) if has_weights else None
    store_rows(*rows, tensor(dtype, TOKENS, index_heads, 128), weights)
    store_rows(*rows, index_query=None, index_weights=None)  # A draft that repeats a choice.
    list_groups(layout, tensor(int32, TOKENS, 1, TOP_K))
