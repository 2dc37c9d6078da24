"""Latent attention's launches, at the shapes of DeepSeek, Kimi-K2 and GLM."""

from torch import bfloat16, float16, float32, int8, int64

from tools.kernel_check.step import BLOCK_SIZE, MODEL_LEN, TOKENS, tensor
from vllm_ascend.attention.latent import packed_rows
from vllm_ascend.attention.latent.inputs_kernel import store_and_rotate
from vllm_ascend.kernels.layers.rotary import rotate

# The heads on one rank, whole and split up to sixteen ways, and their qk_nope_head_dim.
SHAPES = [(128, 128), (16, 128), (8, 128), (1, 128), (64, 192), (4, 192), (20, 192), (5, 192)]


def latent_inputs() -> None:
    positions = slots = tensor(int64, TOKENS)
    cases = [(shape, bfloat16) for shape in SHAPES] + [((16, 128), float16), ((4, 128), float32)]
    for (heads, qk_nope_head_dim), dtype in cases:
        table = tensor(dtype, MODEL_LEN, 64)
        weight = tensor(dtype, 512)
        query = tensor(dtype, TOKENS, heads, qk_nope_head_dim + 64)
        kv = tensor(dtype, TOKENS, 2112)[:, 1536:]
        planes = [tensor(dtype, 4096, BLOCK_SIZE, width) for width in (512, 64, 128)]
        int8_planes = [tensor(int8, 4096, BLOCK_SIZE, packed_rows.row_bytes(dtype)), planes[2]]
        for cache in (planes, int8_planes):
            for index_key in (None, tensor(dtype, TOKENS, 128)):
                store_and_rotate(positions, table, query, kv, weight, 1e-6, slots, cache, index_key)
    table, key = tensor(bfloat16, MODEL_LEN, 64), tensor(bfloat16, TOKENS, 128)
    for heads, is_neox in ((64, True), (32, False)):  # The indexers of V3.2 and GLM-5.
        rotate(positions, tensor(bfloat16, TOKENS, heads * 128), key, table, 128, is_neox)
