"""KDA's gates. Its state decays at another rate for each channel of the key."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from vllm_ascend.attention.recurrent.kernels.convolution import softplus
from vllm_ascend.kernels.layers.tiling import heads_per_tile, token_and_head_grid


class KdaInputs(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    log_decay: Tensor  # (tokens, heads, head size), in fp32.
    beta: Tensor  # (tokens, heads), in fp32.


@triton.jit(do_not_specialize=["b_ptr", "num_tokens"])
def channel_gates_kernel(
    f_ptr,
    b_ptr,
    a_log_ptr,
    dt_bias_ptr,
    log_decay_ptr,
    beta_ptr,
    num_tokens,
    B_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    TILE: tl.constexpr,
    LOWER_BOUND: tl.constexpr,
):
    for first_head in range(tl.program_id(1) * TILE, HEADS, tl.num_programs(1) * TILE):
        heads = first_head + tl.arange(0, TILE)
        is_head = heads < HEADS
        channels = heads[:, None] * HEAD_DIM + tl.arange(0, HEAD_DIM)[None, :]
        mask = heads[:, None] < HEADS
        rate = tl.exp(tl.load(a_log_ptr + heads, mask=is_head, other=0.0))[:, None]
        dt_bias = tl.load(dt_bias_ptr + channels, mask=mask, other=0.0)
        for token in range(tl.program_id(0), num_tokens, tl.num_programs(0)):
            row = tl.cast(token, tl.int64)
            offsets = row * (HEADS * HEAD_DIM) + channels
            dt = tl.load(f_ptr + offsets, mask=mask, other=0.0).to(tl.float32) + dt_bias
            if LOWER_BOUND is None:
                log_decay = -rate * softplus(dt)
            else:
                log_decay = LOWER_BOUND * tl.sigmoid(rate * dt)
            tl.store(log_decay_ptr + offsets, log_decay, mask=mask)
            b = tl.load(b_ptr + row * B_STRIDE + heads, mask=is_head, other=0.0).to(tl.float32)
            tl.store(beta_ptr + row * HEADS + heads, tl.sigmoid(b), mask=is_head)


def channel_gates(
    f: Tensor, b: Tensor, a_log: Tensor, dt_bias: Tensor, lower_bound: float | None
) -> tuple[Tensor, Tensor]:
    """The log of the decay, and beta. With a `lower_bound`, a sigmoid takes softplus's place."""
    num_tokens, num_heads = b.shape
    head_dim = f.shape[1] // num_heads
    log_decay = f.new_empty(num_tokens, num_heads, head_dim, dtype=torch.float32)
    beta = f.new_empty(num_tokens, num_heads, dtype=torch.float32)
    tile = heads_per_tile(num_heads, head_dim)
    channel_gates_kernel[token_and_head_grid(num_tokens, triton.cdiv(num_heads, tile))](
        f_ptr=f.contiguous(),
        b_ptr=b,
        a_log_ptr=a_log,
        dt_bias_ptr=dt_bias,
        log_decay_ptr=log_decay,
        beta_ptr=beta,
        num_tokens=num_tokens,
        B_STRIDE=b.stride(0),
        HEADS=num_heads,
        HEAD_DIM=head_dim,
        TILE=tile,
        LOWER_BOUND=lower_bound,
    )
    return log_decay, beta
