"""The launches of M-RoPE, gated attention and the tower, at the sizes of Qwen3-VL and Qwen3.5."""

from torch import bfloat16, float16, float32, int32, int64
from vllm.model_executor.models.qwen3_vl import triton_pos_embed_interpolate

from tools.kernel_check.step import MODEL_LEN, REQUESTS, TOKENS, Step, tensor
from vllm_ascend.kernels.layers.norm_rotary import norm_rotate_context, split_norm_rotate
from vllm_ascend.kernels.layers.rotary import rotate
from vllm_ascend.kernels.runner.mrope_positions import offset_positions

POSITIONS = tensor(int64, 3, TOKENS + 1)


def launch_all() -> None:
    step = Step(drafts=0)
    offsets = tensor(int32, REQUESTS)
    offset_positions(POSITIONS, step.positions, offsets, step.idx_mapping, step.query_start_loc)
    _attention_inputs()
    # The towers' learned positions, for the largest picture.
    for width, dtype in ((1152, bfloat16), (1024, bfloat16), (1152, float16), (1152, float32)):
        triton_pos_embed_interpolate(tensor(dtype, 48 * 48, width), 1, 256, 256, 48, 2, dtype)


def _attention_inputs() -> None:
    # Qwen3-VL at 8B and 235B. Then Qwen3.5 at 27B, whole and split four ways, 35B and 397B.
    shapes = [(32, 8, 128, 128), (64, 4, 128, 128)]
    shapes += [(24, 4, 256, 64), (6, 1, 256, 64), (16, 2, 256, 64), (32, 2, 256, 64)]
    cases = [(shape, bfloat16) for shape in shapes] + [(shapes[2], float16), (shapes[2], float32)]
    positions = POSITIONS[:, :TOKENS]
    for (heads, kv_heads, size, rotary_dim), dtype in cases:
        gated = size == 256
        table = tensor(dtype, MODEL_LEN, rotary_dim)
        weight = tensor(dtype, size)
        query_heads = 2 * heads if gated else heads  # Each head's gate is as wide as its query.
        qkv = tensor(dtype, TOKENS, (query_heads + 2 * kv_heads) * size)
        axes = tensor(float32, rotary_dim // 2)
        for given_positions in (positions, positions[0]):
            query, key, *_ = split_norm_rotate(
                given_positions,
                qkv,
                weight,
                weight,
                1e-6,
                table,
                heads,
                kv_heads,
                axes,
                zero_centred=gated,
                gated=gated,
            )
        if heads in (24, 64):
            for is_neox in (True, False):
                rotate(positions, query, key, table, size, is_neox, axes)
            context = tensor(dtype, TOKENS, 5, 2, kv_heads, size)
            norm_rotate_context(positions[0], context, tensor(dtype, 5, size), 1e-6, table)
