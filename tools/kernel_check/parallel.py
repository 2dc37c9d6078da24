"""What MiniMax-M2 launches across ranks, GLM-4.5's attention, and an earlier pipeline stage."""

from unittest import mock

from torch import bfloat16, float16, float32, int64
from vllm.model_executor.layers.minimax_rms_norm import rms_norm_tp
from vllm.v1.worker.gpu import input_batch

from tools.kernel_check.step import MODEL_LEN, TOKENS, Step, tensor
from vllm_ascend.kernels.layers.norm_rotary import split_norm_rotate

HEAD = 128


def launch_all() -> None:
    _minimax()
    _glm()
    _earlier_stage()


def _minimax() -> None:
    cases = [(ranks, bfloat16) for ranks in (2, 4, 8, 16)] + [(8, float16), (8, float32)]
    for ranks, dtype in cases:
        q, kv = 48 // ranks * HEAD, max(8 // ranks, 1) * HEAD
        inputs = tensor(dtype, TOKENS, q + 2 * kv), tensor(dtype, q), tensor(dtype, kv)
        with mock.patch.object(rms_norm_tp, "_all_reduce_variance", lambda variance: variance):
            rms_norm_tp._minimax_qk_norm_tp_fallback(*inputs, q, kv, 0, ranks, 1e-6)


def _glm() -> None:
    table, weight = tensor(bfloat16, MODEL_LEN, HEAD // 2), tensor(bfloat16, HEAD)
    for heads, kv_heads in ((96, 8), (12, 1), (6, 1)):
        qkv = tensor(bfloat16, TOKENS, (heads + 2 * kv_heads) * HEAD)
        split_norm_rotate(tensor(int64, TOKENS), qkv, weight, weight, 1e-5, table, heads, kv_heads)


def _earlier_stage() -> None:
    for drafts in (0, 1, 8):
        step = Step(drafts)
        step.call(
            input_batch.post_update,
            output_bin_counts=None,
            query_start_loc=None,
            draft_tokens=step.draft_tokens if drafts else None,
            draft_tokens_out=step.draft_tokens,
        )
