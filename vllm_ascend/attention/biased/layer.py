"""The two caches of a layer with biased attention. Their weights are the model's."""

from collections.abc import Iterator
from enum import Enum

import torch
from torch import Tensor
from typing_extensions import override
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.v1.attention.backend import AttentionMetadata
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, SlidingWindowManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayerConfig

from vllm_ascend.attention.backend import Step
from vllm_ascend.attention.biased import limits
from vllm_ascend.attention.biased.attend import BiasedKeys
from vllm_ascend.attention.biased.backend import BiasedBackend, BiasedMetadata, HistoryBackend
from vllm_ascend.attention.biased.kernels.convolution import Ring, convolve
from vllm_ascend.attention.dense.fused import mistiled_groups
from vllm_ascend.attention.dense.limits import largest_workspace_bytes
from vllm_ascend.attention.kind import AscendLayer
from vllm_ascend.device.chips import BLOCK_SIZE


class _Pages(AscendLayer, torch.nn.Module, AttentionLayerBase):
    """A cache of (blocks, 2, block size, width). Equal pages let all groups share one pool."""

    def __init__(self, num_kv_heads: int, head_size: int, prefix: str) -> None:
        super().__init__()
        config = get_current_vllm_config()
        self.layer_name = prefix
        self.spec = AttentionSpec(
            block_size=BLOCK_SIZE,
            num_kv_heads=num_kv_heads,
            head_size=head_size,
            dtype=config.model_config.dtype,
        )
        self.kv_cache = torch.tensor([])
        config.compilation_config.static_forward_context[prefix] = self

    @property
    def metadata(self) -> AttentionMetadata | None:
        """There is none while vLLM profiles memory."""
        by_layer = get_forward_context().attn_metadata
        return by_layer[self.layer_name] if isinstance(by_layer, dict) else None


class Stream(Enum):
    """A convolution's place in the history: which half of a page, and whether it comes second."""

    KEY = 0, False
    VALUE = 1, False
    ATTENTION_OUTPUT = 0, True
    MLP_OUTPUT = 1, True


class ConvolutionHistory(_Pages):
    """The latest inputs to a layer's four convolutions."""

    def __init__(self, num_kv_heads: int, head_size: int, hidden_width: int, prefix: str) -> None:
        super().__init__(num_kv_heads, head_size, prefix)
        self._kv_width = num_kv_heads * head_size
        self._hidden_width = hidden_width

    def features(self) -> Iterator[str]:
        yield "short convolutions"

    @override
    def get_attn_backend(self) -> type[HistoryBackend]:
        return HistoryBackend

    @override
    def get_kv_cache_config(self, vllm_config: VllmConfig) -> KVCacheLayerConfig:
        # One launch reads and writes it, so a request cannot use what another writes in that step.
        return SlidingWindowManager.layer_config(
            self.spec, sliding_window=limits.TAPS, same_step_hits=False
        )

    def convolve(
        self,
        stream: Stream,
        x: Tensor,
        weight: Tensor,
        output: Tensor,
        output_slots: Tensor | None = None,
        norm: RMSNorm | None = None,
    ) -> None:
        step = self.metadata
        if step is None:
            output.zero_()
            return
        assert isinstance(step, Step)
        half, is_second = stream.value
        ring = Ring(
            pages=self.kv_cache[:, half],
            rows=limits.ring_rows(self._kv_width, self._hidden_width),
            row_width=self._kv_width + self._hidden_width,
            first_column=self._kv_width if is_second else 0,
        )
        if norm is None:
            convolve(x, weight, ring, step.common, output, output_slots)
        else:
            eps = norm.variance_epsilon
            convolve(x, weight, ring, step.common, output, output_slots, norm.weight, eps)


class BiasedAttention(_Pages):
    """A window is as long as its bias reaches. Any other layer sees every key."""

    def __init__(
        self,
        num_heads: int,
        num_kv_heads: int,
        head_size: int,
        extent: int,
        is_window: bool,
        prefix: str,
    ) -> None:
        super().__init__(num_kv_heads, head_size, prefix)
        self.num_heads = num_heads
        self.extent = extent
        self.is_window = is_window

    def features(self) -> Iterator[str]:
        yield "a bias by distance"
        if self.is_window:
            yield "a sliding window"
        else:
            yield from mistiled_groups(self.num_heads // self.spec.num_kv_heads)

    def row_width(self) -> int:
        """The bias by distance and by key, beside the query, its tiles and three results."""
        num_keys = limits.near_blocks(self.extent, limits.TILE_ROWS) * BLOCK_SIZE
        return self.num_heads * (self.extent + num_keys + 5 * self.spec.head_size)

    def workspace_bytes(self) -> int:
        """The calls on near and on far keys follow each other, so the larger's counts."""
        near = limits.near_workspace_bytes(self.spec.head_size)
        far = 0 if self.is_window else largest_workspace_bytes(self.num_heads, self.spec.head_size)
        return max(near, far)

    @override
    def get_attn_backend(self) -> type[BiasedBackend]:
        return BiasedBackend

    @override
    def get_kv_cache_config(self, vllm_config: VllmConfig) -> KVCacheLayerConfig:
        if self.is_window:
            return SlidingWindowManager.layer_config(self.spec, sliding_window=self.extent)
        return FullAttentionManager.layer_config(self.spec)

    def store(
        self,
        history: ConvolutionHistory,
        key: Tensor,
        value: Tensor,
        key_taps: Tensor,
        value_taps: Tensor,
        key_norm: RMSNorm,
    ) -> None:
        """Convolves keys and values straight into the cache."""
        metadata = self.metadata
        if metadata is None:
            return
        assert isinstance(metadata, BiasedMetadata) and metadata.common is not None
        slots = metadata.common.slot_mapping
        key_cache, value_cache = self.kv_cache.unbind(1)
        history.convolve(Stream.KEY, key, key_taps, key_cache, slots, key_norm)
        history.convolve(Stream.VALUE, value, value_taps, value_cache, slots)

    def forward(self, query: Tensor, relative: Tensor, bias_table: Tensor) -> Tensor:
        """See `BiasedKeys`."""
        output = torch.empty_like(query)
        self._attend(query, relative, bias_table, output)
        return output

    @eager_break_during_capture
    def _attend(self, query: Tensor, relative: Tensor, bias_table: Tensor, output: Tensor) -> None:
        metadata = self.metadata
        if metadata is None:  # Briefly takes what a step would, so that profiling counts it.
            num_bytes = len(query) * self.row_width() * query.itemsize + self.workspace_bytes()
            query.new_empty(num_bytes, dtype=torch.uint8)
            output.zero_()
            return
        assert isinstance(metadata, BiasedMetadata)
        key_cache, value_cache = self.kv_cache.unbind(1)
        keys = BiasedKeys(key_cache, value_cache, bias_table, self.is_window)
        keys.attend(query, relative, metadata, output)
