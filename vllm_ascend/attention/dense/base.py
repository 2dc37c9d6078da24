"""What both dense backends share: capabilities, the cache layout and the cache write."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import TypeVar

import torch_npu
from torch import Tensor
from typing_extensions import override
from vllm.config import get_current_vllm_config
from vllm.utils.torch_utils import get_dtype_size
from vllm.v1.attention.backend import (
    AttentionImpl,
    AttentionLayer,
    AttentionMetadata,
    AttentionType,
)
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayout

from vllm_ascend.attention.backend import AscendBackend
from vllm_ascend.attention.dense.limits import HEAD_SIZES, pairs_blocks
from vllm_ascend.attention.dense.paired_cache_kernel import write_pairs
from vllm_ascend.attention.kind import AscendLayer

M = TypeVar("M", bound=AttentionMetadata)

# What a refusal calls the options that vLLM hands to a backend. None of them is served.
OPTION_NAMES = {
    "alibi_slopes": "ALiBi",
    "logits_soft_cap": "a soft cap",
    "sinks": "attention sinks",
}


class DenseBackend(AscendBackend):
    @classmethod
    @override
    def get_supported_head_sizes(cls) -> list[int]:
        return list(HEAD_SIZES)

    @classmethod
    @override
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    @override
    def customize_spec(cls, spec: AttentionSpec) -> AttentionSpec:
        """Two head slots make vLLM allocate all of a layer's keys, then all of its values."""
        row_bytes = spec.num_kv_heads * spec.head_size * get_dtype_size(spec.dtype)
        return replace(spec, num_head_slots=2, state_content_bytes=row_bytes)


class AscendAttention(AscendLayer, AttentionImpl[M]):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        kv_cache_layout: KVCacheLayout | None = None,
        **options: object,
    ) -> None:
        """vLLM passes no `kv_cache_layout`, and its configuration then gives it."""
        options.update(alibi_slopes=alibi_slopes, logits_soft_cap=logits_soft_cap or None)
        self._options_given = [name for name, value in options.items() if value is not None]
        self._attn_type = AttentionType(attn_type)
        if kv_cache_layout is None:
            kv_cache_layout = get_current_vllm_config().cache_config.get_resolved_kv_cache_layout()
        self._pairs_blocks = pairs_blocks(kv_cache_layout)
        self.num_heads = num_heads
        self.head_size = head_size
        self.scale = scale
        self.num_kv_heads = num_kv_heads or num_heads
        self.kv_cache_dtype = kv_cache_dtype
        self.window = sliding_window
        # Set for a draft's layers. vLLM has one flag for a cache group, which may mix both kinds.
        self.causal: bool | None = None

    def features(self) -> Iterator[str]:
        yield f"{self._attn_type.value} attention"
        if self.window is not None:
            yield "a sliding window"
        for name in self._options_given:
            yield OPTION_NAMES.get(name, name)

    def is_causal(self, group_is_causal: bool) -> bool:
        return group_is_causal if self.causal is None else self.causal

    def reach(self, causal: bool) -> tuple[int, int] | None:
        """How many keys before and after its own a row of a windowed layer sees."""
        if self.window is None:
            return None
        before = self.window - 1
        after = 0 if causal else before
        return before, after

    def planes(self, kv_cache: Tensor) -> tuple[Tensor, Tensor]:
        """Keys and values, each a contiguous (blocks, block size, heads, head size)."""
        if not hasattr(kv_cache, "planes"):  # On the cache, so that they are freed with it.
            heads = kv_cache.unflatten(-1, (self.num_kv_heads, self.head_size))
            if self._pairs_blocks:  # Block b is entry 2b of overlapping views.
                halves = heads.flatten(0, 1)
                kv_cache.planes = halves[:-1], halves[1:]
            else:
                kv_cache.planes = heads.unbind(1)
        return kv_cache.planes

    @override
    def forward(
        self,
        layer: AttentionLayer,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: M | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if attn_metadata is None:  # Memory profiling, before there is a cache.
            self.claim_workspace(query.contiguous())
            return output.zero_()
        self.attend(query.contiguous(), kv_cache, attn_metadata, output)
        return output

    def claim_workspace(self, query: Tensor) -> None:
        """Briefly takes the memory that the operator would, so that profiling counts it."""

    @abstractmethod
    def attend(self, query: Tensor, kv_cache: Tensor, metadata: M, output: Tensor) -> None:
        """Fills `output`. Padding rows must be finite too, since later layers compute on them."""

    def do_kv_cache_update(
        self,
        layer: AttentionLayer,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        slot_mapping: Tensor,
    ) -> None:
        num_tokens = key.shape[0]
        if num_tokens != slot_mapping.shape[0]:
            num_tokens = min(num_tokens, slot_mapping.shape[0])
            key, value = key[:num_tokens], value[:num_tokens]
            slot_mapping = slot_mapping[:num_tokens]
        if self._pairs_blocks:  # The operator would need other slots, in every layer.
            write_pairs(key, value, kv_cache, slot_mapping)
            return
        # Padding has slot -1, which the operator skips (scatter_pa_kv_cache_normal.h).
        key_cache, value_cache = self.planes(kv_cache)
        torch_npu.npu_scatter_pa_kv_cache(
            key.contiguous(),
            value.contiguous(),
            key_cache,
            value_cache,
            slot_mapping,
            cache_mode="Norm",
        )
