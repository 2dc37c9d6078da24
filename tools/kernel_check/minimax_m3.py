"""The launches of MiniMax-M3's block-sparse attention and tower, at its shapes."""

from torch import bfloat16, float16, float32, int32, int64

from tools.kernel_check.step import BLOCK_SIZE, EPS, HEAD_SIZE, MODEL_LEN, TOKENS, Step, tensor
from vllm_ascend.attention.blocks.kernels.choice import choose_blocks
from vllm_ascend.attention.blocks.kernels.index_inputs import store_index_key
from vllm_ascend.kernels.layers.norm_rotary import norm_rotate_context, split_norm_rotate
from vllm_ascend.kernels.layers.rotary import rotate

BLOCKS = 1 << 18
HEADS, INDEX_HEADS, ROTARY_DIM, KEPT_BLOCKS, DRAFT_LAYERS = 64, 4, 64, 16, 5
TOWER_HEADS, TOWER_HEAD_SIZE, TOWER_ROTARY_DIM = 16, 80, 78
PATCHES = 4 * 156**2  # The most that attend to each other, in a video.


def launch_all() -> None:
    positions = tensor(int64, TOKENS)
    for dtype in (bfloat16, float16, float32):
        cos_sin_cache = tensor(dtype, MODEL_LEN, ROTARY_DIM)
        weight = tensor(dtype, HEAD_SIZE)
        heads = tensor(dtype, TOKENS, INDEX_HEADS + 1, HEAD_SIZE)
        store_index_key(
            positions,
            cos_sin_cache,
            query=heads[:, 0],
            key=heads[:, -1],
            q_weight=weight,
            k_weight=weight,
            eps=EPS,
            slot_mapping=tensor(int64, TOKENS),
            key_cache=tensor(dtype, BLOCKS, BLOCK_SIZE, HEAD_SIZE),
        )

    cos_sin_cache, weight = tensor(bfloat16, MODEL_LEN, ROTARY_DIM), tensor(bfloat16, HEAD_SIZE)
    for tp_size, is_target in ((4, True), (8, True), (16, True), (4, False)):
        num_heads = HEADS // tp_size
        qkv = tensor(bfloat16, TOKENS, (num_heads + 2) * HEAD_SIZE)
        split_norm_rotate(
            positions, qkv, weight, weight, EPS, cos_sin_cache, num_heads, 1, zero_centred=is_target
        )
    context = tensor(bfloat16, TOKENS, DRAFT_LAYERS, 2, 1, HEAD_SIZE)
    k_weights = tensor(bfloat16, DRAFT_LAYERS, HEAD_SIZE)
    norm_rotate_context(positions, context, k_weights, EPS, cos_sin_cache)

    step = Step(drafts=7)
    ranking = tensor(int32, TOKENS, 1, KEPT_BLOCKS * BLOCK_SIZE)
    choose_blocks(ranking, step.query_start_loc[1:], step.seq_lens, step.block_table)

    places = tensor(int64, 3, PATCHES)
    angles, axes = tensor(float32, 256, TOWER_ROTARY_DIM), tensor(float32, TOWER_ROTARY_DIM // 2)
    for tp_size, dtype in ((1, bfloat16), (4, bfloat16), (8, bfloat16), (4, float32)):
        qkv = tensor(dtype, PATCHES, 3 * TOWER_HEADS // tp_size * TOWER_HEAD_SIZE)
        query, key, _ = qkv.chunk(3, dim=-1)
        rotate(places, query, key, angles, TOWER_HEAD_SIZE, is_neox=True, axes=axes)
