"""QKV split, per-head Q and K norm and rotary embedding in one launch."""

# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl

from vllm_ascend.kernels.layers.head_math import (
    copy_heads,
    load_angles,
    load_weight,
    norm_rotate_heads,
)
from vllm_ascend.kernels.layers.rotary import can_rotate
from vllm_ascend.kernels.layers.tiling import (
    KEY_TILE,
    QUERY_TILE,
    check_positions,
    dense_rows,
    head_layout,
    heads_per_tile,
    normed_width,
    position_arguments,
    token_grid,
)


@triton.jit
def _open_gates(
    source,
    target,
    HEADS: tl.constexpr,
    TILE: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """The sigmoid of every second head."""
    columns = tl.arange(0, BLOCK)[None, :]
    for start in range(0, HEADS, TILE):
        heads = start + tl.arange(0, TILE)[:, None]
        mask = (heads < HEADS) & (columns < HEAD_SIZE)
        gates = tl.load(source + heads * (2 * HEAD_SIZE) + columns, mask=mask).to(tl.float32)
        tl.store(target + heads * HEAD_SIZE + columns, tl.sigmoid(gates), mask=mask)


@triton.jit(do_not_specialize=["positions", "axis_stride", "num_tokens", "qkv_stride"])
def qkv_norm_rotary_kernel(
    positions,
    axes,
    axis_stride,
    AXES: tl.constexpr,
    cos_sin_cache,
    qkv,
    q_weight,
    k_weight,
    q_out,
    k_out,
    v_out,
    gate_out,
    eps,
    num_tokens,
    qkv_stride,
    Q_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    Q_TILE: tl.constexpr,
    KV_TILE: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK: tl.constexpr,
    PASS_BLOCK: tl.constexpr,
    ZERO_CENTRED: tl.constexpr,
    GATED: tl.constexpr,
):
    Q_WIDTH: tl.constexpr = Q_HEADS * HEAD_SIZE
    KV_WIDTH: tl.constexpr = KV_HEADS * HEAD_SIZE
    Q_STRIDE: tl.constexpr = 2 * HEAD_SIZE if GATED else HEAD_SIZE
    q1, q2, q_rest = load_weight(q_weight, HEAD_SIZE, HALF, BLOCK, PASS_BLOCK, ZERO_CENTRED)
    k1, k2, k_rest = load_weight(k_weight, HEAD_SIZE, HALF, BLOCK, PASS_BLOCK, ZERO_CENTRED)
    for token in range(tl.program_id(0), num_tokens, tl.num_programs(0)):
        row = tl.cast(token, tl.int64)
        cos, sin = load_angles(cos_sin_cache, positions + row, axes, axis_stride, AXES, HALF, BLOCK)
        source = qkv + row * qkv_stride
        norm_rotate_heads(
            source, q_out + row * Q_WIDTH, q1, q2, q_rest, cos, sin, eps,
            Q_HEADS, Q_TILE, Q_STRIDE, HEAD_SIZE, HALF, BLOCK,
        )  # fmt: skip
        if GATED:
            target = gate_out + row * Q_WIDTH
            _open_gates(source + HEAD_SIZE, target, Q_HEADS, Q_TILE, HEAD_SIZE, HEAD_BLOCK)
        source += Q_HEADS * Q_STRIDE
        norm_rotate_heads(
            source, k_out + row * KV_WIDTH, k1, k2, k_rest, cos, sin, eps,
            KV_HEADS, KV_TILE, HEAD_SIZE, HEAD_SIZE, HALF, BLOCK,
        )  # fmt: skip
        source, target = source + KV_WIDTH, v_out + row * KV_WIDTH
        copy_heads(source, target, KV_HEADS, KV_TILE, HEAD_SIZE, HEAD_SIZE, HEAD_BLOCK)


def can_fuse(head_size: int, rotary_dim: int, is_neox: bool) -> bool:
    """Whether the kernels that fuse a norm with the rotation serve this shape."""
    return is_neox and can_rotate(head_size, rotary_dim)


def split_norm_rotate(
    positions: torch.Tensor,
    qkv: torch.Tensor,
    q_weight: torch.Tensor,
    k_weight: torch.Tensor,
    eps: float,
    cos_sin_cache: torch.Tensor,
    num_heads: int,
    num_kv_heads: int,
    axes: torch.Tensor | None = None,
    *,
    zero_centred: bool = False,
    gated: bool = False,
) -> list[torch.Tensor]:
    """Split a QKV projection into new tensors, with Q and K normalised and rotated.

    `axes` is as for `rotate`. A `zero_centred` norm scales by one plus its weight. If `gated`,
    a gate follows each query head, and the gates' sigmoid is a fourth result.
    """
    check_positions(positions, qkv, "qkv", axes)
    num_tokens, head_size, rotary_dim = qkv.shape[0], q_weight.shape[-1], cos_sin_cache.shape[1]
    counts = (num_heads, num_kv_heads, num_kv_heads, *[num_heads] * gated)
    is_head = q_weight.shape == k_weight.shape == (head_size,) and rotary_dim <= head_size
    if qkv.shape[1:] != (sum(counts) * head_size,) or not is_head:
        raise ValueError(
            f"qkv {tuple(qkv.shape)} and weights {tuple(q_weight.shape)}, {tuple(k_weight.shape)} "
            f"do not hold {' + '.join(map(str, counts))} heads of rotary dimension {rotary_dim}"
        )

    outputs = [qkv.new_empty(num_tokens, heads * head_size) for heads in counts]
    if num_tokens == 0:
        return outputs

    qkv = dense_rows(qkv)
    width = head_size if gated else normed_width(head_size, rotary_dim)
    qkv_norm_rotary_kernel[token_grid(num_tokens)](
        *position_arguments(positions, axes),
        cos_sin_cache.contiguous(),
        qkv,
        q_weight.contiguous(),
        k_weight.contiguous(),
        *outputs[:3],
        outputs[3] if gated else None,
        eps,
        num_tokens,
        qkv.stride(0),
        Q_HEADS=num_heads,
        KV_HEADS=num_kv_heads,
        Q_TILE=heads_per_tile(num_heads, width, QUERY_TILE),
        KV_TILE=heads_per_tile(num_kv_heads, width, KEY_TILE),
        ZERO_CENTRED=zero_centred,
        GATED=gated,
        **head_layout(head_size, rotary_dim),
        HEAD_BLOCK=triton.next_power_of_2(head_size),
    )
    return outputs
