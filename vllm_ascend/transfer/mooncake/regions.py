"""Where a block's bytes lie. A region is one run of bytes in each of a layer's blocks."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from torch import Tensor
from vllm.distributed.kv_transfer.kv_connector.v1.mooncake.mooncake_connector import (
    TransferRegion,
    _align_transfer_regions,
)
from vllm.utils.torch_utils import is_non_overlapping_and_dense
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheSpec, MambaSpec


def regions_of(blocks: dict[str, Tensor], config: KVCacheConfig) -> Iterator[TransferRegion]:
    """`blocks` has a row for each of the scheduler's blocks."""
    for group_index, group in enumerate(config.transfer_groups):
        for name, spec in group.kv_cache_specs.items():
            for part in _parts(blocks[name], spec):
                assert is_non_overlapping_and_dense(part[0])
                yield TransferRegion(
                    layer_name=name,
                    layer_index=0,  # The name tells layers apart.
                    base_addr=part.data_ptr(),
                    block_len=part.stride(0) * part.element_size(),
                    kv_block_len=part[0].nbytes,
                    group_index=group_index,
                )


def _parts(cache: Tensor, spec: KVCacheSpec) -> Sequence[Tensor]:
    """Views of a cache, in each of which a block is in one piece."""
    if isinstance(spec, MambaSpec):  # This leaves the page's padding out.
        return spec.split_states(cache)
    if is_non_overlapping_and_dense(cache[0]):
        return [cache]
    return cache.unbind(1)  # Keys and values are in planes of their own.


def pair(
    sources: list[TransferRegion], targets: list[TransferRegion]
) -> tuple[list[TransferRegion], list[TransferRegion], str | None]:
    """Those of the layers that both ranks hold, once the handshake has passed.

    Only a convolution's history can then differ in length. It has a spare row for each draft token
    after the rows that a prompt leaves, so servers with different numbers of those can pair.
    """
    sources, targets, error = _align_transfer_regions(sources, targets, allow_partial_layers=True)
    for index, (source, target) in enumerate(zip(sources, targets, strict=True)):
        length = min(source.kv_block_len, target.kv_block_len)
        sources[index] = replace(source, kv_block_len=length)
        targets[index] = replace(target, kv_block_len=length)
    return sources, targets, error
