"""The norm and gate after the delta rule. It also clears padding rows, which nothing wrote."""

import triton
import triton.language as tl
from torch import Tensor

from vllm_ascend.attention.recurrent.kernels.steps import FIELDS, QUERY_LEN, QUERY_START
from vllm_ascend.kernels.layers.tiling import token_grid

HEADS_IN_A_TILE = 16


@triton.jit(do_not_specialize=["num_reqs", "num_tokens"])
def gated_norm_kernel(
    attn_output_ptr,
    z_ptr,
    weight_ptr,
    steps_ptr,
    eps,
    num_reqs,
    num_tokens,
    Z_TOKEN_STRIDE: tl.constexpr,
    Z_GROUP_STRIDE: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    TILE: tl.constexpr,
    SILU: tl.constexpr,
):
    TILES: tl.constexpr = (GROUPS + TILE - 1) // TILE
    last_step_ptr = steps_ptr + (num_reqs - 1) * FIELDS
    num_actual_tokens = tl.load(last_step_ptr + QUERY_START) + tl.load(last_step_ptr + QUERY_LEN)
    lanes = tl.arange(0, HEAD_DIM)[None, :]
    weight = tl.load(weight_ptr + lanes).to(tl.float32)
    for item in range(tl.program_id(0), num_tokens * GROUP_HEADS * TILES, tl.num_programs(0)):
        token = (item // (TILES * GROUP_HEADS)).to(tl.int64)
        head = item // TILES % GROUP_HEADS
        groups = item % TILES * TILE + tl.arange(0, TILE)[:, None]
        mask = groups < GROUPS
        head_ptr = attn_output_ptr + (token * GROUPS * GROUP_HEADS + head) * HEAD_DIM
        x_ptrs = head_ptr + groups * (GROUP_HEADS * HEAD_DIM) + lanes
        if token < num_actual_tokens:
            x = tl.load(x_ptrs, mask=mask, other=0.0).to(tl.float32)
            z_head_ptr = z_ptr + token * Z_TOKEN_STRIDE + head * HEAD_DIM
            z_ptrs = z_head_ptr + groups * Z_GROUP_STRIDE + lanes
            z = tl.load(z_ptrs, mask=mask, other=0.0).to(tl.float32)
            x *= tl.rsqrt(tl.sum(x * x, axis=1) * (1.0 / HEAD_DIM) + eps)[:, None] * weight
            if SILU:
                x *= z
            tl.store(x_ptrs, x / (1.0 + tl.exp(-z)), mask=mask)
        else:
            zeros = tl.zeros((TILE, HEAD_DIM), attn_output_ptr.dtype.element_ty)
            tl.store(x_ptrs, zeros, mask=mask)


def norm_and_gate(
    attn_output: Tensor,
    z: Tensor,
    weight: Tensor,
    eps: float,
    silu: bool,
    steps: Tensor,
) -> None:
    """In place. The gate, `z`, is (tokens, groups, a group's heads), with any stride for groups."""
    num_tokens, num_groups, group_width = z.shape
    head_dim = len(weight)
    group_heads = group_width // head_dim
    tile = min(triton.next_power_of_2(num_groups), HEADS_IN_A_TILE)
    gated_norm_kernel[token_grid(num_tokens * group_heads * triton.cdiv(num_groups, tile))](
        attn_output_ptr=attn_output,
        z_ptr=z,
        weight_ptr=weight,
        steps_ptr=steps,
        eps=eps,
        num_reqs=len(steps),
        num_tokens=num_tokens,
        Z_TOKEN_STRIDE=z.stride(0),
        Z_GROUP_STRIDE=z.stride(1),
        GROUPS=num_groups,
        GROUP_HEADS=group_heads,
        HEAD_DIM=head_dim,
        TILE=tile,
        SILU=silu,
    )
