"""DeepSeek-V4-Flash's launches, at its published sizes."""

import torch
from torch import bfloat16, float16, float32, int32, int64
from vllm.models.deepseek_v4.common.ops import fused_mtp_input_rmsnorm as mtp

from tools.kernel_check.step import MODEL_LEN, REQUESTS, TOKENS, tensor
from vllm_ascend.attention.deepseek_v4.kernels import keys, pooling, rows
from vllm_ascend.kernels.layers import hyper_connections
from vllm_ascend.kernels.layers.sqrtsoftplus_routing import route_by_sqrtsoftplus

HIDDEN = 4096
STREAMS = 4
EXPERTS = 256
TOP_K = 6
WINDOW = 128


def launch_all() -> None:
    for dtype, heads in ((bfloat16, 64), (bfloat16, 16), (bfloat16, 8), (float16, 8)):
        for ratio in (1, 4, 128):
            _attention(dtype, heads, ratio)
        _streams(dtype)
        logits, padding = tensor(dtype, TOKENS, EXPERTS), tensor(torch.bool, TOKENS)
        for marks in (None, padding):
            route_by_sqrtsoftplus(logits, TOP_K, 1.5, tensor(float32, EXPERTS), None, marks)
            route_by_sqrtsoftplus(logits, TOP_K, 1.5, None, tensor(int32, TOKENS, TOP_K), marks)


def _attention(dtype: torch.dtype, heads: int, ratio: int) -> None:
    positions = slots = tensor(int64, TOKENS)
    angles = tensor(float32, MODEL_LEN, 64)
    table = tensor(int32, REQUESTS, MODEL_LEN // 4)  # The smallest pages hold four tokens.

    def paged(width: int) -> rows.Paged:
        return rows.Paged(tensor(dtype, 4096, rows.NULL_BLOCK.value // width, width), slots, table)

    # A compressor's entry, and its values for a token.
    compressors = {1: [], 4: [(512, 1024), (128, 256)], 128: [(512, 512)]}[ratio]
    lengths = tensor(int32, REQUESTS + 1), tensor(int32, REQUESTS)
    tables = [table] * (1 + len(compressors))
    layout = keys.lay_out(*lengths, tables, TOKENS, MODEL_LEN, WINDOW, ratio)
    kv, query = tensor(dtype, TOKENS, 1536)[:, 1024:], tensor(dtype, TOKENS, heads, 512)
    window = rows.Keys(positions, angles, kv, tensor(dtype, 512), 1e-6, paged(512).cache, slots)
    states = [paged(2 * width) for _, width in compressors]
    scoring = [tensor(dtype, TOKENS, 2624), tensor(dtype, TOKENS, 64, 128)][: len(states)]
    rows.prepare_rows(window, layout, query, tensor(float32, heads), states, *scoring)
    for (size, width), state in zip(compressors, states, strict=True):
        weights = tensor(float32, ratio, width), tensor(dtype, size), 1e-6
        pooling.pool(positions, angles, layout, *weights, state, paged(size))
    keys.list_keys(layout, tensor(int32, TOKENS, 1, 512) if ratio == 4 else None)
    rows.turn_back(positions, angles, layout, query)
    if ratio == 1:  # DSpark's.
        rows.store_keys(window)
        keys.list_keys(layout, block=7)


def _streams(dtype: torch.dtype) -> None:
    streams, mixes = tensor(dtype, TOKENS, STREAMS, HIDDEN), tensor(float32, 24, TOKENS)
    scale, base, weight = tensor(float32, 3), tensor(float32, 24), tensor(dtype, HIDDEN)
    block, norms = hyper_connections.collapse(streams, mixes, scale, base, 1e-6, 1e-6)
    hyper_connections.balance(mixes, scale, base, norms, 1e-6, 2.0, 20)
    for wide in (None, streams.float()):
        hyper_connections.expand(block, streams, mixes, wide)
    positions = tensor(int64, TOKENS)
    mtp._FUSED_MTP_INPUT_RMSNORM_KERNEL(block, positions, streams, weight, weight, 1e-6, STREAMS)
    mtp._MTP_SHARED_HEAD_RMSNORM_KERNEL(block, weight, 1e-6)
