"""The launches of M-RoPE, gated attention and the towers, at Qwen's and Kimi's sizes."""

import torch
from torch import bfloat16, float16, float32, int32, int64
from vllm.model_executor.models.qwen3_vl import triton_pos_embed_interpolate

from tools.kernel_check.rotary import Heads, launch_context
from tools.kernel_check.step import EPS, MODEL_LEN, REQUESTS, TOKENS, Step, tensor
from vllm_ascend.kernels.layers.norm_rotary import split_norm_rotate
from vllm_ascend.kernels.layers.rotary import rotate
from vllm_ascend.kernels.runner.mrope_positions import offset_positions

POSITIONS = tensor(int64, 3, TOKENS + 1)
QWEN3_VL_8B = Heads(32, 8, 128)
QWEN3_VL_235B = Heads(64, 4, 128)
QWEN3_5_27B = Heads(24, 4, 256)
# Qwen3.5-27B split four ways, then the 35B and the 397B.
OTHER_QWEN3_5 = [Heads(6, 1, 256), Heads(16, 2, 256), Heads(32, 2, 256)]


def launch_all() -> None:
    step = Step(drafts=0)
    offsets = tensor(int32, REQUESTS)
    offset_positions(POSITIONS, step.positions, offsets, step.idx_mapping, step.query_start_loc)

    for heads in (QWEN3_VL_8B, QWEN3_VL_235B):
        _fused(heads, bfloat16, rotary_dim=128, gated=False)
    _unfused(QWEN3_VL_235B, bfloat16, rotary_dim=128)
    for heads in OTHER_QWEN3_5:
        _fused(heads, bfloat16, rotary_dim=64, gated=True)
    for dtype in (bfloat16, float16, float32):
        _fused(QWEN3_5_27B, dtype, rotary_dim=64, gated=True)
        _unfused(QWEN3_5_27B, dtype, rotary_dim=64)

    for dtype in (bfloat16, float16, float32):
        _learned_positions(hidden_size=1152, dtype=dtype)
    _learned_positions(hidden_size=1024, dtype=bfloat16)

    for dtype in (bfloat16, float16, float32):
        _grid_rotary(num_heads=16, head_size=72, dtype=dtype)  # Kimi-K2.5
    _grid_rotary(num_heads=2, head_size=72, dtype=bfloat16)  # The same, split eight ways
    _grid_rotary(num_heads=12, head_size=128, dtype=bfloat16)  # Kimi-K3


def _grid_rotary(num_heads: int, head_size: int, dtype: torch.dtype) -> None:
    """MoonViT's, for K3's largest picture."""
    num_patches = 66_564
    query, key, _ = tensor(dtype, num_patches, 3 * num_heads * head_size).chunk(3, dim=-1)
    rotate(
        positions=tensor(int64, 2, num_patches),
        query=query,
        key=key,
        cos_sin_cache=tensor(float32, 512, head_size),
        head_size=head_size,
        is_neox=False,
        axes=tensor(float32, head_size // 2),
    )


def _fused(heads: Heads, dtype: torch.dtype, rotary_dim: int, gated: bool) -> None:
    total_heads = heads.num_heads + 2 * heads.num_kv_heads
    if gated:
        total_heads += heads.num_heads  # Each head's gate is as wide as its query.
    for positions in (POSITIONS[:, :TOKENS], POSITIONS[0, :TOKENS]):
        split_norm_rotate(
            positions=positions,
            qkv=tensor(dtype, TOKENS, total_heads * heads.head_size),
            q_weight=tensor(dtype, heads.head_size),
            k_weight=tensor(dtype, heads.head_size),
            eps=EPS,
            cos_sin_cache=tensor(dtype, MODEL_LEN, rotary_dim),
            num_heads=heads.num_heads,
            num_kv_heads=heads.num_kv_heads,
            axes=tensor(float32, rotary_dim // 2),
            zero_centred=gated,
            gated=gated,
        )


def _unfused(heads: Heads, dtype: torch.dtype, rotary_dim: int) -> None:
    for is_neox in (True, False):
        rotate(
            positions=POSITIONS[:, :TOKENS],
            query=tensor(dtype, TOKENS, heads.num_heads * heads.head_size),
            key=tensor(dtype, TOKENS, heads.num_kv_heads * heads.head_size),
            cos_sin_cache=tensor(dtype, MODEL_LEN, rotary_dim),
            head_size=heads.head_size,
            is_neox=is_neox,
            axes=tensor(float32, rotary_dim // 2),
        )
    launch_context(heads, dtype, rotary_dim)


def _learned_positions(hidden_size: int, dtype: torch.dtype) -> None:
    """A tower's, for the largest picture."""
    side = 48
    triton_pos_embed_interpolate(
        embed_weight=tensor(dtype, side * side, hidden_size),
        t=1,
        h=256,
        w=256,
        num_grid_per_side=side,
        m_size=2,
        dtype=dtype,
    )
