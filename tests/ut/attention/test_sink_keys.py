"""DeepSeek-V4's sink keys, which live beside the cache and not in it."""

import gc
import weakref

import torch

from vllm_ascend.attention.deepseek_v4.cache import Window
from vllm_ascend.cli.check.probes.caches import allocate_planes


def two_windows(num_blocks):
    return allocate_planes(
        lambda: [Window("first", 512), Window("second", 512)], num_blocks, torch.bfloat16
    )


def test_layers_share_them_and_overwriting_the_cache_leaves_them():
    first, second = two_windows(num_blocks=5)
    num_values = first.kv_cache.untyped_storage().nbytes() // first.kv_cache.itemsize
    first.kv_cache.as_strided([num_values], [1], storage_offset=0).fill_(7)
    expected = torch.zeros(5, 16, 1, 64, dtype=torch.bfloat16)
    expected[0, 0] = 1
    assert first.sink_keys is second.sink_keys
    assert torch.equal(first.sink_keys.cpu(), expected)


def test_a_new_cache_gets_new_ones_and_the_old_are_freed():
    windows = two_windows(num_blocks=6)
    old = weakref.ref(windows[0].sink_keys)
    for window in windows:
        window.bind_kv_cache(window.kv_cache.new_zeros(9, 1, 16, 512))
    gc.collect()
    assert old() is None
    assert [len(window.sink_keys) for window in windows] == [9, 9]
