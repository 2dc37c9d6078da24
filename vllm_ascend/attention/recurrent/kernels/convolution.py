"""The delta rule's inputs from the projections: convolution, SiLU, Q and K norms, and the gates."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from vllm_ascend.attention.recurrent.kernels.steps import FIELDS, FRESH, QUERY_LEN, load_step
from vllm_ascend.kernels.layers.tiling import first_item, token_grid

TAPS = 4
HEADS_IN_A_TILE = 8
# The most tokens of a request that a core takes at once. Each span loads the taps and three earlier
# tokens again, so shorter ones would cost more than their finer balance saves.
SPAN = tl.constexpr(32)


class DeltaInputs(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    gates: Tensor  # (3, tokens, value heads): the log of the decay, the decay, and beta.


@triton.jit
def softplus(x):
    return tl.maximum(x, 0.0) + tl.log(1.0 + tl.exp(-tl.abs(x)))


@triton.jit
def load_input(
    index,
    x_ptrs,
    x_stride,
    history_ptrs,
    resume_slot,
    mask,
    CHANNELS: tl.constexpr,
    HISTORY: tl.constexpr = 3,
):
    """Tokens before the first are in the history, which begins at the slot that is resumed from."""
    x = tl.zeros(x_ptrs.shape, x_ptrs.dtype.element_ty)
    if index >= 0:
        x = tl.load(x_ptrs + index.to(tl.int64) * x_stride, mask=mask, other=0.0)
    elif resume_slot != FRESH:
        entry = (resume_slot + HISTORY + index).to(tl.int64)
        saved = tl.load(history_ptrs + entry * CHANNELS, mask=mask, other=0.0)
        x = saved.to(x_ptrs.dtype.element_ty)
    return x


@triton.jit
def _convolve_span(
    x_ptrs,
    x_stride,
    weight_ptrs,
    history_ptrs,
    output_ptrs,
    output_stride,
    mask,
    start,
    end,
    resume_slot,
    l2_norm,
    CHANNELS: tl.constexpr,
):
    """A tile of heads, for a request's tokens from `start` to `end`."""
    x0 = load_input(start - 3, x_ptrs, x_stride, history_ptrs, resume_slot, mask, CHANNELS)
    x1 = load_input(start - 2, x_ptrs, x_stride, history_ptrs, resume_slot, mask, CHANNELS)
    x2 = load_input(start - 1, x_ptrs, x_stride, history_ptrs, resume_slot, mask, CHANNELS)
    x0, x1, x2 = x0.to(tl.float32), x1.to(tl.float32), x2.to(tl.float32)
    w0 = tl.load(weight_ptrs, mask=mask, other=0.0).to(tl.float32)
    w1 = tl.load(weight_ptrs + CHANNELS, mask=mask, other=0.0).to(tl.float32)
    w2 = tl.load(weight_ptrs + 2 * CHANNELS, mask=mask, other=0.0).to(tl.float32)
    w3 = tl.load(weight_ptrs + 3 * CHANNELS, mask=mask, other=0.0).to(tl.float32)
    for index in range(start, end):
        row = tl.cast(index, tl.int64)
        x3 = tl.load(x_ptrs + row * x_stride, mask=mask, other=0.0).to(tl.float32)
        conv = x0 * w0 + x1 * w1 + x2 * w2 + x3 * w3
        conv = conv / (1.0 + tl.exp(-conv))
        if l2_norm:
            conv *= tl.rsqrt(tl.sum(conv * conv, axis=1) + 1e-6)[:, None]
        tl.store(output_ptrs + row * output_stride, conv, mask=mask)
        x0, x1, x2 = x1, x2, x3


@triton.jit
def _store_gates(
    ba_ptr,
    a_log_ptr,
    dt_bias_ptr,
    gates_ptr,
    num_tokens,
    dealt,
    GROUPS: tl.constexpr,
    GROUP_HEADS: tl.constexpr,
):
    """A row of `ba` holds b for a group's heads, and then a, for each group."""
    V_HEADS: tl.constexpr = GROUPS * GROUP_HEADS
    groups = tl.arange(0, triton.next_power_of_2(GROUPS))[:, None]
    lanes = tl.arange(0, triton.next_power_of_2(GROUP_HEADS))[None, :]
    heads = groups * GROUP_HEADS + lanes
    mask = (groups < GROUPS) & (lanes < GROUP_HEADS)
    rate = -tl.exp(tl.load(a_log_ptr + heads, mask=mask, other=0.0).to(tl.float32))
    dt_bias = tl.load(dt_bias_ptr + heads, mask=mask, other=0.0).to(tl.float32)
    for token in range(first_item(dealt), num_tokens, tl.num_programs(0)):
        b_ptrs = ba_ptr + (token * GROUPS + groups) * (2 * GROUP_HEADS) + lanes
        dt = tl.load(b_ptrs + GROUP_HEADS, mask=mask, other=0.0).to(tl.float32) + dt_bias
        log_decay = rate * softplus(dt)
        beta = tl.sigmoid(tl.load(b_ptrs, mask=mask, other=0.0).to(tl.float32))
        tl.store(gates_ptr + token * V_HEADS + heads, log_decay, mask=mask)
        tl.store(gates_ptr + (num_tokens + token) * V_HEADS + heads, tl.exp(log_decay), mask=mask)
        tl.store(gates_ptr + (2 * num_tokens + token) * V_HEADS + heads, beta, mask=mask)


@triton.jit(do_not_specialize=["block_table_stride", "page_stride", "num_reqs", "num_tokens"])
def convolution_kernel(
    qkvz_ptr,
    ba_ptr,
    conv_weight_ptr,
    a_log_ptr,
    dt_bias_ptr,
    conv_state_ptr,
    steps_ptr,
    block_table_ptr,
    qkv_ptr,
    gates_ptr,
    block_table_stride,
    page_stride,
    num_reqs,
    num_tokens,
    QKVZ_STRIDE: tl.constexpr,
    K_HEADS: tl.constexpr,
    V_PER_K: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    TILE: tl.constexpr,
    INTERLEAVED: tl.constexpr,
):
    # A key head has these parts: its query, its key, and each of its value heads.
    PARTS: tl.constexpr = 2 + V_PER_K
    HEAD_TILES: tl.constexpr = (K_HEADS + TILE - 1) // TILE
    TILES: tl.constexpr = PARTS * HEAD_TILES
    KEY_DIM: tl.constexpr = K_HEADS * HEAD_DIM
    CHANNELS: tl.constexpr = PARTS * KEY_DIM
    # An item is one tile of one span. Every program walks all requests and counts only the items
    # that exist, so that they go round the cores whatever the requests' lengths are.
    dealt = tl.full((), 0, tl.int32)
    for request in range(num_reqs):
        num_items = tl.cdiv(tl.load(steps_ptr + request * FIELDS + QUERY_LEN), SPAN) * TILES
        for item in range(first_item(dealt), num_items, tl.num_programs(0)):
            query_start, query_len, first_scored, resume_slot, pages_ptr = load_step(
                steps_ptr, request, block_table_ptr, block_table_stride
            )
            span = item // TILES
            # Queries and keys cost more. Unshifted, they would always meet the same cores.
            tile = (item + span + request) % TILES
            part = tile // HEAD_TILES
            heads = tile % HEAD_TILES * TILE + tl.arange(0, TILE)[:, None]
            lanes = tl.arange(0, HEAD_DIM)[None, :]
            mask = heads < K_HEADS
            section = tl.minimum(part, 2)  # Of the channels, which hold Q, then K, then V.
            section_parts = tl.where(part < 2, 1, V_PER_K)
            columns = (part - section) * HEAD_DIM + heads * (section_parts * HEAD_DIM) + lanes
            channels = section * KEY_DIM + columns
            x_ptrs = qkvz_ptr + query_start * QKVZ_STRIDE
            if INTERLEAVED:
                x_ptrs += part * HEAD_DIM + heads * (QKVZ_STRIDE // K_HEADS) + lanes
            else:
                x_ptrs += channels
            page = tl.load(pages_ptr).to(tl.int64)
            history_ptrs = conv_state_ptr + page * page_stride + channels
            first_row = num_tokens.to(tl.int64) * section + query_start * section_parts
            _convolve_span(
                x_ptrs=x_ptrs,
                x_stride=QKVZ_STRIDE,
                weight_ptrs=conv_weight_ptr + channels,
                history_ptrs=history_ptrs,
                output_ptrs=qkv_ptr + first_row * KEY_DIM + columns,
                output_stride=section_parts * KEY_DIM,
                mask=mask,
                start=span * SPAN,
                end=tl.minimum((span + 1) * SPAN, query_len),
                resume_slot=resume_slot,
                l2_norm=part < 2,
                CHANNELS=CHANNELS,
            )
            # Only the first span reads the history, so it writes it too, each entry once read.
            if (span == 0) & (page > 0):  # Block 0 is the null block, which attention reads too.
                for index in range(first_scored - 2, query_len):
                    x = load_input(
                        index, x_ptrs, QKVZ_STRIDE, history_ptrs, resume_slot, mask, CHANNELS
                    )
                    entry = (index - first_scored + 2).to(tl.int64)
                    tl.store(history_ptrs + entry * CHANNELS, x, mask=mask)
        dealt = (dealt + num_items) % tl.num_programs(0)
    if gates_ptr is not None:
        GROUPS: tl.constexpr = K_HEADS if INTERLEAVED else 1
        _store_gates(
            ba_ptr,
            a_log_ptr,
            dt_bias_ptr,
            gates_ptr,
            num_tokens,
            dealt,
            GROUPS=GROUPS,
            GROUP_HEADS=K_HEADS * V_PER_K // GROUPS,
        )


def convolve(
    qkvz: Tensor,
    ba: Tensor,
    conv_weight: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    conv_state: Tensor,
    steps: Tensor,
    block_table: Tensor,
    interleaved: bool,
) -> DeltaInputs:
    """For the gated delta rule, whose few gates ride in the same launch.

    Qwen3-Next interleaves its projections by key head, and Qwen3.5 lays them end to end.
    """
    num_v_heads = len(a_log)
    gates = a_log.new_empty(3, len(qkvz), num_v_heads)
    query, key, value = convolve_qkv(
        qkvz,
        conv_weight,
        conv_state,
        steps,
        block_table,
        num_v_heads=num_v_heads,
        head_dim=(qkvz.shape[1] - conv_weight.shape[1]) // num_v_heads,
        interleaved=interleaved,
        ba=ba.contiguous(),
        a_log=a_log,
        dt_bias=dt_bias,
        gates=gates,
    )
    return DeltaInputs(query, key, value, gates)


def convolve_qkv(
    projected: Tensor,
    conv_weight: Tensor,
    conv_state: Tensor,
    steps: Tensor,
    block_table: Tensor,
    num_v_heads: int,
    head_dim: int,
    interleaved: bool = False,
    ba: Tensor | None = None,
    a_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    gates: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """`conv_weight` is (TAPS, channels). Any `gates` are filled from the three tensors before."""
    num_tokens, row_width = projected.shape
    channels = conv_weight.shape[1]
    num_k_heads = (channels // head_dim - num_v_heads) // 2
    qkv = projected.new_empty(num_tokens * channels)
    tile = min(triton.next_power_of_2(num_k_heads), HEADS_IN_A_TILE)
    max_spans = len(steps) + num_tokens // SPAN.value
    max_items = max_spans * triton.cdiv(channels, tile * head_dim)
    if gates is not None:  # Each token's gates are an item too.
        max_items += num_tokens
    convolution_kernel[token_grid(max_items)](
        qkvz_ptr=projected.contiguous(),
        ba_ptr=ba,
        conv_weight_ptr=conv_weight.contiguous(),
        a_log_ptr=a_log,
        dt_bias_ptr=dt_bias,
        conv_state_ptr=conv_state,
        steps_ptr=steps,
        block_table_ptr=block_table,
        qkv_ptr=qkv,
        gates_ptr=gates,
        block_table_stride=block_table.stride(0),
        page_stride=conv_state.stride(0),
        num_reqs=len(steps),
        num_tokens=num_tokens,
        QKVZ_STRIDE=row_width,
        K_HEADS=num_k_heads,
        V_PER_K=num_v_heads // num_k_heads,
        HEAD_DIM=head_dim,
        TILE=tile,
        INTERLEAVED=interleaved,
    )
    head_counts = (num_k_heads, num_k_heads, num_v_heads)
    sections = qkv.split([num_tokens * num_heads * head_dim for num_heads in head_counts])
    query, key, value = (section.view(num_tokens, -1, head_dim) for section in sections)
    return query, key, value
