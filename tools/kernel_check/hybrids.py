"""A hybrid's launches, at the sizes of Qwen3.5-27B and Qwen3-Next."""

from types import SimpleNamespace

import torch
from torch import bfloat16, float16, float32, int32, int64
from vllm.model_executor.layers.mamba.ops import gather_initial_states, scatter_states
from vllm.v1.worker import mamba_utils
from vllm.v1.worker.gpu.model_states import mamba_hybrid

from tools.kernel_check.step import BLOCK_SIZE, META, MODEL_LEN, REQUESTS, TOKENS, tensor
from vllm_ascend.attention.dense.paired_cache_kernel import write_pairs
from vllm_ascend.attention.recurrent.kernels.convolution import TAPS, convolve
from vllm_ascend.attention.recurrent.kernels.delta_rule import recur
from vllm_ascend.attention.recurrent.kernels.gated_norm import norm_and_gate
from vllm_ascend.attention.recurrent.kernels.steps import fill_steps, new_steps

KEY_HEADS = 16
VALUE_HEADS = 48
SIZE = 128
SLOTS = 16
STATE_BLOCK = 896
LAYERS = 48
TABLE_WIDTH = MODEL_LEN // BLOCK_SIZE


def launch_all() -> None:
    # Key heads, value heads and whether they are interleaved: both models whole, and split.
    shapes = [(KEY_HEADS, VALUE_HEADS, False), (2, 6, False), (16, 32, True), (4, 8, True)]
    for shape in shapes:
        _layer(*shape, bfloat16, bfloat16 if shape[2] else float32)
    _layer(*shapes[0], float16, float32)
    _layer(*shapes[2], float16, float16)
    for width, dtype in ((4 * 256, bfloat16), (256, bfloat16), (32 * 128, float16)):
        rows = tensor(dtype, TOKENS, width)
        write_pairs(rows, rows, tensor(dtype, 8, 2, BLOCK_SIZE, width), tensor(int64, TOKENS))
    _runner()


def _layer(
    keys: int, values: int, interleaved: bool, dtype: torch.dtype, kept: torch.dtype
) -> None:
    channels = (2 * keys + values) * SIZE
    steps = new_steps(REQUESTS, META)
    counts = tensor(int32, REQUESTS + 1)
    table = tensor(int32, REQUESTS, TABLE_WIDTH)
    fill_steps(steps, counts, counts, counts, counts, SLOTS, STATE_BLOCK, table.shape[1])
    qkvz = tensor(dtype, TOKENS, channels + values * SIZE)
    states = tensor(kept, 8, values, SIZE, SIZE)
    ba = tensor(dtype, TOKENS, 2 * values)
    conv_weight = tensor(dtype, TAPS, channels)
    a_log = tensor(float32, values)
    dt_bias = tensor(dtype, values)
    conv_states = tensor(dtype, 8, SLOTS + 2, channels)
    inputs = convolve(
        qkvz, ba, conv_weight, a_log, dt_bias, conv_states, steps, table, TOKENS, interleaved
    )
    recur(inputs, states, steps, table, inputs.value)
    if interleaved:
        gate = qkvz.view(TOKENS, keys, -1)[..., -values // keys * SIZE :]
    else:
        gate = qkvz[:, channels:].view(TOKENS, values, SIZE)
    activations = (True, False) if keys == 2 else (True,)
    for silu in activations:
        norm_and_gate(inputs.value, gate, tensor(dtype, SIZE), 1e-6, silu, steps)
    if dtype == bfloat16:
        slots, resumes = tensor(int32, 4), tensor(torch.bool, 4)
        initial = gather_initial_states.gather_initial_states(states, slots, resumes, dtype)
        scatter_states.scatter_states(states, initial, slots)


def _runner() -> None:
    slots, counts = tensor(int64, REQUESTS), tensor(int32, REQUESTS + 1)
    mamba_hybrid._scatter_num_accepted_kernel[(REQUESTS,)](slots, counts, counts)
    mamba_hybrid._fill_num_accepted_kernel[(REQUESTS,)](slots, counts, 1)
    mamba_hybrid.preprocess_mamba_align_fused_kernel[(1,)](
        slots, *[counts] * 6, REQUESTS, BLOCK_SIZE=256, MAMBA_BLOCK_SIZE=STATE_BLOCK
    )
    wide, narrow = tensor(int64, 2 * LAYERS), tensor(int32, 2 * LAYERS)
    context = SimpleNamespace(
        **dict.fromkeys(("block_table_ptrs", "state_base_addrs", "state_block_strides"), wide),
        **dict.fromkeys(("state_inner_sizes", "state_dim_row_stride"), wide),
        **dict.fromkeys(("state_elem_sizes", "state_conv_widths", "state_group_indices"), narrow),
        state_dim_row_count=narrow,
        num_accepted_tokens_snapshot=counts,
        block_table_stride_req=TABLE_WIDTH,
        block_size=STATE_BLOCK,
        num_states=2 * LAYERS,
        is_initialized=True,
        replayssm=None,
    )
    copies = mamba_utils.MambaSpecDecodeGPUContext
    copies.run_fused_precopy(context, REQUESTS, counts, counts, counts, slots)
    copies.run_fused_postprocess_align(context, REQUESTS, counts, counts, counts, slots)
