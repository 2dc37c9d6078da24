"""What the dense attention operators take, by their source. No document states any of this."""

import itertools
from collections.abc import Iterable

from vllm.utils.mem_constants import MiB_bytes
from vllm.utils.torch_utils import get_dtype_size
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheGroup, KVCacheLayout

# Fused attention takes any up to 256 (fused_infer_attention_score_tiling.cpp). These are probed.
HEAD_SIZES = (64, 80, 96, 128, 192, 256)
CUBE_CORES = 24  # The most that an A2 or A3 has.
# The kernel multiplies a block's id by its size in uint32 (fused_block_mmad_qk.hpp).
MAX_CACHE_ELEMENTS = 2**32
# Query heads for each KV head. For some numbers of rows, which any prompt's last chunk may have,
# flash decoding leaves keys out (flash_attention_infer_tiling.h). A window never uses it.
MISTILED_GROUPS = (9, 11, 21, 25)
# A call without split keys (fused_infer_attention_score_tiling.cpp).
WORKSPACE_BYTES = 16 * MiB_bytes + CUBE_CORES * 128 * 512 * 48
# flash-attn-npu splits keys only for requests of up to this many rows, but makes room for
# `max_seqlen_q`: 20 GiB for 8,192 rows of Qwen3-8B (flash_api.cpp). Nothing else reads that
# argument in a call with query offsets (mha_fwd_kvcache.cpp), so we pass no more than this.
FLASH_SPLIT_ROWS = 16


def may_split_keys(query_ends: list[int], kv_lens: list[int]) -> bool:
    """False where flash decoding is ruled out (fused_infer_attention_score_tiling.cpp)."""
    if max(kv_lens) < 1024:
        return False
    return all(end - start <= 16 for start, end in itertools.pairwise([0, *query_ends]))


def largest_workspace_bytes(num_heads: int, head_size: int) -> int:
    """What a graph holds. The wheel allocates two bytes for each that CANN asks."""
    partial_results = CUBE_CORES * 128 * 8 * num_heads * (head_size + 1)
    return 2 * (WORKSPACE_BYTES + partial_results)


def flash_workspace_bytes(num_heads: int, head_size: int, max_model_len: int) -> int:
    """Each core's tiles, and the results of split keys (flash-attn-npu's flash_api.cpp)."""
    partial_results = 2 * FLASH_SPLIT_ROWS * num_heads * (max_model_len // 512 + 1)
    return CUBE_CORES * 128 * 512 * 42 + partial_results * (head_size + 1) * 4


def pairs_blocks(layout: KVCacheLayout) -> bool:
    """Whether each block holds its keys and then its values, as beside recurrent states."""
    return layout is KVCacheLayout.LBHNC


def max_num_blocks(layout: KVCacheLayout, groups: Iterable[KVCacheGroup]) -> int | None:
    """The most blocks that the operator can address, if any of these layers calls it."""
    # Where keys lie between values, the operator's view of either spans both.
    views_per_page = 1 if pairs_blocks(layout) else 2
    elements = [
        spec.page_size_bytes // get_dtype_size(spec.dtype) // views_per_page
        for group in groups
        for spec in group.kv_cache_specs.values()
        if isinstance(spec, AttentionSpec) and spec.num_head_slots == 2
    ]
    return MAX_CACHE_ELEMENTS // max(elements) if elements else None
