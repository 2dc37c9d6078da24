"""Biased attention's launches at Inkling-Small's shapes, and those of MTP with several modules."""

from types import SimpleNamespace

import torch
from torch import bfloat16, float16, float32, int32, int64
from vllm.v1.worker.gpu.spec_decode.multi_module_mtp import speculator

from tools.kernel_check.step import BLOCK_SIZE, EPS, REQUESTS, TOKENS, Step, tensor
from vllm_ascend.attention.biased import limits
from vllm_ascend.attention.biased.kernels.convolution import Ring, convolve
from vllm_ascend.attention.biased.kernels.near_keys import find_near_keys, near_bias

BLOCKS = 1 << 16
HEADS, KV_HEADS, HEAD_SIZE, HIDDEN_SIZE = 32, 8, 128, 4096


def launch_all() -> None:
    for tp_size, dtype in ((1, bfloat16), (4, bfloat16), (8, bfloat16), (8, float16), (8, float32)):
        _layer(Step(8), tp_size, dtype)
    for drafts in (2, 8):
        _modules(Step(drafts))


def _layer(step: Step, tp_size: int, dtype: torch.dtype) -> None:
    common = SimpleNamespace(
        query_start_loc=step.query_start_loc,
        seq_lens=step.seq_lens,
        block_table_tensor=step.block_table,
        slot_mapping=tensor(int64, TOKENS),
    )
    kv_width, hidden_width = KV_HEADS * HEAD_SIZE // tp_size, HIDDEN_SIZE // tp_size
    plane = tensor(dtype, BLOCKS, BLOCK_SIZE, kv_width)
    ring = Ring(plane, limits.ring_rows(kv_width, hidden_width), kv_width + hidden_width, 0)
    key = tensor(dtype, TOKENS, 6656 // tp_size)[:, :kv_width]
    taps = tensor(float32, limits.TAPS, kv_width)
    convolve(key, taps, ring, common, plane, common.slot_mapping)
    convolve(key, taps, ring, common, plane, common.slot_mapping, tensor(dtype, HEAD_SIZE), EPS)
    x = tensor(dtype, TOKENS, hidden_width)
    taps = tensor(float32, limits.TAPS, hidden_width)
    convolve(x, taps, ring._replace(first_column=kv_width), common, x)

    tiles = tensor(int32, TOKENS // limits.TILE_ROWS)
    for extent, is_window in ((512, True), (1024, False)):
        near = find_near_keys(common, tiles, tiles, limits.TILE_ROWS, extent)
        by_distance = tensor(dtype, len(tiles), limits.TILE_ROWS, HEADS // tp_size, extent)
        near_bias(by_distance, near, is_window)


def _modules(step: Step) -> None:
    num_kept = step.drafts - 1
    step.num_cached_tokens = tensor(int32, REQUESTS)
    step.cached_draft_input_ids = tensor(int64, REQUESTS, num_kept)
    step.draft_input_id_overrides = tensor(int64, REQUESTS, num_kept)
    step.next_prefill_tokens = tensor(int32, step.drafts, REQUESTS)
    step.cached_target_hidden_states = tensor(bfloat16, REQUESTS, num_kept, HIDDEN_SIZE)
    step.hidden_states = tensor(bfloat16, TOKENS, HIDDEN_SIZE)
    step.target_hidden_states = step.draft_input_hidden_states = step.hidden_states
    # Images are refused beside several modules, so they get no embeddings.
    step.input_embeds = step.draft_embeds = None
    step.draft_input_embeds = step.cached_draft_input_embeds = None
    step.call(speculator.prepare_input_buffers)
    step.call(speculator.prepare_input_hidden_states_and_embeddings, max_query_len=TOKENS)
    step.call(speculator.pad_trailing_draft_slots, slot_mappings=tensor(int64, 12, TOKENS))
    step.call(speculator.cache_inputs, use_input_embeds=False)
    step.call(speculator.update_draft_inputs, draft_tokens=tensor(int64, REQUESTS))
