"""`flash_attn_npu_3`, after the source of flash-attn-npu 0.4.2.post1: its paged, varlen form."""

from collections.abc import Hashable

import torch
from torch import Tensor

from vllm_ascend.sim import streams
from vllm_ascend.sim.launch import Operator, scratch
from vllm_ascend.sim.ops.attention import UNLIMITED, attend, attention_dtypes, cube_cores
from vllm_ascend.sim.ops.registry import require


def _digest(batch: int, offsets: Tensor, kv_lens: Tensor, options: Hashable) -> list[int]:
    lengths = (*offsets[: batch + 1].tolist(), *kv_lens[:batch].tolist())
    return [batch, hash((lengths, options))]


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Tensor,
    qkv_dtype: torch.dtype = torch.bfloat16,
    *,
    cu_seqlens_q: Tensor,
    page_size: int,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softmax_scale: float | None = None,
) -> Tensor:
    """The tiling for these lengths, made on the device. Here it is a digest of them."""
    streams.forbid_during_capture("Scheduling flash attention")
    require(cache_seqlens.dtype == cu_seqlens_q.dtype == torch.int32, "lengths are int32")
    require(0 < batch_size <= len(cache_seqlens), "the batch size is positive")
    scale = softmax_scale or headdim**-0.5
    options = (max_seqlen_q, max_seqlen_k, page_size, causal, tuple(window_size), scale)
    shape = (num_heads_q, num_heads_kv, headdim)
    schedule = cache_seqlens.new_empty(16, dtype=torch.uint8)

    def compute(schedule: Tensor, offsets: Tensor, kv_lens: Tensor) -> None:
        digest = _digest(batch_size, offsets, kv_lens, options + shape)
        schedule.view(torch.int64).copy_(torch.tensor(digest))

    Operator("flash_schedule", compute)(schedule, cu_seqlens_q, cache_seqlens)
    schedule._fa_scheduler_params = options
    return schedule


def _workspace_bytes(q: Tensor, max_seqlen_q: int, capacity: int, windowed: bool) -> int:
    """Each cube core's tiles, and the results of every split that keys may have (flash_api.cpp)."""
    tiles = cube_cores() * 128 * 512 * (4 + 2 + 4 + 4) * 3
    if windowed:
        return tiles
    _, heads, head_size = q.shape
    return tiles + 2 * heads * max_seqlen_q * (capacity // 512 + 1) * (head_size + 1) * 4


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    *,
    cache_seqlens: Tensor,
    page_table: Tensor,
    cu_seqlens_q: Tensor,
    max_seqlen_q: int,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    scheduler_metadata: Tensor | None = None,
) -> Tensor:
    _, page_size, kv_heads, head_size = k_cache.shape
    require(q.dtype == k_cache.dtype == v_cache.dtype in attention_dtypes(), "fp16 or bf16")
    require(all(t.is_contiguous() for t in (q, k_cache, v_cache)), "Q, K and V are contiguous")
    require(head_size <= 256 and q.shape[1] % kv_heads == 0, "KV heads divide heads of up to 256")
    integers = (cache_seqlens, cu_seqlens_q, page_table)
    require(all(t.dtype == torch.int32 for t in integers), "lengths and pages are int32")
    # A card assumes both without a check (mha_fwd_kvcache.cpp and qk_matmul.hpp).
    require(page_table.is_contiguous(), "the page table is contiguous")
    require(k_cache.numel() <= 2**32, "offsets into a cache fit 32 bits")
    scale = softmax_scale or head_size**-0.5
    capacity = page_size * page_table.shape[1]
    options = (max_seqlen_q, capacity, page_size, causal, tuple(window_size), scale)
    shape = (q.shape[1], kv_heads, head_size)
    if scheduler_metadata is None:
        streams.wait_for_current()  # It copies the lengths to the host to tile there.
    elif getattr(scheduler_metadata, "_fa_scheduler_params", None) != options:
        raise ValueError("scheduler_metadata was made for other arguments than this call's.")
    before, after = (UNLIMITED if side < 0 else side for side in window_size)
    if causal:
        after = 0
    reach = (before, after)

    def compute(
        output: Tensor,
        query: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        kv_lens: Tensor,
        offsets: Tensor,
        page_table: Tensor,
        schedule: Tensor | None,
        _workspace: Tensor,
    ) -> None:
        batch = len(kv_lens)
        if schedule is not None:
            digest = schedule.view(torch.int64).tolist()
            batch = digest[0]
            fresh = digest == _digest(batch, offsets, kv_lens, options + shape)
            require(fresh, "the schedule was made for these lengths")
        output.fill_(torch.nan)
        starts = offsets.tolist()
        for index, kv_len in enumerate(kv_lens[:batch].tolist()):
            rows = slice(starts[index], starts[index + 1])
            require(rows.start < rows.stop, "no request is empty")
            # Given offsets, the kernel ignores max_seqlen_q (mha_fwd_kvcache.cpp). It only sizes
            # the room for split keys, which no request of over 16 rows has (fa_metadata.aicpu).
            require(min(rows.stop - rows.start, 16) <= max_seqlen_q, "max_seqlen_q covers a split")
            require(0 < kv_len <= capacity, "KV lengths fit the page table")
            output[rows] = attend(
                query[rows], (k_cache, v_cache), page_table[index], kv_len, scale, reach
            )

    output = torch.empty_like(q)
    workspace = scratch(_workspace_bytes(q, max_seqlen_q, capacity, windowed=before < capacity))
    Operator("flash_attention", compute)(
        output,
        q,
        k_cache,
        v_cache,
        cache_seqlens,
        cu_seqlens_q,
        page_table,
        scheduler_metadata,
        workspace,
    )
    return output
