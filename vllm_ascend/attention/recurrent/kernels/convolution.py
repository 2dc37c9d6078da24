"""The delta rule's inputs from the projections: convolution, SiLU, Q and K norms, and the gates."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from vllm_ascend.attention.recurrent.kernels.steps import FRESH, load_step
from vllm_ascend.kernels.layers.tiling import token_grid

TAPS = 4
HEADS_IN_A_TILE = 8
SPAN = tl.constexpr(64)  # Rows of a long prefill that one core takes, at the least.


class DeltaInputs(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    gates: Tensor  # (3, rows, value heads): the log of the decay, the decay, and beta.


@triton.jit
def _input(row, inputs, input_stride, history, resume, mask, CHANNELS: tl.constexpr):
    """Rows before the first are in the history, which begins at the slot that is resumed from."""
    value = tl.zeros(inputs.shape, inputs.dtype.element_ty)
    if row >= 0:
        value = tl.load(inputs + row.to(tl.int64) * input_stride, mask=mask, other=0.0)
    elif resume != FRESH:
        entry = (resume + 3 + row).to(tl.int64)
        saved = tl.load(history + entry * CHANNELS, mask=mask, other=0.0)
        value = saved.to(inputs.dtype.element_ty)
    return value


@triton.jit
def _gates(ba, a_log, dt_bias, gates, num_rows, GROUPS: tl.constexpr, WIDTH: tl.constexpr):
    """A row of `ba` holds WIDTH values of b, then WIDTH of a, for each group."""
    groups = tl.arange(0, triton.next_power_of_2(GROUPS))[:, None]
    lanes = tl.arange(0, triton.next_power_of_2(WIDTH))[None, :]
    heads = groups * WIDTH + lanes
    mask = (groups < GROUPS) & (lanes < WIDTH)
    rate = -tl.exp(tl.load(a_log + heads, mask=mask, other=0.0).to(tl.float32))
    bias = tl.load(dt_bias + heads, mask=mask, other=0.0).to(tl.float32)
    # The last cores have the fewest convolutions.
    for row in range(tl.num_programs(0) - 1 - tl.program_id(0), num_rows, tl.num_programs(0)):
        source = ba + (row * GROUPS + groups) * (2 * WIDTH) + lanes
        dt = tl.load(source + WIDTH, mask=mask, other=0.0).to(tl.float32) + bias
        log_decay = rate * (tl.maximum(dt, 0.0) + tl.log(1.0 + tl.exp(-tl.abs(dt))))
        beta = tl.sigmoid(tl.load(source, mask=mask, other=0.0).to(tl.float32))
        tl.store(gates + row * GROUPS * WIDTH + heads, log_decay, mask=mask)
        tl.store(gates + (num_rows + row) * GROUPS * WIDTH + heads, tl.exp(log_decay), mask=mask)
        tl.store(gates + (2 * num_rows + row) * GROUPS * WIDTH + heads, beta, mask=mask)


@triton.jit(do_not_specialize=["table_stride", "page_stride", "num_requests", "num_rows", "spans"])
def convolution_kernel(
    qkvz,
    ba,
    taps,
    a_log,
    dt_bias,
    pages,
    steps,
    table,
    qkv,
    gates,
    table_stride,
    page_stride,
    num_requests,
    num_rows,
    spans,
    KEY_HEADS: tl.constexpr,
    RATIO: tl.constexpr,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
    INTERLEAVED: tl.constexpr,
):
    # A key head has 2 + RATIO parts: its query, its key, and each of its value heads.
    KEYS: tl.constexpr = KEY_HEADS * SIZE
    CHANNELS: tl.constexpr = (2 + RATIO) * KEYS
    INPUT_STRIDE: tl.constexpr = (2 + 2 * RATIO) * KEYS
    TILES: tl.constexpr = (KEY_HEADS + TILE - 1) // TILE
    items = num_requests * spans * (2 + RATIO) * TILES
    for item in range(tl.program_id(0), items, tl.num_programs(0)):
        tile = item % TILES
        part = item // TILES % (2 + RATIO)
        span = item // (TILES * (2 + RATIO)) % spans
        request = item // (TILES * (2 + RATIO) * spans)
        start, rows, scored, resume, slots = load_step(steps, request, table, table_stride)
        length = tl.maximum(tl.cdiv(rows, spans), SPAN)
        first = span * length
        if first < rows:
            heads = tile * TILE + tl.arange(0, TILE)[:, None]
            lanes = tl.arange(0, SIZE)[None, :]
            mask = heads < KEY_HEADS
            kind = tl.minimum(part, 2)
            shared = tl.where(part < 2, 1, RATIO)
            within = (part - kind) * SIZE + heads * (shared * SIZE) + lanes
            channels = kind * KEYS + within
            inputs = qkvz + start * INPUT_STRIDE
            if INTERLEAVED:
                inputs += part * SIZE + heads * ((2 + 2 * RATIO) * SIZE) + lanes
            else:
                inputs += channels
            page = tl.load(slots).to(tl.int64)
            history = pages + page * page_stride + channels
            oldest = _input(first - 3, inputs, INPUT_STRIDE, history, resume, mask, CHANNELS)
            older = _input(first - 2, inputs, INPUT_STRIDE, history, resume, mask, CHANNELS)
            old = _input(first - 1, inputs, INPUT_STRIDE, history, resume, mask, CHANNELS)
            # Only the first span reads the history, so it writes it too, each entry once read.
            if (span == 0) & (page > 0):  # Block 0 is the null block, which attention reads too.
                for row in range(scored - 2, rows):
                    kept = _input(row, inputs, INPUT_STRIDE, history, resume, mask, CHANNELS)
                    entry = (row - scored + 2).to(tl.int64)
                    tl.store(history + entry * CHANNELS, kept, mask=mask)

            tap0 = tl.load(taps + channels, mask=mask, other=0.0).to(tl.float32)
            tap1 = tl.load(taps + CHANNELS + channels, mask=mask, other=0.0).to(tl.float32)
            tap2 = tl.load(taps + 2 * CHANNELS + channels, mask=mask, other=0.0).to(tl.float32)
            tap3 = tl.load(taps + 3 * CHANNELS + channels, mask=mask, other=0.0).to(tl.float32)
            oldest, older, old = oldest.to(tl.float32), older.to(tl.float32), old.to(tl.float32)
            outputs = qkv + (num_rows.to(tl.int64) * kind + start * shared) * KEYS + within
            for row in range(first, tl.minimum(first + length, rows)):
                row64 = tl.cast(row, tl.int64)
                new = tl.load(inputs + row64 * INPUT_STRIDE, mask=mask, other=0.0).to(tl.float32)
                conv = oldest * tap0 + older * tap1 + old * tap2 + new * tap3
                conv = conv / (1.0 + tl.exp(-conv))
                if part < 2:
                    conv *= tl.rsqrt(tl.sum(conv * conv, axis=1) + 1e-6)[:, None]
                tl.store(outputs + row64 * shared * KEYS, conv, mask=mask)
                oldest, older, old = older, old, new
    if INTERLEAVED:
        _gates(ba, a_log, dt_bias, gates, num_rows, KEY_HEADS, RATIO)
    else:
        _gates(ba, a_log, dt_bias, gates, num_rows, 1, KEY_HEADS * RATIO)


def convolve(
    qkvz: Tensor,
    ba: Tensor,
    conv_weight: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    conv_state: Tensor,
    steps: Tensor,
    block_table: Tensor,
    max_query_len: int,
    interleaved: bool,
) -> DeltaInputs:
    """`conv_weight` is (TAPS, channels). `max_query_len` only guides how the rows are shared out.

    Qwen3-Next interleaves its projections by key head, and Qwen3.5 lays them end to end.
    """
    rows = len(qkvz)
    channels = conv_weight.shape[1]
    value_heads = len(a_log)
    size = (qkvz.shape[1] - channels) // value_heads
    key_heads = (channels // size - value_heads) // 2
    qkv = qkvz.new_empty(rows * channels)
    gates = a_log.new_empty(3, rows, value_heads)
    tile = min(triton.next_power_of_2(key_heads), HEADS_IN_A_TILE)
    spans = triton.cdiv(max_query_len, 4 * SPAN.value)
    convolution_kernel[token_grid(len(steps) * spans * triton.cdiv(channels, tile * size))](
        qkvz.contiguous(),
        ba.contiguous(),
        conv_weight.contiguous(),
        a_log,
        dt_bias,
        conv_state,
        steps,
        block_table,
        qkv,
        gates,
        block_table.stride(0),
        conv_state.stride(0),
        len(steps),
        rows,
        spans,
        KEY_HEADS=key_heads,
        RATIO=value_heads // key_heads,
        SIZE=size,
        TILE=tile,
        INTERLEAVED=interleaved,
    )
    parts = qkv.split([rows * heads * size for heads in (key_heads, key_heads, value_heads)])
    query, key, value = (part.view(rows, -1, size) for part in parts)
    return DeltaInputs(query, key, value, gates)
