"""Qwen4's residual streams, which lie side by side in a row and are each normed by themselves."""

import triton
import triton.language as tl
from torch import Tensor

from vllm_ascend.kernels.layers.tiling import token_grid


@triton.jit
def _load(row_ptr, WIDTH: tl.constexpr):
    lanes = tl.arange(0, triton.next_power_of_2(WIDTH))
    return tl.load(row_ptr + lanes, mask=lanes < WIDTH, other=0.0).to(tl.float32)


@triton.jit
def _store(row_ptr, values, WIDTH: tl.constexpr):
    lanes = tl.arange(0, triton.next_power_of_2(WIDTH))
    tl.store(row_ptr + lanes, values, mask=lanes < WIDTH)


@triton.jit
def _normed(x, weight_ptr, eps, WIDTH: tl.constexpr):
    """The norm multiplies by one more than its weight."""
    x *= tl.rsqrt(tl.sum(x * x, axis=0) * (1.0 / WIDTH) + eps)
    return x + x * _load(weight_ptr, WIDTH)


@triton.jit(do_not_specialize=["num_tokens"])
def combine_and_norm_kernel(
    streams_ptr,
    block_output_ptr,
    injection_ptr,
    norm_weight_ptr,
    combined_ptr,
    normed_ptr,
    eps,
    num_tokens,
    BLOCK_OUTPUT_STRIDE: tl.constexpr,
    INJECTION_STRIDE: tl.constexpr,
    STREAMS: tl.constexpr,
    WIDTH: tl.constexpr,
):
    for item in range(tl.program_id(0), num_tokens * STREAMS, tl.num_programs(0)):
        token, stream = tl.cast(item // STREAMS, tl.int64), item % STREAMS
        start = tl.cast(item, tl.int64) * WIDTH
        x = _load(streams_ptr + start, WIDTH)
        if block_output_ptr is not None:
            update = _load(block_output_ptr + token * BLOCK_OUTPUT_STRIDE, WIDTH)
            if injection_ptr is not None:
                logit = tl.load(injection_ptr + token * INJECTION_STRIDE + stream).to(tl.float32)
                update *= 2.0 / (1.0 + tl.exp(logit * (-1.0 / STREAMS)))
            x += update
            _store(combined_ptr + start, x, WIDTH)
        if norm_weight_ptr is not None:
            normed = _normed(x, norm_weight_ptr + stream * WIDTH, eps, WIDTH)
            _store(normed_ptr + start, normed, WIDTH)


@triton.jit(do_not_specialize=["num_tokens"])
def gate_by_keys_kernel(
    key_ptr,
    value_ptr,
    streams_ptr,
    key_weight_ptr,
    query_weight_ptr,
    output_weight_ptr,
    gated_ptr,
    normed_ptr,
    eps,
    num_tokens,
    KV_STRIDE: tl.constexpr,
    STREAMS: tl.constexpr,
    WIDTH: tl.constexpr,
):
    for item in range(tl.program_id(0), num_tokens * STREAMS, tl.num_programs(0)):
        token, column = tl.cast(item // STREAMS, tl.int64), item % STREAMS * WIDTH
        start = tl.cast(item, tl.int64) * WIDTH
        key = _load(key_ptr + token * KV_STRIDE + column, WIDTH)
        key = _normed(key, key_weight_ptr + column, eps, WIDTH)
        query = _normed(_load(streams_ptr + start, WIDTH), query_weight_ptr + column, eps, WIDTH)
        score = tl.sum(key * query, axis=0) * WIDTH**-0.5
        root = tl.sqrt(tl.maximum(tl.abs(score), 1e-6))
        signed_root = tl.where(score > 0.0, root, tl.where(score < 0.0, -root, 0.0))
        gated = _load(value_ptr + token * KV_STRIDE, WIDTH) * (1.0 / (1.0 + tl.exp(-signed_root)))
        _store(gated_ptr + start, gated, WIDTH)
        _store(normed_ptr + start, _normed(gated, output_weight_ptr + column, eps, WIDTH), WIDTH)


def combine_and_norm(
    streams: Tensor,
    num_streams: int,
    block_output: Tensor | None = None,
    injection: Tensor | None = None,
    norm_weight: Tensor | None = None,
    eps: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """The streams with any `block_output` added, and those under any `norm_weight`.

    `injection` has a logit for how much of the output each stream takes.
    """
    streams = streams.contiguous()
    combined = streams if block_output is None else streams.new_empty(streams.shape)
    normed = combined if norm_weight is None else streams.new_empty(streams.shape)
    combine_and_norm_kernel[token_grid(len(streams) * num_streams)](
        streams_ptr=streams,
        block_output_ptr=block_output,
        injection_ptr=injection,
        norm_weight_ptr=norm_weight,
        combined_ptr=combined,
        normed_ptr=normed,
        eps=eps,
        num_tokens=len(streams),
        BLOCK_OUTPUT_STRIDE=0 if block_output is None else block_output.stride(0),
        INJECTION_STRIDE=0 if injection is None else injection.stride(0),
        STREAMS=num_streams,
        WIDTH=streams.shape[1] // num_streams,
    )
    return combined, normed


def gate_by_keys(
    key: Tensor,
    value: Tensor,
    streams: Tensor,
    key_weight: Tensor,
    query_weight: Tensor,
    output_weight: Tensor,
    eps: float,
) -> tuple[Tensor, Tensor]:
    """The value for each stream, gated by how well the stream meets its key, and that normed.

    `key` and `value` are parts of one projection's rows.
    """
    num_streams = key.shape[1] // value.shape[1]
    gated, normed = key.new_empty(key.shape), key.new_empty(key.shape)
    gate_by_keys_kernel[token_grid(len(key) * num_streams)](
        key_ptr=key,
        value_ptr=value,
        streams_ptr=streams.contiguous(),
        key_weight_ptr=key_weight,
        query_weight_ptr=query_weight,
        output_weight_ptr=output_weight,
        gated_ptr=gated,
        normed_ptr=normed,
        eps=eps,
        num_tokens=len(key),
        KV_STRIDE=key.stride(0),
        STREAMS=num_streams,
        WIDTH=value.shape[1],
    )
    return gated, normed
