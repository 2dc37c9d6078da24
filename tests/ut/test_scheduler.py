"""vLLM's own scheduler under our defaults."""

import pytest
from vllm import SamplingParams
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.attention import Attention
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheGroup
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs


@pytest.fixture
def config(configure, checkpoints, target):
    return configure(
        target,
        speculative_config=checkpoints.speculation("dflash", target, tokens=8),
        long_prefill_token_threshold=4,
        enable_prefix_caching=False,
        async_scheduling=False,
    )


def serve(config, lengths):
    """Returns how many requests finish, when every token sampled is 1."""
    with set_current_vllm_config(config):
        Attention(1, 64, 1.0, prefix="layers.0.attn")
        cache = KVCacheConfig(
            64, [], [KVCacheGroup.from_layers(get_kv_cache_layer_configs(config))]
        )
    config.cache_config.num_gpu_blocks = 64
    scheduler = Scheduler(config, cache, StructuredOutputManager(config), block_size=128)
    waiting = [
        Request(str(index), [1] * length, SamplingParams(max_tokens=16), None)
        for index, length in enumerate(lengths)
    ]
    requests = waiting[:]
    for tick in range(200):
        if waiting and tick % 5 == 0:
            scheduler.add_request(waiting.pop(0))
        step = scheduler.schedule()
        names = list(step.num_scheduled_tokens)
        sampled = [[] if scheduler.requests[name].is_prefill_chunk else [1] for name in names]
        scheduler.update_from_output(step, ModelRunnerOutput(names, sampled_token_ids=sampled))
    return sum(request.is_finished() for request in requests)


def test_a_prefill_threshold_below_one_verification(config):
    assert config.scheduler_config.long_prefill_token_threshold == 9
    assert serve(config, [5, 9, 13, 1] * 3) == 12


def test_upstream_still_asserts_without_that(config):
    config.scheduler_config.long_prefill_token_threshold = 4
    with pytest.raises(AssertionError) as error:
        serve(config, [5, 9, 13, 1] * 3)
    assert "1 + self.num_spec_tokens" in str(error.traceback[-1].statement)
