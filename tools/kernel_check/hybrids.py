"""A hybrid's launches, at the sizes of Qwen3.5-27B and Qwen3-Next."""

from types import SimpleNamespace
from typing import NamedTuple

import torch
from torch import bfloat16, float16, float32, int32, int64
from vllm.model_executor.layers.mamba.ops.gather_initial_states import gather_initial_states
from vllm.model_executor.layers.mamba.ops.scatter_states import scatter_states
from vllm.v1.worker import mamba_utils
from vllm.v1.worker.gpu.model_states import mamba_hybrid

from tools.kernel_check.step import BLOCK_SIZE, EPS, META, MODEL_LEN, REQUESTS, TOKENS, tensor
from vllm_ascend.attention.dense.paired_cache_kernel import write_pairs
from vllm_ascend.attention.recurrent.kernels.convolution import TAPS, convolve
from vllm_ascend.attention.recurrent.kernels.delta_rule import recurrent_delta_rule
from vllm_ascend.attention.recurrent.kernels.gated_norm import norm_and_gate
from vllm_ascend.attention.recurrent.kernels.steps import fill_steps, new_steps

SIZE = 128  # Of a key head, and of a value head.
STATE_SLOTS = 16
STATE_BLOCK_SIZE = 896
LAYERS = 48
MAX_BLOCKS = MODEL_LEN // BLOCK_SIZE
PAGES = 8  # No launch depends on it.


class DeltaHeads(NamedTuple):
    """The heads on one rank."""

    k_heads: int
    v_heads: int
    interleaved: bool


QWEN3_5 = DeltaHeads(k_heads=16, v_heads=48, interleaved=False)
QWEN3_5_TP8 = DeltaHeads(k_heads=2, v_heads=6, interleaved=False)
QWEN3_NEXT = DeltaHeads(k_heads=16, v_heads=32, interleaved=True)
QWEN3_NEXT_TP4 = DeltaHeads(k_heads=4, v_heads=8, interleaved=True)


def launch_all() -> None:
    _layer(QWEN3_5, bfloat16, state_dtype=float32)
    _layer(QWEN3_5, float16, state_dtype=float32)
    _layer(QWEN3_5_TP8, bfloat16, state_dtype=float32)
    _layer(QWEN3_5_TP8, bfloat16, state_dtype=float32, silu=False)
    _layer(QWEN3_NEXT, bfloat16, state_dtype=bfloat16)
    _layer(QWEN3_NEXT, float16, state_dtype=float16)
    _layer(QWEN3_NEXT_TP4, bfloat16, state_dtype=bfloat16)
    _cache_write(width=4 * 256, dtype=bfloat16)
    _cache_write(width=256, dtype=bfloat16)
    _cache_write(width=32 * 128, dtype=float16)
    _runner()


def _layer(
    heads: DeltaHeads, dtype: torch.dtype, state_dtype: torch.dtype, silu: bool = True
) -> None:
    channels = (2 * heads.k_heads + heads.v_heads) * SIZE
    block_table = tensor(int32, REQUESTS, MAX_BLOCKS)
    qkvz = tensor(dtype, TOKENS, channels + heads.v_heads * SIZE)
    ssm_state = tensor(state_dtype, PAGES, heads.v_heads, SIZE, SIZE)
    steps = new_steps(REQUESTS, META)
    fill_steps(
        steps,
        query_start_loc=tensor(int32, REQUESTS + 1),
        seq_lens=tensor(int32, REQUESTS),
        cu_num_logits=tensor(int32, REQUESTS + 1),
        num_accepted_tokens=tensor(int32, REQUESTS),
        num_state_slots=STATE_SLOTS,
        block_size=STATE_BLOCK_SIZE,
        max_num_blocks=MAX_BLOCKS,
    )
    inputs = convolve(
        qkvz,
        ba=tensor(dtype, TOKENS, 2 * heads.v_heads),
        conv_weight=tensor(dtype, TAPS, channels),
        a_log=tensor(float32, heads.v_heads),
        dt_bias=tensor(dtype, heads.v_heads),
        conv_state=tensor(dtype, PAGES, STATE_SLOTS + 2, channels),
        steps=steps,
        block_table=block_table,
        interleaved=heads.interleaved,
    )
    attn_output = torch.empty_like(inputs.value)
    recurrent_delta_rule(inputs, ssm_state, steps, block_table, attn_output)
    if heads.interleaved:
        z_size = heads.v_heads // heads.k_heads * SIZE
        z = qkvz.view(TOKENS, heads.k_heads, -1)[..., -z_size:]
    else:
        z = qkvz[:, channels:].view_as(attn_output)
    norm_and_gate(attn_output, z, weight=tensor(dtype, SIZE), eps=EPS, silu=silu, steps=steps)
    if dtype == bfloat16:  # The chunk operator takes no other.
        pages = tensor(int32, 4)
        initial = gather_initial_states(ssm_state, pages, tensor(torch.bool, 4), dtype)
        scatter_states(ssm_state, initial, pages)


def _cache_write(width: int, dtype: torch.dtype) -> None:
    write_pairs(
        key=tensor(dtype, TOKENS, width),
        value=tensor(dtype, TOKENS, width),
        kv_cache=tensor(dtype, PAGES, 2, BLOCK_SIZE, width),
        slot_mapping=tensor(int64, TOKENS),
    )


def _runner() -> None:
    idx_mapping = tensor(int64, REQUESTS)
    counts = tensor(int32, REQUESTS)
    mamba_hybrid._scatter_num_accepted_kernel[(REQUESTS,)](
        idx_mapping, num_sampled_ptr=counts, num_accepted_ptr=counts
    )
    mamba_hybrid._fill_num_accepted_kernel[(REQUESTS,)](
        idx_mapping, num_accepted_ptr=counts, num_sampled=1
    )
    mamba_hybrid.preprocess_mamba_align_fused_kernel[(1,)](
        idx_mapping,
        state_idx_ptr=counts,
        num_computed_tokens_ptr=counts,
        query_start_loc_ptr=tensor(int32, REQUESTS + 1),
        num_accepted_tokens_ptr=counts,
        src_col_ptr=counts,
        src_off_ptr=counts,
        num_reqs=REQUESTS,
        BLOCK_SIZE=256,
        MAMBA_BLOCK_SIZE=STATE_BLOCK_SIZE,
    )

    # The real context owns buffers that need a device, so its methods get a stand-in for `self`.
    num_states = 2 * LAYERS
    context = SimpleNamespace(
        block_table_ptrs=tensor(int64, num_states),
        state_base_addrs=tensor(int64, num_states),
        state_block_strides=tensor(int64, num_states),
        state_inner_sizes=tensor(int64, num_states),
        state_dim_row_stride=tensor(int64, num_states),
        state_elem_sizes=tensor(int32, num_states),
        state_conv_widths=tensor(int32, num_states),
        state_group_indices=tensor(int32, num_states),
        state_dim_row_count=tensor(int32, num_states),
        num_accepted_tokens_snapshot=counts,
        block_table_stride_req=MAX_BLOCKS,
        block_size=STATE_BLOCK_SIZE,
        num_states=num_states,
        is_initialized=True,
        replayssm=None,
    )
    mamba_utils.MambaSpecDecodeGPUContext.run_fused_precopy(
        context,
        num_reqs=REQUESTS,
        state_idx_gpu=counts,
        src_col_gpu=counts,
        token_bias_gpu=counts,
        idx_mapping=idx_mapping,
    )
    mamba_utils.MambaSpecDecodeGPUContext.run_fused_postprocess_align(
        context,
        num_reqs=REQUESTS,
        num_accepted_tokens_gpu=counts,
        state_idx_gpu=counts,
        new_num_computed_tokens_gpu=counts,
        idx_mapping=idx_mapping,
    )
