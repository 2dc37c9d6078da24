"""What our attention backends tell vLLM, and a step for those that read lengths on the device."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor
from typing_extensions import override
from vllm.config.cache import CacheDType
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionMetadata,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
    MultipleOf,
)
from vllm.v1.kv_cache_interface import KVCacheLayout, KVCacheSpec

from vllm_ascend.device.chips import BLOCK_SIZE
from vllm_ascend.graph.acl_graph import AclGraph

T = TypeVar("T")
# The values of the attention operators' sparse_mode.
NO_MASK = 0
CAUSAL = 3
BAND = 4


@dataclass(eq=False)
class Step(AttentionMetadata):
    """Metadata that is just vLLM's own buffers, with their padded requests."""

    common: CommonAttentionMetadata
    _draft_pass: int = field(default=0, init=False)
    _shared: dict[Hashable, Any] = field(default_factory=dict)

    def once(self, name: Hashable, make: Callable[[], T]) -> T:
        """Makes a value once for all layers. A graph never reuses an eager run's value."""
        if graph := AclGraph.capturing:
            return graph.once((self, self._draft_pass, name), make)
        if name not in self._shared:
            self._shared[name] = make()
        return self._shared[name]

    def begin_draft_pass(self) -> None:
        """vLLM advances its buffers between a draft's passes, so shared values are made anew."""
        self._draft_pass += 1
        self._shared.clear()

    def padding(self, rows: int) -> Tensor:
        """Marks the rows of no request, as (rows, 1, 1). The operators leave them unwritten."""
        starts = self.common.query_start_loc

        def mark() -> Tensor:
            return torch.arange(rows, dtype=starts.dtype, device=starts.device) >= starts[-1]

        return self.once(("padding", rows), lambda: mark()[:, None, None])


class StepBuilder(AttentionMetadataBuilder[Step]):
    _cudagraph_support = AttentionCGSupport.ALWAYS
    supports_draft_decode_metadata_update = True

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)

    @override
    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> Step:
        return Step(common_attn_metadata)

    @override
    def update_draft_decode_metadata(self, metadata: Step) -> None:
        metadata.begin_draft_pass()


class NeedsLogitStarts:
    """For a metadata builder that must know which of a request's rows are scored."""

    # The runner sets it to where each request's logits start, and to None for a dummy step.
    logit_starts: Tensor | None = None


class AscendBackend(AttentionBackend):
    forward_includes_kv_cache_update = False
    supported_kv_cache_dtypes: ClassVar[list[CacheDType]] = ["auto", "float16", "bfloat16"]
    NAME = "CUSTOM"
    IMPL: ClassVar[type]
    BUILDER: ClassVar[type] = StepBuilder

    @classmethod
    @override
    def get_name(cls) -> str:
        return cls.NAME

    @classmethod
    @override
    def get_impl_cls(cls) -> type:
        return cls.IMPL

    @classmethod
    @override
    def get_builder_cls(cls) -> type:
        return cls.BUILDER

    @staticmethod
    @override
    def get_supported_kernel_block_sizes(
        kv_cache_spec: KVCacheSpec | None = None,
    ) -> list[int | MultipleOf]:
        return [BLOCK_SIZE]

    @classmethod
    @override
    def supports_dtype(cls, dtype: torch.dtype) -> bool:
        return True  # The platform has checked it.

    @classmethod
    @override
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    @override
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        return (KVCacheLayout.LHBNC, KVCacheLayout.LBHNC)
