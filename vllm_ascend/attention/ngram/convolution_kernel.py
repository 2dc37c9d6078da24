"""The n-gram layer's dilated convolution, whose history has slots as the delta nets' does."""

import triton
import triton.language as tl
from torch import Tensor

from vllm_ascend.attention.recurrent.kernels.convolution import SPAN, load_input
from vllm_ascend.attention.recurrent.kernels.steps import FIELDS, QUERY_LEN, load_step
from vllm_ascend.kernels.layers.tiling import first_item, token_grid

MAX_TILE = 2048


@triton.jit(do_not_specialize=["block_table_stride", "page_stride", "num_reqs"])
def dilated_convolution_kernel(
    inputs_ptr,
    conv_weight_ptr,
    output_ptr,
    residual_ptr,
    conv_state_ptr,
    steps_ptr,
    block_table_ptr,
    block_table_stride,
    page_stride,
    num_reqs,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    DILATION: tl.constexpr,
    TILE: tl.constexpr,
):
    HISTORY: tl.constexpr = (TAPS - 1) * DILATION
    tl.static_assert(HISTORY <= SPAN)
    TILES: tl.constexpr = (CHANNELS + TILE - 1) // TILE
    dealt = tl.full((), 0, tl.int32)
    for request in range(num_reqs):
        num_items = tl.cdiv(tl.load(steps_ptr + request * FIELDS + QUERY_LEN), SPAN) * TILES
        for item in range(first_item(dealt), num_items, tl.num_programs(0)):
            query_start, query_len, first_scored, resume_slot, pages_ptr = load_step(
                steps_ptr, request, block_table_ptr, block_table_stride
            )
            span = item // TILES
            channels = item % TILES * TILE + tl.arange(0, TILE)
            mask = channels < CHANNELS
            x_ptrs = inputs_ptr + query_start * CHANNELS + channels
            page = tl.load(pages_ptr).to(tl.int64)
            history_ptrs = conv_state_ptr + page * page_stride + channels
            for index in range(span * SPAN, tl.minimum((span + 1) * SPAN, query_len)):
                conv = tl.zeros((TILE,), tl.float32)
                for tap in range(TAPS):
                    source = index - HISTORY + tap * DILATION
                    x = load_input(
                        source, x_ptrs, CHANNELS, history_ptrs, resume_slot, mask, CHANNELS, HISTORY
                    )
                    weight = tl.load(conv_weight_ptr + tap * CHANNELS + channels, mask, other=0.0)
                    conv += x.to(tl.float32) * weight.to(tl.float32)
                offsets = (query_start + index) * CHANNELS + channels
                total = conv / (1.0 + tl.exp(-conv))
                total += tl.load(output_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
                if residual_ptr is not None:
                    total += tl.load(residual_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
                tl.store(output_ptr + offsets, total, mask=mask)
            # Only the first span reads the history, so it writes it too, each entry once read.
            if (span == 0) & (page > 0):  # Block 0 is the null block, which attention reads too.
                first_kept = first_scored - (HISTORY - 1)
                for index in range(first_kept, query_len):
                    x = load_input(
                        index, x_ptrs, CHANNELS, history_ptrs, resume_slot, mask, CHANNELS, HISTORY
                    )
                    entry = (index - first_kept).to(tl.int64)
                    tl.store(history_ptrs + entry * CHANNELS, x, mask=mask)
        dealt = (dealt + num_items) % tl.num_programs(0)


def add_convolved(
    inputs: Tensor,
    conv_weight: Tensor,
    dilation: int,
    output: Tensor,
    residual: Tensor | None,
    conv_state: Tensor,
    steps: Tensor,
    block_table: Tensor,
) -> None:
    """Adds the convolution's SiLU to `output`, with any `residual`. Taps are the weight's rows."""
    num_taps, channels = conv_weight.shape
    tile = min(triton.next_power_of_2(channels), MAX_TILE)
    max_spans = len(steps) + len(inputs) // SPAN.value
    dilated_convolution_kernel[token_grid(max_spans * triton.cdiv(channels, tile))](
        inputs_ptr=inputs.contiguous(),
        conv_weight_ptr=conv_weight.contiguous(),
        output_ptr=output,
        residual_ptr=residual,
        conv_state_ptr=conv_state,
        steps_ptr=steps,
        block_table_ptr=block_table,
        block_table_stride=block_table.stride(0),
        page_stride=conv_state.stride(0),
        num_reqs=len(steps),
        CHANNELS=channels,
        TAPS=num_taps,
        DILATION=dilation,
        TILE=tile,
    )
