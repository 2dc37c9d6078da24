"""flash-attn-npu takes no memory that the profile has not allowed for."""

import pytest
import torch
from vllm.platforms import current_platform
from vllm.v1.kv_cache_interface import KVCacheLayout

from vllm_ascend.cli.check.probes.attention import FlashLayer
from vllm_ascend.cli.check.probes.base import npu
from vllm_ascend.sim import trace

pytestmark = pytest.mark.software_npu


def test_the_workspace_does_not_grow_with_a_prefill(configure, target):
    config = configure(target, attention_backend="FLASH_ATTN", max_model_len=32768)
    model = config.model_config
    heads, size = model.get_num_attention_heads(config.parallel_config), model.get_head_size()
    layer = FlashLayer(heads=heads, head_size=size, width=256)

    def workspace(rows):
        layer.schedule([(rows, rows)])
        query = npu(layer.queries(rows))
        torch.npu.reset_peak_memory_stats()
        layer.attend(query)
        torch.npu.synchronize()
        return torch.npu.max_memory_allocated() - torch.npu.memory_allocated() - 2 * query.nbytes

    taken = workspace(512)
    assert taken == pytest.approx(workspace(16), rel=0.01)
    # The reserve is for 24 cores, and the software A2 has 20.
    assert 0.8 < taken / current_platform.kv_cache_transient_reserve_bytes(config) <= 1


def test_the_first_layer_makes_the_first_call():
    from vllm_ascend.attention.dense import flash

    flash.load_scheduler.cache_clear()
    with trace.record() as events:
        for _ in range(2):
            flash.FlashAttention(4, 64, 0.125, 2, kv_cache_layout=KVCacheLayout.LHBNC)
    assert [event.name for event in events].count("flash_attention") == 1
