"""How a hybrid's layers share the cache's blocks."""

from dataclasses import replace

from vllm.utils.math_utils import cdiv
from vllm.v1.core.kv_cache_utils import is_mamba_group
from vllm.v1.core.single_type_kv_cache_manager import SlidingWindowManager
from vllm.v1.kv_cache_interface import KVCacheGroup, MLAAttentionSpec

from vllm_ascend.attention.kind import Grouping, LayerConfigs
from vllm_ascend.attention.latent.limits import LATENT_SIZE

GROUP_COST = 0.02  # Each group takes host time in every step, so one must save this much memory.


def group_hybrid(layers: LayerConfigs, as_vllm_does: Grouping) -> list[KVCacheGroup]:
    """A latent shares the pool with the states. Its narrower planes only join its block table.

    vLLM would give them larger blocks, to make their pages equal, and so a table of their own.
    """
    planes = {
        name: layer.spec
        for name, layer in layers.items()
        if isinstance(layer.spec, MLAAttentionSpec) and layer.spec.head_size != LATENT_SIZE
    }
    pooled = {name: layer for name, layer in layers.items() if name not in planes}
    groups = regroup(as_vllm_does(pooled))
    for group in groups:
        modules = tuple(f"{name.rpartition('.')[0]}." for name in _latents(group))
        own_planes = {name: planes[name] for name in planes if name.startswith(modules)}
        group.kv_cache_specs.update(own_planes)
    return groups


def _latents(group: KVCacheGroup) -> list[str]:
    specs = group.kv_cache_specs
    return [name for name in specs if isinstance(specs[name], MLAAttentionSpec)]


def regroup(groups: list[KVCacheGroup]) -> list[KVCacheGroup]:
    """A block has a page for each layer of the largest group, so smaller groups waste theirs.

    vLLM keeps the attention layers in one group. With a draft's 5 beside the 27B's 16, its three
    groups of 16 state layers would each take 21 pages.
    """
    kinds: list[KVCacheGroup] = []
    for group in groups:
        _check_pages(group)
        alike = (k for k in kinds if replace(k, kv_cache_specs=group.kv_cache_specs) == group)
        if kind := next(alike, None):
            kind.kv_cache_specs.update(group.kv_cache_specs)
        else:
            kinds.append(replace(group, kv_cache_specs=dict(group.kv_cache_specs)))
    # A window holds few blocks, so what it wastes is little.
    counts = [len(kind.layer_names) for kind in kinds if kind.manager_cls != SlidingWindowManager]

    def cost(size: int) -> float:
        return sum(cdiv(count, size) * (size / count + GROUP_COST) for count in counts)

    size = min(range(1, max(counts) + 1), key=cost)
    parts = []
    for kind in kinds:
        # Dealt out in the model's order, so that each pipeline stage has some of each group.
        names = sorted(kind.layer_names, key=lambda name: (len(name), name))
        num_parts = cdiv(len(names), size)
        parts += [kind.for_layers(names[index::num_parts]) for index in range(num_parts)]
    return parts


def _check_pages(group: KVCacheGroup) -> None:
    for name, spec in group.kv_cache_specs.items():
        if not is_mamba_group(group) and spec.page_size_bytes != spec.unpadded_page_size_bytes:
            raise ValueError(
                f"The keys of {name} do not divide the pages of this hybrid model evenly, which "
                "Ascend's attention needs. Use a draft whose key-value heads do."
            )
