"""The launches of decode context parallelism, at the head counts of DeepSeek, Kimi and GLM."""

import torch
from torch import bfloat16, float16, float32, int32
from vllm.utils.math_utils import next_power_of_2
from vllm.v1.worker.gpu import cp_utils

from tools.kernel_check.step import BLOCK_SIZE, MODEL_LEN, REQUESTS, TOKENS, tensor
from vllm_ascend.attention.latent import shard_kernels
from vllm_ascend.attention.latent.shards import Shards

SHARDS = [Shards(size=2, interleave=1, rank=1), Shards(size=16, interleave=BLOCK_SIZE, rank=3)]
# The ranks, the heads of each, and the model's dtype.
SHAPES = [
    (2, 64, bfloat16),
    (8, 16, bfloat16),
    (16, 6, bfloat16),
    (4, 5, float16),
    (2, 10, bfloat16),
    (2, 1, float32),
]


def launch_all() -> None:
    seq_lens = tensor(int32, REQUESTS)
    for shards in SHARDS:
        cp_utils.prepare_dcp_local_seq_lens(
            seq_lens, seq_lens, REQUESTS, shards.size, shards.rank, shards.interleave
        )
        block_table = tensor(int32, REQUESTS, MODEL_LEN // BLOCK_SIZE // shards.size)
        for causal in (True, False):
            shard_kernels.later_keys(
                tensor(int32, REQUESTS + 1), seq_lens, block_table, TOKENS, shards, causal
            )
    for num_ranks, num_heads, dtype in SHAPES:
        _parcels(num_ranks, num_heads, dtype)


def _parcels(num_ranks: int, num_heads: int, dtype: torch.dtype) -> None:
    padded_heads = next_power_of_2(num_heads)
    gathered = tensor(dtype, TOKENS, num_ranks * padded_heads, 512)
    parcels = shard_kernels.pack_parcels(
        ql_nope=gathered,
        q_pe=tensor(dtype, TOKENS, num_ranks * padded_heads, 64),
        attn_output=gathered,
        attn_lse=tensor(float32, TOKENS, num_ranks * padded_heads, 1),
        planes=[tensor(dtype, 4096, BLOCK_SIZE, width) for width in (512, 64)],
        block_table=tensor(int32, REQUESTS, MODEL_LEN // BLOCK_SIZE // num_ranks),
        spans=tensor(int32, 3, TOKENS),
        scale=0.1,
        num_heads=num_heads,
    )
    shard_kernels.merge_parcels(parcels, num_heads, tensor(dtype, TOKENS, padded_heads, 512))
