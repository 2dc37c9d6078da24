"""The launches of KDA, attention residuals and SiTU, at the sizes of Kimi-K3 and Kimi-Linear."""

import torch
from torch import bfloat16, float16, float32, int32, int64

from tools.kernel_check.hybrids import MAX_BLOCKS, PAGES, SIZE, STATE_SLOTS
from tools.kernel_check.step import BLOCK_SIZE, EPS, META, REQUESTS, TOKENS, tensor
from vllm_ascend.attention.latent.inputs_kernel import store_and_rotate
from vllm_ascend.attention.recurrent.kernels.channel_gates import KdaInputs, channel_gates
from vllm_ascend.attention.recurrent.kernels.chunks import CHUNK, Chunks, chunked_kda
from vllm_ascend.attention.recurrent.kernels.convolution import TAPS, convolve_qkv
from vllm_ascend.attention.recurrent.kernels.delta_rule import recurrent_delta_rule
from vllm_ascend.attention.recurrent.kernels.gated_norm import norm_and_gate
from vllm_ascend.attention.recurrent.kernels.steps import new_steps
from vllm_ascend.kernels.layers.attention_residuals import mix_residuals
from vllm_ascend.kernels.layers.situ import situ

K3_WIDTH = 7168
K3_BLOCKS = 8
K3_TOP_K = 16


def launch_all() -> None:
    _kda(num_heads=6, dtype=bfloat16, lower_bound=-5.0)  # K3 on 16 ranks.
    _kda(num_heads=32, dtype=float16, lower_bound=None)  # Kimi-Linear on one.
    for num_heads in (8, 64):  # GLM-5.3-Flash on eight ranks, and under data parallelism alone.
        _kda(num_heads=num_heads, dtype=bfloat16, lower_bound=-5.0)
    for num_blocks in (1, 4, K3_BLOCKS):
        _residuals(num_blocks, delta=tensor(bfloat16, TOKENS, K3_WIDTH))
    _residuals(K3_BLOCKS, delta=None)
    routed_rows = tensor(bfloat16, TOKENS * K3_TOP_K, 2 * 3072)
    situ(routed_rows, beta=4.0, linear_beta=25.0, num_used_rows=tensor(int64))
    situ(tensor(bfloat16, TOKENS, 2 * 384), beta=4.0, linear_beta=None)
    store_and_rotate(
        positions=tensor(int64, TOKENS),
        cos_sin_cache=None,
        query=tensor(bfloat16, TOKENS, 6, 192),
        kv=tensor(bfloat16, TOKENS, 2112)[:, 1536:],
        weight=tensor(bfloat16, 512),
        eps=EPS,
        slot_mapping=tensor(int64, TOKENS),
        planes=[tensor(bfloat16, PAGES, BLOCK_SIZE, width) for width in (512, 64)],
    )


def _kda(num_heads: int, dtype: torch.dtype, lower_bound: float | None) -> None:
    width = num_heads * SIZE
    steps, block_table = new_steps(REQUESTS, META), tensor(int32, REQUESTS, MAX_BLOCKS)
    ssm_state = tensor(float32, PAGES, num_heads, SIZE, SIZE)
    gates = tensor(dtype, TOKENS, width + SIZE + num_heads)
    log_decay, beta = channel_gates(
        f=tensor(dtype, TOKENS, width),
        b=gates[:, -num_heads:],
        a_log=tensor(float32, num_heads),
        dt_bias=tensor(float32, width),
        lower_bound=lower_bound,
    )
    query, key, value = convolve_qkv(
        tensor(dtype, TOKENS, 3 * width),
        conv_weight=tensor(float32, TAPS, 3 * width),
        conv_state=tensor(dtype, PAGES, STATE_SLOTS + 2, 3 * width),
        steps=steps,
        block_table=block_table,
        num_v_heads=num_heads,
        head_dim=SIZE,
    )
    inputs = KdaInputs(query, key, value, log_decay, beta)
    output = torch.empty_like(value)
    recurrent_delta_rule(inputs, ssm_state, steps, block_table, output)
    num_chunks = TOKENS // CHUNK.value + REQUESTS
    chunks = Chunks(tensor(int32, num_chunks + 1), tensor(int32, REQUESTS + 1))
    chunked_kda(inputs, chunks, ssm_state, steps, block_table, output)
    gate = gates[:, :width].view_as(output)
    norm_and_gate(output, gate, weight=tensor(dtype, SIZE), eps=EPS, silu=False, steps=steps)


def _residuals(num_blocks: int, delta: torch.Tensor | None) -> None:
    mix_residuals(
        prefix=tensor(bfloat16, TOKENS, K3_WIDTH),
        delta=delta,
        blocks=tensor(bfloat16, TOKENS, K3_BLOCKS, K3_WIDTH),
        num_blocks=num_blocks,
        norm_weight=tensor(bfloat16, K3_WIDTH),
        query=tensor(bfloat16, 1, K3_WIDTH),
        eps=EPS,
        write_index=K3_BLOCKS - 1,
    )
