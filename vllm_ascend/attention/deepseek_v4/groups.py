"""How the caches share memory. All have pages of one size.

vLLM lays each group's n-th cache over the same bytes. With a group for each kind of cache in each
kind of layer, a layer's window and entries lie in one tensor, as the sparse operator needs.
"""

from vllm.v1.kv_cache_interface import KVCacheGroup, KVCacheLayerConfig

from vllm_ascend.attention.latent.limits import LATENT_SIZE, ROPE_SIZE


def groups_of(layers: dict[str, KVCacheLayerConfig]) -> list[KVCacheGroup]:
    """A cache's name ends in its kind and its layer's."""
    kinds: dict[str, dict[str, KVCacheLayerConfig]] = {}
    for name, layer in layers.items():
        kinds.setdefault(name.partition(".attn.")[2], {})[name] = layer
    return [KVCacheGroup.from_layers(kind) for kind in kinds.values()]


def sink_key_bytes(groups: list[KVCacheGroup]) -> int:
    """For each block. All layers share the sink keys, so they add an eighth of one page."""
    # A pipeline stage may have no layer of some groups.
    spec = next(spec for group in groups for spec in group.kv_cache_specs.values())
    return spec.page_size_bytes * ROPE_SIZE // LATENT_SIZE
