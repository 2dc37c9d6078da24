"""Attention on the flash-attn-npu package, which reads its lengths on the device."""

import functools
from dataclasses import dataclass, field
from typing import Any

import flash_attn_npu_3
import torch
from torch import Tensor
from typing_extensions import override
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.kv_cache_interface import AttentionSpec

from vllm_ascend.attention.backend import Step, StepBuilder
from vllm_ascend.attention.dense.base import AscendAttention, DenseBackend
from vllm_ascend.attention.dense.limits import FLASH_SPLIT_ROWS
from vllm_ascend.attention.lengths import query_ends
from vllm_ascend.device.chips import BLOCK_SIZE
from vllm_ascend.graph.acl_graph import AclGraph

# A layer's window, causality and scale.
Variant = tuple[int | None, bool | None, float]


@functools.cache
def load_scheduler(num_heads: int, num_kv_heads: int, head_size: int) -> None:
    """The first schedule loads a kernel onto the AI CPU, so make it while the device is idle.

    Left until warm-up, that load can block a later wait: the official flash_attention_v3.py.
    The first causal call puts a mask on every visible card, which opens a context on each
    (device_triu_mask.h). Made here, it comes before the memory profile, which then counts them.
    """
    cu_seqlens_q = torch.arange(2, dtype=torch.int32, device="npu")
    seq_lens = torch.ones(1, dtype=torch.int32, device="npu")
    request = dict(cache_seqlens=seq_lens, cu_seqlens_q=cu_seqlens_q, max_seqlen_q=1, causal=True)
    torch.npu.synchronize()
    schedule = flash_attn_npu_3.get_scheduler_metadata(
        batch_size=1,
        max_seqlen_k=BLOCK_SIZE,
        num_heads_q=num_heads,
        num_heads_kv=num_kv_heads,
        headdim=head_size,
        page_size=BLOCK_SIZE,
        **request,
    )
    page = torch.zeros(1, BLOCK_SIZE, num_kv_heads, head_size, dtype=torch.bfloat16, device="npu")
    flash_attn_npu_3.flash_attn_with_kvcache(
        page.new_zeros(1, num_heads, head_size),
        page,
        page,
        page_table=seq_lens.new_zeros(1, 1),
        scheduler_metadata=schedule,
        **request,
    )
    torch.npu.synchronize()


@dataclass(eq=False, kw_only=True)
class FlashMetadata(Step):
    builder: "FlashMetadataBuilder"
    schedules: dict[Variant, Tensor] = field(default_factory=dict)

    @property
    def num_real_requests(self) -> int:
        ends = query_ends(self.common)
        return ends.index(ends[-1]) + 1


class FlashMetadataBuilder(StepBuilder):
    kv_cache_spec: AttentionSpec
    latest: FlashMetadata
    # Each pass of a draft needs its own schedule, which is made outside graphs.
    supports_draft_decode_metadata_update = False

    @override
    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> FlashMetadata:
        self.latest = FlashMetadata(common_attn_metadata, builder=self)
        return self.latest

    @override
    def build_for_cudagraph_capture(
        self, common_attn_metadata: CommonAttentionMetadata
    ) -> FlashMetadata:
        """Scheduling forks a stream to the AI CPU, and is not known to work inside a capture."""
        metadata = self.build(0, common_attn_metadata)
        layers = self.vllm_config.compilation_config.static_forward_context
        for name in self.layer_names:
            layers[name].impl.schedule_for(metadata)
        return metadata


class FlashAttention(AscendAttention[FlashMetadata]):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._zero = torch.zeros((), device="npu")
        load_scheduler(self.num_heads, self.num_kv_heads, self.head_size)

    @property
    def _variant(self) -> Variant:
        """Layers that agree in this share a schedule."""
        return self.window, self.causal, self.scale

    def _options(self, common: CommonAttentionMetadata) -> dict[str, Any]:
        causal = self.is_causal(common.causal)
        return {
            "cache_seqlens": common.seq_lens,
            "cu_seqlens_q": common.query_start_loc,
            "max_seqlen_q": min(common.max_query_len, FLASH_SPLIT_ROWS),
            "softmax_scale": self.scale,
            "causal": causal,
            "window_size": self.reach(causal) or (-1, -1),
        }

    def _schedule(self, metadata: FlashMetadata, num_requests: int) -> Tensor:
        return flash_attn_npu_3.get_scheduler_metadata(
            batch_size=num_requests,
            max_seqlen_k=metadata.common.block_table_tensor.shape[1] * BLOCK_SIZE,
            num_heads_q=self.num_heads,
            num_heads_kv=self.num_kv_heads,
            headdim=self.head_size,
            qkv_dtype=metadata.builder.kv_cache_spec.dtype,
            page_size=BLOCK_SIZE,
            **self._options(metadata.common),
        )

    def schedule_for(self, metadata: FlashMetadata) -> Tensor:
        variant = self._variant
        if variant not in metadata.schedules:
            metadata.schedules[variant] = self._schedule(metadata, metadata.num_real_requests)
        return metadata.schedules[variant]

    def attend(
        self,
        query: Tensor,
        kv_cache: Tensor,
        metadata: FlashMetadata,
        output: Tensor,
    ) -> None:
        common, builder = metadata.common, metadata.builder
        schedule = self.schedule_for(metadata)
        if graph := AclGraph.capturing:
            # The call's workspace is sized by max_seqlen_q, so the schedule keeps the captured one.
            graph.before_replay(
                (builder, self._variant),
                lambda: schedule.copy_(self._schedule(metadata, builder.latest.num_real_requests)),
            )
        attn_output = flash_attn_npu_3.flash_attn_with_kvcache(
            query,
            *self.planes(kv_cache),
            page_table=common.block_table_tensor,
            scheduler_metadata=schedule,
            **self._options(common),
        )
        torch.where(metadata.padding(len(query)), self._zero, attn_output, out=output)


class FlashAttentionBackend(DenseBackend):
    NAME = "FLASH_ATTN"
    IMPL = FlashAttention
    BUILDER = FlashMetadataBuilder
