"""How the caches share memory. All have pages of one size.

vLLM lays each group's n-th cache over the same bytes. With a group for each kind of cache in each
kind of layer, a layer's window and entries lie in one tensor, as the sparse operator needs.
"""

from dataclasses import replace

from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheGroup, KVCacheLayerConfig

from vllm_ascend.attention.latent.limits import LATENT_SIZE, ROPE_SIZE


def groups_of(layers: dict[str, KVCacheLayerConfig]) -> list[KVCacheGroup]:
    """A cache's name ends in its kind and its layer's."""
    kinds: dict[str, dict[str, KVCacheLayerConfig]] = {}
    for name, layer in layers.items():
        kinds.setdefault(name.partition(".attn.")[2], {})[name] = layer
    return [KVCacheGroup.from_layers(kind) for kind in kinds.values()]


def with_sink_keys(config: KVCacheConfig) -> KVCacheConfig:
    """They are the same for all layers, so they add an eighth of one layer's pages."""
    tensors = config.kv_cache_tensors
    layer_bytes = config.num_blocks * tensors[0].block_stride
    size = tensors[0].size + layer_bytes * ROPE_SIZE // LATENT_SIZE
    return replace(config, kv_cache_tensors=[replace(tensor, size=size) for tensor in tensors])
