"""What the rest of the plugin may ask of a kind of attention.

Planning and refusing know only these two classes. An `AttentionKind` answers from a configuration,
in any process, so its module imports no layer. An `AscendLayer` answers once the model is built,
which needs no weights.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from vllm.config import ModelConfig, ParallelConfig, VllmConfig
from vllm.v1.core.kv_cache_planning import can_share_block_table, unify_hybrid_kv_cache_specs
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, SlidingWindowManager
from vllm.v1.kv_cache_interface import (
    KVCacheGroup,
    KVCacheLayerConfig,
    KVCacheLayout,
)

LayerConfigs = dict[str, KVCacheLayerConfig]
Grouping = Callable[[LayerConfigs], list[KVCacheGroup]]


class AttentionKind(ABC):
    # What its layers may use, in the words of the support page.
    features: tuple[str, ...] = ()
    # Importing this module puts its layer in place of vLLM's.
    layer_module: str | None = None
    # The most draft tokens that a graph can verify.
    max_draft_tokens: int | None = None
    # Whether only a draft from the model's own checkpoint can serve it.
    needs_own_draft = False
    # Whether it serves --decode-context-parallel-size. Any states beside it stay whole.
    shards_keys = False
    # Whether it serves --kv-cache-dtype int8, in a model with latent attention.
    has_int8_cache = False
    # Whether it gathers the data-parallel ranks' rows, even in a graph whose experts do not.
    gathers_rows = False

    @abstractmethod
    def is_used_by(self, model: ModelConfig) -> bool: ...

    # Limits

    def unsupported_sizes(self, model: ModelConfig) -> Iterator[str]:
        """Each completes "The model has ...". The model may be a target or a draft."""
        return iter(())

    def refusals(self, config: VllmConfig) -> Iterator[str]:
        """Why a target of this kind cannot run with these settings, in a sentence each."""
        return iter(())

    def sharded_sizes(self, model: ModelConfig) -> dict[str, int]:
        """What the tensor-parallel size must divide besides the heads, by name."""
        return {}

    def extra_pieces(self, model: ModelConfig, layers: range) -> int:
        """How often it cuts a piecewise graph of these layers, beyond once for each layer."""
        return 0

    # Memory

    def profiled_workspace_bytes(self, model: ModelConfig, parallel: ParallelConfig) -> int:
        """What a layer claims for its operator while memory is profiled."""
        return 0

    def graph_workspace_bytes(self, model: ModelConfig, config: VllmConfig) -> list[int]:
        """What a graph holds for each operator, in the order of their first calls."""
        return []

    def bytes_beside_block(self, groups: list[KVCacheGroup]) -> int:
        """What its layers allocate for each block of the cache, outside the cache's own memory."""
        return 0

    # The KV cache. Where a model has several kinds, the first of them decides these.

    # Each layer's keys, and then its values.
    kv_cache_layout = KVCacheLayout.LHBNC
    # Whether each request holds states of a fixed size, for which vLLM enlarges the blocks.
    holds_states = False

    def group_layers(self, layers: LayerConfigs, as_vllm_does: Grouping) -> list[KVCacheGroup]:
        """Which layers share a block table.

        vLLM refuses unequal pages in separate planes of keys and values, since its groups share
        memory. A single group shares none, so such layers all go in one.
        """
        if len({layer.spec.page_size_bytes for layer in layers.values()}) > 1:
            if not can_share_block_table(layers):
                # vLLM lets windowed layers keep all their blocks only beside a layer that does.
                name, layer = next(iter(layers.items()))
                if layer.manager_cls is SlidingWindowManager:
                    layers[name] = replace(layer, manager_config=FullAttentionManager.config())
            unify_hybrid_kv_cache_specs(layers)
        return as_vllm_does(layers)


def refuse_flags(family: str, flags: Mapping[str, object]) -> Iterator[str]:
    """For a kind's `refusals`. `flags` says whether each was given."""
    for flag, is_given in flags.items():
        if is_given:
            yield f"{flag} is not supported for {family} on Ascend. Remove it."


class AscendLayer:
    """A mixin for our attention layers, and for our implementations inside vLLM's."""

    def features(self) -> Iterator[str]:
        """What it uses. A model is refused for any that is not among its kind's `features`."""
        return iter(())

    def row_width(self) -> int:
        """The most 16-bit values that it holds at once for each row of a step."""
        return 0

    def piece_row_width(self) -> int:
        """The part of those that piecewise graphs hold. The rest lies between the pieces."""
        return self.row_width()

    def workspace_bytes(self) -> int:
        """What its operators take on top of those, however few the rows."""
        return 0
