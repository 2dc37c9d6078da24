"""What MiniMax-M2 launches across ranks, and what an earlier pipeline stage does."""

from unittest import mock

import torch
from torch import bfloat16, float16, float32
from vllm.model_executor.layers.minimax_rms_norm import rms_norm_tp
from vllm.v1.worker.gpu import input_batch

from tools.kernel_check.step import EPS, HEAD_SIZE, TOKENS, Step, tensor

MINIMAX_HEADS = 48
MINIMAX_KV_HEADS = 8


def launch_all() -> None:
    for tp_size in (2, 4, 8, 16):
        _minimax_norm(tp_size, bfloat16)
    for dtype in (float16, float32):
        _minimax_norm(tp_size=8, dtype=dtype)
    for drafts in (0, 1, 8):
        _earlier_stage(Step(drafts))


def _minimax_norm(tp_size: int, dtype: torch.dtype) -> None:
    q_size = MINIMAX_HEADS // tp_size * HEAD_SIZE
    kv_size = max(MINIMAX_KV_HEADS // tp_size, 1) * HEAD_SIZE
    with mock.patch.object(rms_norm_tp, "_all_reduce_variance", lambda variance: variance):
        rms_norm_tp._minimax_qk_norm_tp_fallback(
            qkv=tensor(dtype, TOKENS, q_size + 2 * kv_size),
            q_weight=tensor(dtype, q_size),
            k_weight=tensor(dtype, kv_size),
            q_size=q_size,
            kv_size=kv_size,
            tp_rank=0,
            tp_world=tp_size,
            eps=EPS,
        )


def _earlier_stage(step: Step) -> None:
    step.call(
        input_batch.post_update,
        output_bin_counts=None,
        query_start_loc=None,
        draft_tokens=step.draft_tokens if step.drafts else None,
        draft_tokens_out=step.draft_tokens,
    )
